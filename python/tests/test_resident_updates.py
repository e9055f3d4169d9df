"""`apply_file` on models whose weights are compressed."""

import copy

import pytest
import torch
from torch import nn

from resident_support import MODES, WIDTH, Stack, compressed_names, inputs, needs_kernels, pair
from support import assert_same
from weightpack import ArgumentError, FormatError, WrongBaseError, compress_model
from weightpack._resident import internals
from weightpack._resident.tiles import Tiles
from weightpack.torch import apply_file, save

TARGETS = {
    "model": lambda model: model,
    "state_dict": lambda model: model.state_dict(),
    "parameters": lambda model: dict(model.named_parameters()),
}


def step(model):
    """Changes a raw model, and returns the update."""
    old = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for weight in model.parameters():
            weight.view(-1)[::50] *= 1.01
    return save(model.state_dict(), base=old)


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("mode", MODES)
def test_updates_give_the_raw_models_weights_and_outputs(mode, targets):
    theirs, ours = pair(Stack(depth=3), mode)
    x, names = inputs(mode, 4, WIDTH), compressed_names(ours)
    twin, before, given = copy.deepcopy(ours), ours(x), TARGETS[targets](ours)
    for _ in range(2):
        apply_file(given, step(theirs))
        assert torch.equal(ours(x), theirs(x))
    assert_same(ours.state_dict(), theirs.state_dict())
    if targets == "state_dict":
        assert_same(given, theirs.state_dict())
    assert compressed_names(ours) == names
    assert all(ours.get_parameter(name).stored.is_placed for name in names)
    assert torch.equal(twin(x), before)


@needs_kernels
def test_a_fused_model_stays_fused():
    theirs, ours = pair(Stack(depth=2), "gpu", fused=True)
    apply_file(ours, step(theirs))
    assert_same(ours.state_dict(), theirs.state_dict())
    assert all(isinstance(layer.weight.stored.source, Tiles) for layer in ours.layers)
    x = inputs("gpu", 4, WIDTH)
    assert torch.equal(ours(x), compress_model(theirs, fused=True)(x))


@pytest.mark.parametrize("name", ["layers.2.weight", "layers.2.bias", None])
def test_a_wrong_base_or_damage_changes_nothing(name, monkeypatch):
    monkeypatch.setattr("weightpack._resident.applying.BATCH", 1)
    theirs, ours = pair(Stack(depth=3), "cpu")
    before = copy.deepcopy(theirs.state_dict())
    if name:
        theirs.get_parameter(name).data[-1] += 1
    update = bytearray(step(theirs))
    if not name:
        update[int.from_bytes(update[16:24], "little") - 40] ^= 1
    with pytest.raises(WrongBaseError if name else FormatError):
        apply_file(ours, update)
    assert_same(ours.state_dict(), before)


@pytest.mark.parametrize("stored", [["0.weight"], ["0.weight", "1.weight"]])
def test_tied_weights_need_one_name(stored):
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False))
    model[1].weight = model[0].weight
    theirs, ours = pair(model, "cpu")
    old = theirs[0].weight.detach()
    new = old.clone()
    new[::9] += 1
    apply_file(ours, save(dict.fromkeys(stored, new), base=dict.fromkeys(stored, old)))
    assert ours[1].weight is ours[0].weight
    assert torch.equal(ours[1].weight.clone(), new)


def test_what_cannot_be_updated_says_why(monkeypatch):
    theirs, ours = pair(Stack(depth=2), "cpu")
    before, update, twin = ours.state_dict(), step(theirs), copy.deepcopy(ours)
    with pytest.raises(ArgumentError, match="pass the model"):
        apply_file(dict(twin.named_parameters()), update)
    apply_file(twin, update)
    assert_same(twin.state_dict(), theirs.state_dict())
    with pytest.raises(ArgumentError, match="a view"):
        apply_file({"layers.0.weight": ours.layers[0].weight[:5]}, update)
    monkeypatch.setattr(internals, "captures", internals.captures + 1)
    with pytest.raises(ArgumentError, match="CUDA graph"):
        apply_file(ours, update)
    assert_same(ours.state_dict(), before)
