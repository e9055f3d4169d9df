"""The folders that the second release wrote open in every later one, so they are never made again."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import weightpack
from support import HERE, assert_same, raw
from weightpack.distributed import Reader
from weightpack.sync import Subscriber
from weightpack.torch import load_file, load_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def model(step):
    """Made-up weights, of which each step changes one in 97."""
    numbers = torch.arange(64 * 320)
    values = ((numbers * numbers % 1009 - 504) / 8192).bfloat16()
    values.view(torch.int16)[::97] += step
    return {"w": values.reshape(64, 320), "bias": torch.arange(6.0) + step}


def state(step):
    tensors = model(step)
    plain = {"step": step, "name": "run", "betas": (0.9, 0.99), "order": np.arange(3)}
    return {"model": tensors, "tied": tensors["w"], "columns": tensors["bias"].reshape(2, 3).T, **plain}


@pytest.fixture
def stored(tmp_path):
    """A copy, with the link that not every checkout could hold."""
    folder = shutil.copytree(HERE / "second_release", tmp_path / "stored")
    (folder / "packed/latest").symlink_to("step-3")
    return folder


def test_a_packed_folder_with_its_base_inside(stored, tmp_path):
    assert weightpack.verify(stored / "packed").files == 3
    weightpack.decompress(stored / "packed", back := tmp_path / "back")
    for step in 1, 2:
        assert_same(load_file(stored / f"packed/step-{step}"), model(step))
        assert (back / f"step-{step}/model.safetensors").read_bytes().endswith(raw(model(step)["w"]))
    assert (back / "config.json").read_text() == "{}"
    assert str((back / "latest").readlink()) == "step-3"
    (stored / "packed/config.json").write_text("[]")
    with pytest.raises(weightpack.FormatError, match=r"config\.json"):
        weightpack.verify(stored / "packed")


def test_a_folder_of_hct(stored, tmp_path):
    weightpack.decompress(stored / "hct", tmp_path / "back")
    ramp = torch.arange(32 * 48.0).reshape(32, 48) / 1000
    assert torch.allclose(load_file(tmp_path / "back/model.safetensors")["ramp"], ramp, atol=2e-3)


@pytest.mark.parametrize("step", [1, 2])
def test_saved_state_and_its_difference(step, stored):
    found, wanted = load_state(stored / f"state/step-{step}"), state(step)
    assert found["tied"] is found["model"]["w"]
    for name in "model", "tied", "columns", "order":
        assert_same(found.pop(name), wanted.pop(name))
    assert found == wanted


@pytest.mark.parametrize("step", [1, 2])
def test_a_distributed_checkpoint_and_its_difference(step, stored):
    found = {"model": {name: torch.empty_like(tensor) for name, tensor in model(0).items()}, "step": None}
    dcp.load(found, storage_reader=Reader(stored / f"distributed/step-{step}"))
    assert_same(found["model"], model(step))
    assert found["step"] == step


def test_a_place_of_anchors_and_updates(stored):
    subscriber = Subscriber(stored / "sync")
    served = {name: torch.zeros_like(tensor) for name, tensor in model(0).items()}
    for version in 1, 2, 3:
        subscriber.update(served, version)
        assert subscriber.version == version
        assert_same(served, model(version))
