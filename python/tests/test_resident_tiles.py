"""Fused products, embeddings and experts in tiles. `test_mock_gpu.py` also runs these on the mock driver."""

import copy
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from resident_support import (
    GPU_MODES,
    SMALL,
    WIDTH,
    Experts,
    Mixed,
    Stack,
    compressed_names,
    device_of,
    generate,
    inputs,
    layer,
    llama,
    needs_kernels,
    pair,
    routing,
    tokens,
)
from support import assert_same
from weightpack import WeightpackWarning, compress, compress_model, from_pretrained
from weightpack._resident import planning
from weightpack._resident.memory import allocate
from weightpack._resident.tiles import Tiles

pytestmark = needs_kernels
every_mode = pytest.mark.parametrize("mode", GPU_MODES)
every_grad_mode = pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
DEVICE = device_of("gpu")


def tiles_in(model):
    sources = {name: w.stored.source for name, w in model.named_parameters() if hasattr(w, "stored")}
    return {name: source for name, source in sources.items() if isinstance(source, Tiles)}


@contextmanager
def watching(model, decodes_first=False):
    """Collects the names of the kernels that read the model's tiles."""
    used = set()

    class Watched:
        def __init__(self, tensor):
            self.tensor = tensor

        def fused_scratch_len(self, *arguments):
            return None if decodes_first else self.tensor.fused_scratch_len(*arguments)

        def __getattr__(self, name):
            used.update({name} - {"on_host"})
            return getattr(self.tensor, name)

    for tiles in tiles_in(model).values():
        tiles._tensor = Watched(tiles._tensor)
    yield used
    for tiles in tiles_in(model).values():
        tiles._tensor = tiles._tensor.tensor


def assert_close(found, wanted, share=2**-7):
    """Within a rounding or two of bf16, as a share of the largest value."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    error = (found.float() - wanted.float()).abs()
    assert not wanted.numel() or error.max() <= share * wanted.abs().max()


PRODUCTS = {
    "the layer": lambda m, x: m(x),
    "a strided input": lambda m, x: m(x[:, ::2]),
    "an unaligned input": lambda m, x: m(x.view(-1)[1:129]),
    "linear": lambda m, x: functional.linear(x[0], m.weight, m.bias),
    "the last token": lambda m, x: functional.linear(x[:, -2:], m.weight.detach()),
    "matmul": lambda m, x: x @ m.weight.T,
    "mm from the left": lambda m, x: m.weight @ x[0].T,
    "mv": lambda m, x: m.weight @ x[0, 0],
    "einsum": lambda m, x: torch.einsum("btc,rc->btr", x, m.weight),
}


@every_grad_mode
def test_products_read_the_tiles_directly(context):
    theirs, ours = pair(layer(), "gpu", fused=True)
    x = inputs("gpu", 2, 3, 128)
    for name, product in PRODUCTS.items():
        with context(), watching(ours) as used:
            assert_close(product(ours, x), product(theirs, x))
        assert used == {"multiply"}, name


@torch.no_grad()
def test_other_uses_see_the_exact_weight():
    model = layer(250, 190)
    model.weight[3, :6] = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 1e-40, 1e30])
    model.weight[4] = 0
    theirs, ours = pair(model, "gpu", fused=True)
    assert list(tiles_in(ours)) == ["weight"]
    assert_same(ours.state_dict(), theirs.state_dict())
    x = inputs("gpu", 2, 190)
    for use in (
        lambda m: inputs("gpu", 2, 250) @ m.weight,
        lambda m: x @ m.weight[5:].T,
        lambda m: torch.addmm(m.bias, x, m.weight.T, alpha=2),
        lambda m: torch.addmm(m.bias.expand(2, -1), x, m.weight.T),
        lambda m: m.weight.T[torch.tensor([3, 4])],
        lambda m: m(x[:0]),
    ):
        assert_same(use(ours), use(theirs))
    assert_same(ours(x).isnan(), theirs(x).isnan())
    for wrong in x.float(), x[:, 1:]:
        with pytest.raises(RuntimeError):
            ours(wrong)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_many_tokens_are_multiplied_a_slice_of_rows_at_a_time(bias):
    theirs, ours = pair(layer(700, 64, bias), "gpu", fused=True, group_size=40_000)
    x = inputs("gpu", 2, 3, 64)
    with watching(ours, decodes_first=True) as used:
        assert_close(ours(x), theirs(x))
    assert used == {"decode_rows"}


@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_a_matrix_that_does_not_suit_tiles_stays_in_rans(fused):
    model = nn.Sequential(
        nn.Embedding(192, 128), nn.Embedding(192, 128), layer(), layer(8, 4096), nn.Linear(128, 128)
    )
    model[:2].bfloat16()
    noise = torch.randint(1 << 16, (192, 128), generator=torch.Generator().manual_seed(0))
    model[1].weight.view(torch.int16).copy_(noise.to(torch.int16))
    theirs, ours = pair(model, "gpu", fused=fused)
    assert list(tiles_in(ours)) == ["0.weight", "2.weight"][: 1 + fused]
    assert_same(ours.state_dict(), theirs.state_dict())


@every_mode
@every_grad_mode
def test_an_embedding_decodes_only_its_rows(mode, context):
    theirs, ours = pair(nn.Embedding(300, 128, padding_idx=0, dtype=torch.bfloat16), mode)
    ids = torch.tensor([[299, 0, 7], [7, 128, 5]], device=DEVICE)
    with context(), watching(ours) as used:
        for use in (
            lambda m: m(ids),
            lambda m: m(ids.int().T),
            lambda m: m(ids[0, 0]),
            lambda m: m(ids[:0]),
            lambda m: m.weight[-ids.cpu()],
            lambda m: m.weight.index_select(0, ids[1]),
        ):
            assert_same(use(ours), use(theirs))
    assert used == {"look_up"}


# PyTorch would take seconds to start, in each process.
LOOK_UP = """
import ctypes, json, sys
from weightpack._native import Placer

