"""No way of loading weights into a resident model changes some of them and not the others."""

import copy
import weakref

import pytest
import torch
from torch import nn

from resident_support import MODES, WIDTH, compressed_names, device_of, pair
from support import assert_same
from weightpack import ArgumentError
from weightpack.torch import load_into, load_model, save_file

pytestmark = pytest.mark.parametrize("mode", MODES)


def net(seed):
    """Small tensors come before and after the compressed one."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, 4))


LOADS = {
    "load_into": lambda model, path: load_into(model.state_dict(), path),
    "views": lambda model, path: load_into({k: v.detach()[:] for k, v in model.state_dict().items()}, path),
    "parameters": lambda model, path: load_into(dict(model.named_parameters()), path),
    "load_model": load_model,
    "load_state_dict": lambda model, _: model.load_state_dict(net(2).state_dict()),
    "a child's": lambda model, _: model[1].load_state_dict(net(2)[1].state_dict()),
    "a copy's": lambda model, _: copy.deepcopy(model).load_state_dict(net(2).state_dict(), strict=False),
}


@pytest.mark.parametrize("load", LOADS)
def test_new_weights_are_refused_before_any_is_written(mode, load, path):
    theirs, ours = pair(net(1), mode)
    save_file(net(2).state_dict(), path)
    with pytest.raises(ArgumentError, match=r"compressed weight|CompressedWeight"):
        LOADS[load](ours, path)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_load_that_leaves_the_compressed_weights_as_they_are_works(mode, path):
    theirs, ours = pair(net(1), mode)
    small = {name: value for name, value in net(2).state_dict().items() if name != "1.0.weight"}
    for model in theirs, ours:
        assert model.load_state_dict(small, strict=False).missing_keys == ["1.0.weight"]
    assert_same(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(net(1).state_dict())
    assert_same(ours.state_dict(), net(1).state_dict())
    save_file(small, path)
    load_into({name: value for name, value in ours.state_dict().items() if name in small}, path)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert compressed_names(ours) == ["1.0.weight"]


def test_assigning_replaces_every_weight(mode):
    ours = pair(net(1), mode)[1]
    ours.load_state_dict(net(2).state_dict(), assign=True)
    assert_same(ours.state_dict(), net(2).state_dict())


def average(state, other):
    for name, value in state.items():
        value.lerp_(other[name].to(value.device), 0.5)


def run(model, mode):
    return model(torch.ones(4, device=device_of(mode)))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "owner",
    [lambda model: model, lambda model: model[1], nn.Sequential],
    ids=["the model", "a child", "a wrapper"],
)
def test_a_model_that_was_averaged_through_its_state_dict_stops(mode, context, owner):
    ours, other = copy.deepcopy(pair(net(1), mode)[1]), owner(net(2)).state_dict()
    with context():
        average(owner(ours).state_dict(), other)
    for use in lambda: run(ours, mode), lambda: run(copy.deepcopy(ours), mode), ours.state_dict:
        with pytest.raises(ArgumentError, match=r"1\.0\.weight.*parts of two models"):
            use()


def test_a_mixture_is_not_saved_and_assigning_mends_it(mode):
    theirs, ours = pair(net(1), mode)
    state = ours.state_dict()
    for target in state, theirs.state_dict():
        average(target, net(2).state_dict())
    with pytest.raises(ArgumentError, match="parts of two models"):
        ours.state_dict()
    ours.load_state_dict(state, assign=True)
    assert_same(run(ours.to(device_of(mode)), mode), run(theirs, mode))
    assert_same(ours.state_dict(), theirs.state_dict())


def test_writes_to_a_state_dict_that_make_no_mixture_work(mode):
    theirs, ours = pair(net(1), mode)
    ours.state_dict()["1.0.weight"].zero_()
    other = net(2).state_dict() | {"1.0.weight": theirs[1][0].weight.detach().clone()}
    for model in theirs, ours:
        average(model.state_dict(), other)
    assert_same(run(ours, mode), run(theirs, mode))
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_dropped_state_dict_is_freed_at_once(mode):
    ours = pair(net(1), mode)[1]
    memory = weakref.ref(ours.state_dict()["1.0.weight"].untyped_storage())
    assert memory() is None
