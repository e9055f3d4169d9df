"""Moving, casting and rewriting compressed weights, and compressing them without leaving the GPU."""

import copy
import re
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from resident_support import (
    IS_MOCK,
    MODES,
    WIDTH,
    Stack,
    compressed_names,
    device_of,
    inputs,
    layer,
    llama,
    needs_kernels,
    pair,
)
from support import assert_same, free_memory, needs_gpu
from weightpack import ArgumentError, compress, compress_model, from_pretrained
from weightpack._native import ResidentTensor
from weightpack._resident import packing
from weightpack._resident.moving import rewriting
from weightpack._resident.packing import Packer
from weightpack._resident.tiles import Tiles

every_mode = pytest.mark.parametrize("mode", MODES)


def homes(model):
    """Where the compressed weights live. One that was left without a home or a buffer would be slow."""
    found, weights = set(), [weight.stored for weight in model.parameters() if hasattr(weight, "stored")]
    # The two largest may be too large for the buffers.
    assert sum(stored.ring is None and not isinstance(stored.source, Tiles) for stored in weights) <= 2
    for stored in weights:
        assert stored.is_placed
        if isinstance(stored.source, ResidentTensor):
            found.add("host" if stored.source.on_host else "gpu")
        else:
            found.add("tiles" if isinstance(stored.source, Tiles) else "cpu")
    return found


@every_mode
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_cast_model_stays_compressed(mode, context):
    theirs, ours = pair(Stack(2), mode)
    weight, x = ours.layers[0].weight, inputs(mode, 2, WIDTH)
    for dtype in torch.float32, torch.float16:
        theirs.to(dtype)
        with context():
            ours.layers.to(dtype)
            assert_same(ours(x.to(dtype)), theirs(x.to(dtype)))
        assert (ours.layers[0].weight is weight, weight.dtype, homes(ours)) == (True, dtype, {mode})


@every_mode
def test_formats_ties_and_gradients_survive(mode):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3)).bfloat16()
    model[1].weight = model[0].weight
    theirs, ours = pair(model, mode)
    x = inputs(mode, 1, 64, 6, 6)
    for model in theirs, ours:
        model(x).sum().backward()
        model.to(torch.float32, memory_format=torch.channels_last)
    assert ours[1].weight is ours[0].weight
    assert ours[0].weight.stride() == theirs[0].weight.stride()
    assert_same(ours[0].weight.grad, theirs[0].weight.grad)
    assert_same(ours(x.float()), theirs(x.float()))
    assert {weight.device.type for weight in ours.to("meta").parameters()} == {"meta"}


@needs_kernels
@torch.no_grad()
def test_compressing_again_moves_a_model_and_frees_its_old_home():
    theirs, ours = pair(Stack(2), "gpu")
    for mode, options, home in [("host", {}, "host"), ("gpu", {"fused": True}, "tiles"), ("cpu", {}, "cpu")]:
        old = weakref.ref(ours.layers[0].weight.stored)
        compress_model(ours, mode, **options)
        assert (old(), homes(ours)) == (None, {home})
        assert_same(ours.state_dict(), theirs.state_dict())


@needs_gpu
@pytest.mark.parametrize(("mode", "fused"), [("cpu", False), ("gpu", False), ("gpu", True), ("host", False)])
@torch.no_grad()
def test_a_model_moves_between_the_cpu_and_the_gpu(mode, fused):
    theirs = Stack(8, 1024)
    x = inputs("gpu", 2, 1024)
    on_cpu, on_gpu = theirs(x.cpu()), copy.deepcopy(theirs).cuda()(x)
    free_memory()
    before = torch.cuda.memory_allocated()
    ours = compress_model(copy.deepcopy(theirs), mode, fused=fused)
    for _ in range(2):
        assert homes(ours.cpu()) == {"cpu"}
        assert torch.cuda.memory_allocated() == before
        assert_same(ours(x.cpu()), on_cpu)
        assert homes(ours.to("cuda")) == {"tiles" if fused else "host" if mode == "host" else "gpu"}
        assert len(compressed_names(ours)) == 8
        assert_same(ours.state_dict(), theirs.state_dict())
        if not fused:
            assert_same(ours(x), on_gpu)


@needs_kernels
def test_the_parts_of_a_pipeline_share_a_budget_and_the_denoiser_has_the_first_call(monkeypatch):
    monkeypatch.setattr("weightpack._resident.planning._PAGE", 512)
    pipe = SimpleNamespace(components={"vae": Stack(6, 128), "scheduler": None, "unet": Stack(6, 128)})
    with pytest.raises(MemoryError, match=r"gpu_budget is 1$") as caught:
        compress_model(pipe, "host", gpu_budget=1)
    needed = int(re.search(r"need (\d+) bytes", str(caught.value))[1])
    compress_model(pipe, "host", gpu_budget=needed + 50_000)
    assert [homes(pipe.components[name]) for name in ("unet", "vae")] == [{"gpu", "host"}, {"host"}]
    # It has outgrown its share.
    assert homes(pipe.components["vae"].float()) == {"host"}


