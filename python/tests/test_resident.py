"""`compress_model`, against the same model uncompressed."""

import copy
import io
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from resident_support import MODES, WIDTH, Stack, compressed_names, device_of, inputs, pair
from support import assert_same, run_python
from weightpack import ArgumentError, GpuError, WeightpackWarning, compress_model
from weightpack._resident.planning import Cost, Costs, plans_for

every_mode = pytest.mark.parametrize("mode", MODES)
every_grad_mode = pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])


@every_mode
@every_grad_mode
@pytest.mark.parametrize("group_size", [1, None, 300_000])
def test_layers_run_twice_and_out_of_order(mode, context, group_size):
    theirs, ours = pair(Stack(), mode, group_size=group_size)
    x, choose = inputs(mode, 3, 5, WIDTH)[:, -2:], random.Random(0)
    with context():
        for order in [None, None, *(choose.choices(range(6), k=9) for _ in range(4))]:
            assert_same(ours(x, order), theirs(x, order))


@every_mode
@every_grad_mode
@pytest.mark.parametrize("group_size", [1, None])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_layer_chooses_the_same_product_as_the_raw_one(mode, context, group_size, requires_grad):
    """`mm` and `bmm` round differently, though often not on the CPU."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16).requires_grad_(requires_grad)
    x, chosen = inputs(mode, 2, 5, WIDTH)[:, -2:], []
    for model in pair(layer, mode, group_size=group_size):
        with context(), torch.autograd.profiler.profile() as profile:
            model(x)
        chosen.append({event.name for event in profile.function_events} & {"aten::mm", "aten::bmm"})
    assert chosen[0] == chosen[1] != set()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(200, WIDTH), nn.Linear(WIDTH, 200)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(64, 64, 3, padding=1).to(memory_format=torch.channels_last)
        self.attention = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 16)
        self.children_read_directly = Stack(3)
        self.bfloat16()

    def forward(self, ids):
        first, second, third = (layer.weight for layer in self.children_read_directly.layers)
        held = [first.t(), second[64:].reshape(-1, 64, WIDTH)[1], third.contiguous().view(torch.int16)]
        x = self.attention(self.embed(ids))
        x = self.conv(x.view(len(x), -1, 2, 2, 64).flatten(1, 2).permute(0, 3, 1, 2)).reshape(x.shape)
        for expert in 3, 1:
            x = functional.linear(x.transpose(0, 1), self.experts[expert])
        x = torch.einsum("btw,vw->btv", x @ held[0], first + third)
        return {
            "out": self.head(x),
            "slice": x @ held[1].T,
            "bits": held[2] + 1,
            "cat": torch.cat([third, first]),
        }


@every_mode
@every_grad_mode
def test_any_use_of_a_weight_sees_its_own_values(mode, context):
    theirs, ours = pair(Awkward(), mode)
    assert len(compressed_names(ours)) == 10
    assert ours.head.weight is ours.embed.weight
    ids = torch.arange(12, device=device_of(mode)).view(3, 4)
    with context():
        assert_same(ours(ids), theirs(ids))


@every_mode
def test_recurrent_layers_stay_raw(mode):
    theirs, ours = pair(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LSTM(WIDTH, 64)), mode)
    assert compressed_names(ours) == ["0.weight"]
    x = inputs(mode, 2, WIDTH).float()
    assert_same(ours(x)[0], theirs(x)[0])


@every_mode
def test_gradients_are_the_same(mode):
    theirs, ours = pair(Stack(), mode)
    for model in theirs, ours:
        model.layers[2].requires_grad_(False)
        model(inputs(mode, 4, WIDTH)).square().sum().backward()
    found, wanted = ({n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (ours, theirs))
    assert_same(found, wanted)
    with pytest.raises(ArgumentError, match="written to"):
        torch.optim.SGD(ours.parameters()).step()


@pytest.mark.parametrize("gradients", ["before compressing", "before the step", "in the step"])
def test_an_earlier_optimiser_raises_and_changes_nothing(gradients):
    model = Stack(2)
    before, optimiser = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=1)

    def backward():
        model(inputs("cpu", 4, WIDTH)).sum().backward()

    if gradients == "before compressing":
        backward()
    compress_model(model, "cpu")
    if gradients == "before the step":
        backward()
    with pytest.raises(ArgumentError, match=r"layers\.0\.weight.*optimiser was made before"):
        optimiser.step(backward if gradients == "in the step" else None)
    assert_same(model.state_dict(), before)


def test_an_earlier_optimiser_trains_beside_frozen_weights():
    theirs = Stack(2)
    ours, start = copy.deepcopy(theirs), theirs.layers[0].bias.clone()
    for model in theirs, ours:
        optimiser = torch.optim.SGD(model.parameters(), lr=1)
        if model is ours:
            compress_model(model, "cpu")
        for layer in model.layers:
            layer.weight.requires_grad_(False)
        optimiser.step(lambda model=model: model(inputs("cpu", 4, WIDTH)).sum().backward())
    assert_same(ours.state_dict(), theirs.state_dict())
    assert not torch.equal(ours.layers[0].bias, start)


@every_mode
@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data[3].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: torch.neg(layer.weight.clone(), out=layer.weight.detach()),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: setattr(layer.weight, "data", layer.weight * 2),
        lambda layer: layer.load_state_dict({"weight": layer.weight * 2}),
        lambda layer: layer.share_memory(),
        lambda layer: layer.weight.as_strided((WIDTH + 1, WIDTH), (WIDTH, 1)),
        lambda layer: layer.weight.clone().set_(layer.weight),
        lambda layer: setattr(layer.weight.clone(), "data", layer.weight.data),
    ],
)
def test_an_unsupported_use_raises_and_changes_nothing(mode, use):
    theirs, ours = pair(Stack(2), mode)
    with torch.no_grad(), pytest.raises(ArgumentError, match='weight": a compressed weight cannot be'):
        use(ours.layers[1])
    assert_same(ours(inputs(mode, 2, WIDTH)), theirs(inputs(mode, 2, WIDTH)))


def test_a_refusal_names_the_weight_and_the_cure():
    weight = pair(Stack(2), "cpu")[1].float().layers[1].weight.detach()
    for use, cure in [
        (lambda: weight[3].mul_(2), "before compressing"),
        (lambda: setattr(weight, "data", torch.ones(3)), "before compressing"),
        (weight.numpy, "clone"),
        (weight.untyped_storage().data_ptr, "clone"),
    ]:
        with pytest.raises(ArgumentError, match=rf'"layers\.1\.weight".*{cure}'):
            use()


@every_mode
def test_state_dicts_and_copies(mode):
    theirs, ours = pair(Awkward(), mode)
    state = ours.to(device_of(mode)).state_dict()
    assert_same(state, theirs.state_dict())
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    state["embed.weight"].zero_()
    assert ours.state_dict(keep_vars=True)["head.weight"] is ours.head.weight
    torch.save(ours, file := io.BytesIO())
    for twin in ours, copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same(twin.state_dict(), theirs.state_dict())
        assert [name for name, _ in twin.named_parameters()] == [
            name for name, _ in theirs.named_parameters()
        ]


@every_mode
def test_raw_weights_and_dropped_models_are_freed_at_once(mode):
    model = Stack().to(device_of(mode))
    raw = weakref.ref(model.layers[0].weight)
    ring = weakref.ref(compress_model(model, mode).layers[0].weight.stored.ring)
    assert (raw(), ring() is None) == (None, False)
    del model
    assert ring() is None


@every_mode
def test_threads_share_a_model(mode):
    theirs, ours = pair(Stack(), mode)

    @torch.no_grad()
    def run(model, seed):
        with torch.cuda.stream(None if device_of(mode) == "cpu" else torch.cuda.Stream()):
            return model(inputs(mode, 2, WIDTH, seed=seed), random.Random(seed).choices(range(6), k=20)).cpu()

    with ThreadPoolExecutor(2) as pool:
        for seed, found in enumerate(pool.map(run, [ours] * 10, range(10))):
            assert_same(found, run(theirs, seed))


@every_mode
def test_compiled_code_is_not_tied_to_one_model(mode):
    x = inputs(mode, 2, WIDTH)
    for _ in range(2):
        theirs, ours = pair(Stack(3), mode)
        with torch.no_grad():
            assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), theirs(x))


@every_mode
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["jit", "fx"])
@torch.no_grad()
def test_a_trace_holds_no_buffer(mode, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    theirs, ours = pair(Stack(), mode)
    x = inputs(mode, 2, WIDTH)
    traced = torch.jit.trace(ours, x) if tracer == "jit" else make_fx(lambda x: ours(x))(x)
    assert_same(traced(2 * x), theirs(2 * x))


def test_several_threads_may_compress_a_process_s_first_weights():
    program = """
        import time, torch
        from concurrent.futures import ThreadPoolExecutor
        from weightpack._resident.packing import Packer

        class Slow(torch.library.Library):
            def impl(self, *arguments):
                time.sleep(0.2)
                super().impl(*arguments)

        torch.library.Library = Slow
        with ThreadPoolExecutor(4) as pool:
            print(len(list(pool.map(Packer(torch.device("cpu")).pack, torch.ones(4, 128, 128)))))
    """
    assert run_python(program).strip() == "4"


def test_bad_arguments():
    for options, words in [
        ({"resident": "disk"}, "'disk'"),
        ({"resident": "cpu", "fused": True}, "need a GPU"),
        ({"resident": "cpu", "group_size": "1GB"}, "group_size"),
        ({"resident": "host", "device": "cpu"}, "cannot run on cpu"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            compress_model(Stack(1), **options)
    with pytest.raises(ArgumentError, match=r"layers\.0\.weight.*no values"):
        compress_model(Stack(1).to("meta"), "cpu")
    with pytest.raises(GpuError, match="cuda:99"):
        compress_model(Stack(1), device="cuda:99")
    with pytest.warns(WeightpackWarning, match="no weight") as caught:
        compress_model(nn.Linear(4, 4), "cpu")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("kind", "budget", "homes"),
    [
        ("dense", 801, "RRRRRRRR"),
        ("dense", 800, "Rggggggg"),
        ("dense", 761, "gggggggg"),
        ("dense", 760, "ggghghgh"),
        ("dense", 621, "ghghghgh"),
        ("dense", 341, "hhhhhhhh"),
        ("fused", 5000, "tttttttt"),
        ("fused", 700, "tttttttt"),
        ("fused", 600, "ghghghhh"),
    ],
)
def test_a_budget_is_spent_on_speed(kind, budget, homes):
    page = 2 << 20
    cost = Cost(kind, raw=100 * page, rans=70 * page, tiles=75 * page, tiles_buffer=10 * page)
    costs = Costs([cost] * 8, rest=page, limit=100 * page)
    found = costs.best_homes(plans_for("host", fused=kind == "fused", has_budget=True), budget * page)
    letters = {"raw": "R", "tiles": "t", "rans": "g", "host rans": "h"}
    assert "".join(letters[home] for home in found) == homes
    assert costs.on_gpu(found) <= budget * page


@pytest.mark.parametrize(("experts", "home"), [(100, "raw"), (10, "rans")])
def test_dense_weights_stay_raw_only_where_experts_dwarf_them(experts, home):
    page = 2 << 20
    dense = Cost("dense", raw=3 * page, rans=2 * page)
    stack = Cost("sparse", raw=12 * page, rans=8 * page, tiles=9 * page)
    costs = Costs([dense] * 10 + [stack] * experts, rest=0, limit=3 * page)
    plans = plans_for("gpu", fused=False, has_budget=False)
    assert costs.best_homes(plans, budget=1 << 40) == [home] * 10 + ["tiles"] * experts
    compressed = ["rans"] * 10 + ["tiles"] * experts
    assert costs.best_homes(plans, budget=costs.on_gpu(compressed)) == compressed
