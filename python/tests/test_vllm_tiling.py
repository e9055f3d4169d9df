"""The parts of `--quantization weightpack` that need no vLLM: tiling, rewriting and the operators."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional

from resident_support import device_of, inputs, needs_kernels
from weightpack import ArgumentError
from weightpack._core import open_checkpoint
from weightpack._integrations.vllm.batching import Batcher
from weightpack._integrations.vllm.operators import handle_for
from weightpack._integrations.vllm.tiling import Tiler, is_placeholder, make_placeholder
from weightpack._integrations.vllm.unread import unread
from weightpack._native import Placer, load
from weightpack._resident.rewritable import tiles_in
from weightpack.torch import save_file

pytestmark = needs_kernels
SHAPE = (256, 256)


@pytest.fixture(autouse=True)
def placer():
    with patch(
        "weightpack._resident.rewritable.Placer", wraps=Placer, side_effect=lambda _: Placer(0)
    ) as made:
        yield made


def values(seed):
    return inputs("gpu", *SHAPE, seed=seed) / 32


def outliers():
    return values(0) * 2.0 ** (20 * inputs("gpu", *SHAPE, seed=1)).round().clamp(-60, 60)


def placeholders(names):
    made = {name: nn.Parameter(values(0), requires_grad=False) for name in names}
    for weight in made.values():
        make_placeholder(weight)
    return made


def tiled(weight):
    made = placeholders("w")
    with Tiler(made, allows_casts=False) as tiler:
        made["w"].copy_(weight)
    return tiler.finish(()).get("w", made["w"])


@patch("weightpack._integrations.vllm.tiling._MAX_OPEN", 0)
def test_a_weight_is_tiled_once_it_is_whole_and_can_still_be_read_and_written():
    made = placeholders("abc")
    a, b, c = made.values()
    first, second, third = map(values, range(3))
    with Tiler(made, allows_casts=False) as tiler:
        a.data.narrow(0, 0, 100).copy_(first[:100])
        b[:] = second
        a[100:] = first[100:]
        view = a.data
        c.copy_(third)
    assert [is_placeholder(weight) for weight in (a, b, c)] == [False, True, False]
    with tiler:
        view[0] = 1
        del view
        b.mul_(2)
        c.copy_(torch.cat([a[:128], b[128:]]))
    first[0] = 1
    expected = {"a": first, "b": 2 * second, "c": torch.cat([first[:128], 2 * second[128:]])}
    found = tiler.finish(())
    assert all(tiles_in(found[name]) and torch.equal(found[name], expected[name]) for name in "abc")


def test_copies_into_an_open_weight_are_read_together(tmp_path):
    save_file({str(n): rows for n, rows in enumerate(values(0).chunk(8))}, tmp_path / "m.wpk")
    checkpoint, made = open_checkpoint(tmp_path / "m.wpk"), placeholders("a")
    with (
        patch("weightpack._native.load", wraps=load) as loads,
        Batcher(),
        Tiler(made, allows_casts=False) as tiler,
    ):
        for n in range(8):
            made["a"].data[32 * n : 32 * n + 32].copy_(unread(checkpoint.tensor(str(n))))
    assert loads.call_count == 1
    assert torch.equal(tiler.finish(())["a"], values(0))


def test_what_is_missing_or_cast_stops_the_load():
    made = placeholders("ab")
    with Tiler(made, allows_casts=False) as tiler:
        with pytest.raises(ArgumentError, match=r'"a".*float16 in the checkpoint'):
            made["a"].data[:8].copy_(values(0)[:8].half())
        made["a"][1:] = values(0)[1:]
    with pytest.raises(ArgumentError, match=r'"a".*lacks a part'):
        tiler.finish("ab")
    with tiler:
        made["a"][0] = 0
    with pytest.raises(ArgumentError, match=r'"b".*lacks this weight'):
        tiler.finish(())
    assert list(tiler.finish("b")) == ["a"]


def test_a_view_of_a_placeholder_is_refused():
    made = placeholders("a")
    kept = made["a"].data[:8]
    with pytest.raises(ArgumentError, match="keeps a view"):
        Tiler(made, allows_casts=False)
    del kept


def test_new_values_take_the_place_of_the_old(placer):
    weight = tiled(values(0))
    tiles = tiles_in(weight)
    address = tiles.memory.data_ptr()
    tiles.memory.fill_(255)
    tiles.rewrite(values(1), "w")
    with pytest.raises(ArgumentError, match="too many outliers"):
        tiles.rewrite(outliers(), "w")
    assert torch.equal(weight, values(1))
    assert tiles.memory.data_ptr() == address
    # Another would load the kernels anew, and those that CUDA graphs have captured would be unloaded.
    assert placer.call_count == 1


def test_one_compiled_graph_serves_a_tiled_layer_and_a_raw_one():
    x, bias = inputs("gpu", 3, 256), inputs("gpu", 256, seed=1)
    tokens = torch.tensor([255, 0, 7], device=device_of("gpu"))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run(handle):
        operators = torch.ops.weightpack
        return operators.layer_linear(handle, x, bias, 256), operators.layer_embedding(handle, tokens, 256)

    for raw, suits_tiles in (values(2), True), (outliers(), False):
        layer = nn.Module()
        layer.weight = nn.Parameter(tiled(raw), requires_grad=False)
        assert bool(tiles_in(layer.weight)) == suits_tiles
        product, rows = run(handle_for(layer, x.device))
        expected = functional.linear(x.float(), raw.float(), bias.float())
        assert (product - expected).abs().max() <= expected.abs().max() / 100
        assert torch.equal(rows, raw[tokens])