@every_mode
@torch.no_grad()
def test_writes_reach_the_model_and_not_its_copy(mode):
    theirs, ours = pair(Stack(3), mode)
    twin, x = copy.deepcopy(ours), inputs(mode, 2, WIDTH)
    before = theirs(x)
    for model in theirs, ours:
        first, second, third = (layer.weight for layer in model.layers)
        with rewriting(model):
            first.data += second
            second.data = first * 0.5
            third.data[3:9].T.mul_(-2)
    assert_same(ours(x), theirs(x))
    assert_same(twin(x), before)
    assert homes(ours) == homes(twin) == {mode}
    with pytest.raises(ArgumentError, match="written to"):
        ours.layers[0].weight.add_(1)


@every_mode
def test_a_failed_write_leaves_the_model_placed(mode):
    theirs, ours = pair(Stack(2), mode)
    with pytest.raises(RuntimeError, match="size"), rewriting(ours):
        ours.layers[0].weight.data += inputs(mode, 3)
    assert homes(ours) == {mode}
    assert_same(ours.state_dict(), theirs.state_dict())


@needs_gpu
@torch.no_grad()
def test_weights_that_a_graph_has_captured_are_not_changed_behind_it():
    ours, x, graph = pair(Stack(2), "gpu")[1], inputs("gpu", 2, WIDTH), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        ours(x)
    with pytest.raises(ArgumentError, match="CUDA graph"), rewriting(ours):
        pass


@pytest.fixture
def fetched(monkeypatch):
    """Has the GPU encode, and lists the weights that were ever all or partly in host memory as rANS."""
    if IS_MOCK:
        monkeypatch.setattr(packing, "is_on_gpu", lambda _: True)
    found, fetch, wrap = [], Packer.fetch, Packer.wrap

    def watched_wrap(packer, packed, like):
        if not packed.len_on_gpu:
            found.append(like.shape)
        return wrap(packer, packed, like)

    monkeypatch.setattr(Packer, "wrap", watched_wrap)
    monkeypatch.setattr(Packer, "fetch", lambda *both: found.append(both[1].shape) or fetch(*both))
    return found


@needs_kernels
@pytest.mark.parametrize(("mode", "fused"), [("gpu", False), ("gpu", True), ("host", False)])
def test_weights_on_the_gpu_go_straight_to_their_home(mode, fused, fetched):
    theirs, ours = pair(nn.Sequential(layer(), layer(128, 192)), mode, fused=fused)
    assert (fetched, homes(ours)) == ([], {"tiles" if fused else mode})
    assert_same(ours.state_dict(), theirs.state_dict())


@needs_kernels
@pytest.mark.parametrize("fused", [False, True])
def test_a_packed_model_is_compressed_on_the_gpu_as_it_loads(fused, fetched, tmp_path):
    theirs = llama()
    theirs.model.layers = theirs.model.layers[:1]
    theirs.config.num_hidden_layers = 1
    theirs.save_pretrained(tmp_path / "raw")
    compress(tmp_path / "raw", tmp_path / "packed")
    ours = from_pretrained(tmp_path / "packed", resident="gpu", fused=fused)
    assert fetched == []
    assert_same(ours.state_dict(), theirs.state_dict())


@needs_kernels
@torch.no_grad()
def test_tiles_that_were_made_are_taken_back_if_memory_runs_out(fetched):
    theirs = nn.Sequential(layer(), layer(128, 192)).to(device_of("gpu"))
    ours, full = copy.deepcopy(theirs), torch.cuda.OutOfMemoryError("out of memory")
    with (
        patch("weightpack._resident.placing._GpuPlacement._settle", side_effect=full),
        pytest.raises(MemoryError, match=r"need \d+ bytes"),
    ):
        compress_model(ours, fused=True)
    assert [weight.stored.packed.len_on_gpu for weight in (ours[0].weight, ours[1].weight)] == [0, 0]
    x = inputs("gpu", 2, 128)
    assert_same(ours(x), theirs(x))
    assert_same(compress_model(ours)(x), theirs(x))


@every_mode
@torch.no_grad()
def test_compiled_code_follows_writes_and_casts(mode):
    theirs, ours = pair(Stack(2), mode)
    compiled, x = torch.compile(ours, backend="aot_eager", fullgraph=True), inputs(mode, 2, WIDTH)
    assert_same(compiled(x), theirs(x))
    for model in theirs, ours:
        with rewriting(model):
            model.layers[0].weight.data *= 2
    assert_same(compiled(x), theirs(x))
    assert_same(compiled.float()(x.float()), theirs.float()(x.float()))