shape, counts_back, index = json.loads(sys.argv[1])
placer, driver, context = Placer(0), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxPushCurrent_v2(context)

def upload(data):
    address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
    driver.cuMemAlloc_v2(ctypes.byref(address), size)
    driver.cuMemcpyHtoDAsync_v2(address, data, size, None)
    driver.cuStreamSynchronize(None)
    return address.value, len(data)

tiles = placer.tile(upload(bytes(1 << 15)), shape, 0)
indices = upload(index.to_bytes(8, "little", signed=True))
tiles.look_up(indices, counts_back, upload(bytes((1 << 15) // shape[0])), 0)
sys.exit(driver.cuStreamSynchronize(None) != 0)
"""


@pytest.mark.parametrize("shape", [[128, 128], [2, 64, 128]])
def test_a_bad_index_fails_an_assertion_on_the_gpu(shape):
    """As PyTorch's own check does, that ends a process's use of CUDA."""
    count = shape[0]
    for counts_back, index in (True, -count), (True, -count - 1), (True, count), (False, -1):
        line = [sys.executable, "-c", LOOK_UP, json.dumps([shape, counts_back, index])]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        is_bad = index != -count
        assert (done.returncode != 0, "is out of range" in done.stderr) == (is_bad, is_bad), done.stderr


ROUTINGS = [[0, 2, 0, 0, 1, 0, 0, 0], [3, 0, 1, 5, 2, 0, 1, 1], [0, 0, 0, 0, 0, 0, 0, 1], [1] * 8]


@every_mode
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("group_size", [None, 50_000])
@torch.no_grad()
def test_only_routed_experts_are_decoded_and_the_results_are_exact(mode, is_transposed, group_size):
    theirs, ours = pair(Experts(is_transposed), mode, group_size=group_size)
    with watching(ours) as used:
        for x, ends, ids in map(routing, ROUTINGS):
            assert_same(ours.grouped(x, ends), theirs.grouped(x, ends))
            assert_same(ours.batched(x, ids - 8), theirs.batched(x, ids - 8))
            assert_same(ours.stack[ids[0]].T.clone(), theirs.stack[ids[0]].T.clone())
        assert_same(ours.stack[2:5, 3].clone(), theirs.stack[2:5, 3].clone())
    assert "look_up" in used
    assert used <= {"look_up", "gather", "decode_routed"}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_products_with_experts_are_fused(is_transposed, context):
    theirs, ours = pair(Experts(is_transposed), "gpu", fused=True)
    for decodes_first, kernels in (
        (False, {"multiply_grouped", "multiply_picked"}),
        (True, {"decode_routed", "look_up"}),
    ):
        with context(), watching(ours, decodes_first) as used:
            for x, ends, ids in map(routing, ROUTINGS[:2]):
                assert_close(ours.grouped(x, ends), theirs.grouped(x, ends))
                assert_close(ours.batched(x, ids), theirs.batched(x, ids))
        assert used == kernels
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(ours.stack[3].clone(), theirs.stack[3].clone())


@pytest.mark.parametrize("is_transposed", [False, True])
@every_grad_mode
def test_a_product_with_one_expert_is_fused(is_transposed, context):
    def product(model, number, x, bias):
        matrix = model.stack[torch.tensor(number, device=DEVICE)]
        return functional.linear(x, matrix.T if is_transposed else matrix, bias)

    theirs, ours = pair(Experts(is_transposed), "gpu", fused=True)
    cases = [(0, inputs("gpu", 19, 64), None), (5, inputs("gpu", 2, 64), inputs("gpu", 128))]
    cases += [(-1, inputs("gpu", 1, 3, 64), None), (2, inputs("gpu", 0, 64), None)]
    for decodes_first, kernel in (False, "multiply_grouped"), (True, "look_up"):
        with context(), watching(ours, decodes_first) as used:
            for case in cases:
                assert_close(product(ours, *case), product(theirs, *case))
        assert used == {kernel}
    # This has an expert's shape, and parts of two.
    x, rows = inputs("gpu", 2, ours.stack.shape[2]), ours.stack.shape[1]
    with context():
        assert_same(*(x @ model.stack.flatten(0, 1)[16 : 16 + rows].T for model in (ours, theirs)))


@torch.no_grad()
def test_the_eager_experts_of_transformers_are_fused():
    model = moe()
    model.set_experts_implementation("eager")
    theirs, ours = pair(model.model.layers[0].mlp, "gpu", fused=True)
    x = inputs("gpu", 1, 5, 128)
    with watching(ours) as used:
        assert_close(ours(x), theirs(x), share=0.03)
    assert used == {"multiply_grouped"}


@torch.no_grad()
def test_many_tokens_are_sorted_by_the_experts_that_they_pick(monkeypatch):
    monkeypatch.setattr("weightpack._resident.tiles._MAX_UNSORTED", 4)
    theirs, ours = pair(Experts(), "gpu", fused=True)
    x, _, ids = routing(ROUTINGS[1])
    with watching(ours) as used:
        assert_close(ours.batched(x, ids), theirs.batched(x, ids))
    assert used == {"multiply_grouped"}


@torch.no_grad()
def test_picked_experts_act_as_an_ordinary_copy():
    x, _, ids = routing(ROUTINGS[0])
    results = []
    for model in pair(Experts(), "gpu", fused=True):
        picks = ids.clone()
        picked = model.stack[picks]
        picks.zero_()
        picked[1].zero_()
        assert picked.mul_(2) is picked
        results.append({"values": copy.deepcopy(picked), "product": torch.bmm(picked, x.unsqueeze(-1))})
    assert_same(*results)


@pytest.mark.parametrize("fused", [False, True])
def test_compiled_code_does_what_eager_code_does(fused):
    ours = pair(Mixed(), "gpu", fused=fused)[1]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for _, ends, ids in map(routing, ROUTINGS[:2]):
        with torch.no_grad(), watching(ours) as eager_kernels:
            wanted = ours(ids, ends)
        with torch.no_grad(), watching(ours) as kernels:
            assert_same(compiled(ids, ends), wanted)
        assert kernels == eager_kernels


def test_gradients_flow_through_fused_products():
    theirs, ours = pair(Mixed(), "gpu", fused=True)
    _, ends, ids = routing(ROUTINGS[1])
    for model in theirs, ours:
        model(ids, ends).square().sum().backward()
    for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(found.grad, wanted.grad, share=0.03)


def gpt2():
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=500, n_positions=128)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def moe():
    sizes = {**SMALL, "hidden_size": 128, "num_hidden_layers": 1, "moe_intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=8, num_experts_per_tok=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize(("make", "kernels"), [(llama, set()), (gpt2, set()), (moe, {"multiply_grouped"})])
@torch.no_grad()
def test_a_packed_model_loads_into_tiles_and_never_decodes_a_matrix(make, kernels, tmp_path):
    torch.manual_seed(0)
    theirs = make().eval().to(DEVICE)
    theirs.save_pretrained(tmp_path / "raw")
    compress(tmp_path / "raw", tmp_path / "packed")
    ours = from_pretrained(
        tmp_path / "packed",
        resident="gpu",
        fused=True,
        experts_implementation=("grouped_mm" if kernels else None),
    )
    assert list(tiles_in(ours)) == [name for name, w in theirs.named_parameters() if w.nbytes >= 32 << 10]
    with watching(ours) as used:
        assert_close(ours(tokens("gpu")).logits, theirs(tokens("gpu")).logits, share=0.03)
    assert used == {"look_up", "multiply"} | kernels
    assert_same(ours.state_dict(), theirs.state_dict())


@every_mode
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@torch.no_grad()
def test_each_way_that_transformers_runs_experts_is_exact(mode, implementation):
    model = moe()
    model.set_experts_implementation(implementation)
    theirs, ours = pair(model, mode)
    with watching(ours) as used:
        assert_same(generate(ours, tokens(mode)[:1]), generate(theirs, tokens(mode)[:1]))
    assert len(tiles_in(ours)) == 3
    assert used <= {"look_up", "gather", "decode_routed"}


def test_lora_trains_on_fused_layers():
    peft = pytest.importorskip("peft")
    gradients = []
    for model in pair(Stack(2), "gpu", fused=True):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["0", "1"], init_lora_weights=False)
        )
        with watching(model) as used:
            loss = tuned(inputs("gpu", 4, WIDTH)).float().square().mean()
        loss.backward()
        gradients.append([weight.grad for weight in tuned.parameters() if weight.requires_grad])
    assert used == {"multiply"}
    for wanted, found in zip(*gradients, strict=True):
        assert_close(found, wanted, share=0.03)


@pytest.fixture
def deep(monkeypatch):
    """A model of 64 layers of 32 KiB, and its size. Pages are as much smaller than real ones as it is."""
    monkeypatch.setattr(planning, "_PAGE", 512)
    model = nn.Sequential(*(layer(128, 128, bias=False) for _ in range(64))).to(DEVICE)
    return model, 64 << 15


def least_needed(model):
    with pytest.raises(MemoryError, match="gpu_budget is 1;") as caught:
        compress_model(model, gpu_budget=1, fused=True)
    return int(re.search(r"need (\d+) bytes", str(caught.value))[1])


@pytest.mark.parametrize("is_budget", [False, True])
@torch.no_grad()
def test_short_of_memory_as_many_layers_as_fit_are_tiles(deep, is_budget, monkeypatch):
    model, size = deep
    wanted, needed = model.state_dict(), least_needed(model)
    if not is_budget:
        # Half of what is spare is kept for activations.
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (needed + size // 20, size))
    compress_model(model, fused=True, gpu_budget=needed + size // 40 if is_budget else None)
    assert 4 < len(tiles_in(model)) < 32
    assert_same(model.state_dict(), wanted)


def test_the_smallest_weights_stay_raw_unless_memory_is_short(monkeypatch):
    monkeypatch.setattr(planning, "_PAGE", 512)
    monkeypatch.setattr(planning, "_TINY_SHARE", 8)
    model = nn.Sequential(layer(128, 128), *(layer(192, 128) for _ in range(6)))
    assert compressed_names(pair(model, "host")[1]) == [f"{number}.weight" for number in range(1, 7)]
    with pytest.raises(MemoryError) as caught:
        pair(model, "host", gpu_budget=1)
    needed = int(re.search(r"need (\d+) bytes", str(caught.value))[1])
    assert len(compressed_names(pair(model, "host", gpu_budget=needed)[1])) == 7


@torch.no_grad()
def test_running_out_of_memory_leaves_the_model_usable():
    theirs = Stack(3).to(DEVICE)
    ours, x = copy.deepcopy(theirs), inputs("gpu", 2, WIDTH)
    full = torch.cuda.OutOfMemoryError("out of memory")
    with patch("weightpack._resident.tiling.allocate", side_effect=full):
        with (
            patch("weightpack._resident.placing.allocate", side_effect=full),
            pytest.raises(MemoryError, match=r"need \d+ bytes"),
        ):
            compress_model(ours, fused=True)
        assert_same(ours(x), theirs(x))
        with pytest.warns(WeightpackWarning, match="no product is fused"):
            compress_model(ours, fused=True)
    assert_same(ours(x), theirs(x))


def test_tiles_and_rans_are_in_pytorchs_memory_and_freed_with_the_model():
    held = []

    def counted(device, size):
        memory = allocate(device, size)
        held.append((torch.multiprocessing.reductions.StorageWeakRef(memory.untyped_storage()), size))
        return memory

    def total():
        return sum(size for memory, size in held if not memory.expired())

    for fused, least, most in (False, 0.6, 0.73), (True, 0.75, 0.77):
        model = nn.Sequential(layer(256, 256), layer(256, 256)).to(DEVICE)
        with (
            patch("weightpack._resident.tiling.allocate", counted),
            patch("weightpack._resident.placing.allocate", counted),
        ):
            compress_model(model, fused=fused)
        assert least < total() / (4 * 256 * 256) < most
        del model
        assert total() == 0
