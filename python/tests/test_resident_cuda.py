"""What compressed weights do only on a GPU: graphs, budgets, shortages and products of real sizes."""

import copy
import re
import warnings

import pytest
import torch

from resident_support import GPU_MODES, WIDTH, Experts, Mixed, Stack, compressed_names, inputs, pair, routing
from support import assert_same, free_memory, full_gpu, needs_gpu, run_python
from weightpack import WeightpackWarning, compress_model
from weightpack._resident.packing import Packer

pytestmark = needs_gpu
MIB = 1 << 20


@pytest.mark.parametrize("mode", GPU_MODES)
@torch.no_grad()
def test_replays_and_eager_calls_do_not_disturb_each_other(mode):
    theirs, ours = pair(Stack(), mode)
    x, graph = inputs(mode, 2, WIDTH), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        out = ours(x)
    for seed in range(3):
        x.copy_(inputs(mode, 2, WIDTH, seed=seed))
        graph.replay()
        assert_same(out, theirs(x))
        assert_same(ours(x, [5, 0, 1]), theirs(x, [5, 0, 1]))


@pytest.mark.parametrize("mode", GPU_MODES)
@torch.no_grad()
def test_a_call_allocates_no_more_than_the_raw_model(mode):
    x, counts = inputs(mode, 2, WIDTH), []
    for model in pair(Stack(), mode):
        model(x)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        model(x)
        counts.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
    assert counts[0] == counts[1]


@pytest.fixture(scope="module")
def large():
    """A model of 768 MiB on the host, an input, and its output."""
    with torch.device("cuda"):
        model = Stack(24, 4096)
    x = inputs("gpu", 2, 4096)
    with torch.no_grad():
        out = model(x)
    return model.cpu(), x, out


@pytest.mark.parametrize(("budget", "compressed"), [(250, 24), (750, None)])
@torch.no_grad()
def test_a_budget_is_kept_and_used(large, budget, compressed):
    model, x, out = large
    free, allocated = free_memory(), torch.cuda.memory_allocated()
    ours = compress_model(copy.deepcopy(model), "host", gpu_budget=budget * MIB)
    assert free - free_memory() <= (budget + 8) * MIB
    # The driver does not see what PyTorch serves from the gaps in segments that it holds already.
    assert torch.cuda.memory_allocated() - allocated > (budget - 40) * MIB
    assert len(compressed_names(ours)) in ([compressed] if compressed else range(1, 24))
    assert_same(ours(x), out)


@torch.no_grad()
def test_a_shortage_says_what_is_needed_and_can_be_put_right(large):
    model, x, out = copy.deepcopy(large)
    with pytest.raises(MemoryError, match="gpu_budget is 1000"):
        compress_model(model, "host", gpu_budget=1000)
    ballast = torch.empty(free_memory() - 400 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError, match="resident='host'") as caught:
        compress_model(model, "gpu")
    assert 550 * MIB < int(re.search(r"need (\d+) bytes", str(caught.value))[1]) < 650 * MIB
    assert free_memory() > 380 * MIB
    assert_same(compress_model(model, "host")(x), out)
    # Left in the cache, its segment would be split between later tensors and never given back.
    del ballast
    torch.cuda.empty_cache()


@pytest.mark.parametrize("mode", GPU_MODES)
@torch.no_grad()
def test_a_model_that_fills_the_gpu_is_compressed_by_the_cpu(large, mode, monkeypatch):
    encode, refusals = Packer._encode_on_gpu, []

    def watched(packer, values):
        try:
            return encode(packer, values)
        except MemoryError as error:
            refusals.append(str(error))
            raise

    monkeypatch.setattr(Packer, "_encode_on_gpu", watched)
    # Each weight then gets a segment of its own, which can go back to the driver.
    free_memory()
    model, x, out = copy.deepcopy(large[0]).cuda(), *large[1:]
    with full_gpu():
        compress_model(model, mode)
    assert refusals
    assert len(compressed_names(model)) == 24
    assert_same(model(x), out)


