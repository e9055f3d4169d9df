"""Loading into tensors and models that exist already."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from support import assert_same, raw, weights
from weightpack import ArgumentError, safe_open
from weightpack.torch import load_file, load_into, load_model, save_file, save_model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 16), nn.BatchNorm1d(16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("a_row", self.embed.weight.detach()[3])


def test_load_into_fills_the_same_memory(path, saved, device):
    flat = torch.zeros(saved["big"].numel() + 2, dtype=torch.bfloat16, device=device)
    targets = {"big": flat[1:-1].view(1024, 768), "bias": torch.zeros(768, 2, device=device)[:, 1]}
    load_into(targets, path)
    assert_same(targets, {name: saved[name] for name in targets})
    assert raw(flat[[0, -1]]) == bytes(4)


def test_load_into_takes_numpy_arrays_and_raw_bytes(path, saved):
    targets = {"bias": np.zeros((768, 2), ">f4")[:, 0], "big": np.zeros(saved["big"].nbytes, np.uint8)}
    safe_open(path, "np").load_into(targets)
    assert targets["bias"].astype("<f4").tobytes() == raw(saved["bias"])
    assert targets["big"].tobytes() == raw(saved["big"])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (torch.zeros(767), r"F32 \[768\], and its target F32 \[767\]"),
        (torch.zeros(768, dtype=torch.int32), "its target I32"),
        (torch.zeros(768, device="meta"), "meta"),
        (np.frombuffer(bytes(768 * 4), np.float32), "read-only"),
        ([0.0] * 768, "list"),
    ],
)
def test_a_bad_target_stops_the_load_before_it_writes(path, saved, target, cause):
    big = torch.zeros_like(saved["big"])
    with pytest.raises(ArgumentError, match=f'wpk: tensor "bias".*{cause}'):
        safe_open(path, "pt").load_into({"big": big, "bias": target})
    assert not big.any()


def test_overlapping_targets_are_refused(path, device):
    save_file({"a": weights(10), "b": weights(10)}, path)
    flat = weights(15, device=device)
    with pytest.raises(ArgumentError, match=r'"a".*overlaps.*"b"'):
        load_into({"a": flat[:10], "b": flat[5:]}, path)


def test_autograd_notices_the_change(path):
    save_file({"w": torch.ones(3)}, path)
    weight = torch.rand(3, requires_grad=True)
    loss = (weight * weight).sum()
    load_into({"w": weight}, path)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("restore", [load_model, lambda model, path: load_into(model.state_dict(), path)])
@pytest.mark.parametrize("store", [save_model, lambda model, path: save_file(model.state_dict(), path)])
def test_tied_models_round_trip(either_path, device, store, restore):
    model, other = Tied().to(device), Tied().to(device)
    for each in (model, other):
        each.a_row = each.embed.weight.detach()[3]
    store(model, either_path)
    state = model.state_dict()
    restore(other, either_path)
    assert_same(dict(other.state_dict()), dict(state))
    assert other.head.weight is other.embed.weight


def test_save_model_records_ties_as_safetensors_does(tmp_path):
    model, metadata = Tied(), {"by": "us"}
    save_model(model, tmp_path / "ours.safetensors", metadata)
    safetensors.torch.save_model(model, str(tmp_path / "theirs.safetensors"), dict(metadata))
    ours, theirs = (safe_open(tmp_path / f"{name}.safetensors", "pt") for name in ("ours", "theirs"))
    assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
    assert ours.metadata()["head.weight"] == "embed.weight"
    assert metadata == {"by": "us"}


def test_load_model_reports_what_does_not_fit(path):
    save_model(Tied(), path)
    tensors = load_file(path)
    del tensors["head.bias"]
    save_file({**tensors, "spare": weights(1), "head.weight": -tensors["embed.weight"]}, path)
    missing, unexpected = load_model(Tied(), path, strict=False)
    assert (missing, sorted(unexpected)) == (["head.bias"], ["head.weight", "spare"])
    with pytest.raises(RuntimeError, match=r"wpk: .*Tied.*head\.bias.*spare"):
        load_model(Tied(), path)
    with pytest.raises(KeyError, match=r"head\.bias"):
        load_into(Tied().state_dict(), path)


def test_a_module_is_a_target(path):
    saved, target = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4)
    save_file(saved.state_dict(), path)
    load_into(target, path)
    assert_same(dict(target.state_dict()), dict(saved.state_dict()))
