"""What compressed weights do only on a GPU: graphs, budgets, shortages and the fused kernel."""

import copy
import re

import pytest
import torch

from resident_support import GPU_MODES, WIDTH, Stack, compressed_names, inputs, pair
from support import assert_same, free_memory, full_gpu, needs_gpu, weights
from weightpack import compress_model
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
    before = free_memory()
    ours = compress_model(copy.deepcopy(model), "host", gpu_budget=budget * MIB)
    assert (budget - 30) * MIB < before - free_memory() <= (budget + 8) * MIB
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


@pytest.mark.parametrize("rows", [1, 4, 5])
@torch.no_grad()
def test_the_fused_kernel_is_close(rows):
    model = Stack(2, 1024)
    for seed, layer in enumerate(model.layers):
        layer.weight.copy_(weights(1024, 1024, seed=seed))
    theirs, ours = pair(model, "gpu", fused=True)
    assert all(layer.weight.stored.scratch_len for layer in ours.layers)
    x = inputs("gpu", rows, 1, 1024)
    torch.testing.assert_close(ours(x), theirs(x), atol=0.04, rtol=0.02)
    assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), ours(x))


@pytest.mark.parametrize("compile_mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_inductor(compile_mode):
    theirs, ours = (
        torch.compile(model, mode=compile_mode, fullgraph=True) for model in pair(Stack(3), "gpu")
    )
    for seed in range(4):
        x = inputs("gpu", 2, WIDTH, seed=seed)
        assert_same(ours(x).clone(), theirs(x).clone())