@pytest.mark.parametrize(("fused", "least", "most"), [(False, 0.65, 0.8), (True, 0.75, 0.76)])
def test_pytorch_counts_the_compressed_bytes(large, fused, least, most):
    free, allocated = free_memory(), torch.cuda.memory_allocated()
    model = compress_model(copy.deepcopy(large[0]).cuda(), fused=fused)
    assert least < (torch.cuda.memory_allocated() - allocated) / (768 * MIB) < most
    assert (free - free_memory()) / (768 * MIB) < most + 0.02
    del model
    assert torch.cuda.memory_allocated() == allocated


@pytest.mark.parametrize("rows", [1, 33, 300, 5000])
@torch.no_grad()
def test_a_fused_product_is_as_near_to_the_truth_as_cublas_and_needs_little_memory(large, rows):
    theirs, ours = pair(copy.deepcopy(large[0].layers[0]), "gpu", fused=True)
    x = inputs("gpu", rows, 4096)
    exact = torch.nn.functional.linear(x.double(), theirs.weight.double(), theirs.bias.double())
    wanted = theirs(x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    found = ours(x)
    assert torch.cuda.max_memory_allocated() - before < found.nbytes + ours.weight.nbytes * 3 // 4
    assert (found - exact).norm() <= 1.05 * (wanted - exact).norm()
    assert_same(ours(x), found)


@torch.no_grad()
def test_a_fused_model_that_barely_fits_is_loaded(large):
    model, x, out = copy.deepcopy(large)
    ballast = torch.empty(free_memory() - 640 * MIB, dtype=torch.uint8, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WeightpackWarning)
        compress_model(model, fused=True)
    assert (model(x) - out).norm() < 0.05 * out.norm()
    del ballast
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("mode", "fused"), [("gpu", True), ("gpu", False), ("host", False)])
@pytest.mark.parametrize("group_size", [None, 50_000])
@torch.no_grad()
def test_tiles_never_wait_for_the_host_and_so_can_be_captured(mode, fused, group_size):
    if torch.cuda.get_device_capability() < (9, 0) and not fused:
        pytest.skip("PyTorch's own grouped product waits for the host on this GPU")
    ours = pair(Mixed(), mode, fused=fused, group_size=group_size)[1]
    _, ends, ids = routing([1] * 8)
    ours(ids, ends)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(ids, ends)
    for counts in [0, 5, 0, 0, 3, 0, 0, 0], [1, 0, 2, 0, 0, 1, 0, 4]:
        _, new_ends, new_ids = routing(counts)
        ends.copy_(new_ends)
        ids.copy_(new_ids)
        graph.replay()
        assert_same(out, ours(ids, ends))


@pytest.mark.parametrize("mode", GPU_MODES)
@pytest.mark.parametrize("tokens", [8, 300, 3000, 20_000])
@torch.no_grad()
def test_large_experts_are_exact_a_slice_at_a_time(mode, tokens):
    model = Experts()
    model.stack = torch.nn.Parameter(torch.randn(64, 512, 1024, dtype=torch.bfloat16, device="cuda") / 50)
    theirs, ours = pair(model, mode)
    ends = torch.randint(64, (tokens,), device="cuda").bincount(minlength=64).cumsum(0, dtype=torch.int32)
    x = inputs(mode, tokens, 1024)
    assert_same(ours.grouped(x, ends), theirs.grouped(x, ends))


def test_a_bad_index_fails_as_in_pytorch():
    program = """
        import os, torch, weightpack
        table = weightpack.compress_model(torch.nn.Embedding(300, 128, dtype=torch.bfloat16))
        try:
            table(torch.tensor([300], device="cuda")).cpu()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "device-side assert" in run_python(program)


@pytest.mark.parametrize("compile_mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_inductor(compile_mode):
    theirs, ours = (
        torch.compile(model, mode=compile_mode, fullgraph=True) for model in pair(Stack(3), "gpu")
    )
    for seed in range(4):
        x = inputs("gpu", 2, WIDTH, seed=seed)
        assert_same(ours(x).clone(), theirs(x).clone())


@torch.no_grad()
def test_inductor_with_fused_tiles():
    ours = pair(Mixed(), "gpu", fused=True)[1]
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    for counts in [[1] * 8, [0, 5, 0, 0, 3, 0, 0, 0]] * 2:
        _, ends, ids = routing(counts)
        assert_same(compiled(ids, ends).clone(), ours(ids, ends))
