"""Updates from a dictionary of tensors, and chains of them in files."""

import gc
import io

import numpy as np
import pytest
import torch

import weightpack
import weightpack.numpy
from support import assert_same, weights
from weightpack import ArgumentError, FormatError, WeightpackError, WrongBaseError
from weightpack.torch import apply_file, load, load_file, load_into, save, save_file


def model(steps=0, device="cpu"):
    """Each step moves one value in 97 of each tensor but the last."""
    tensors = {
        "large": weights(700, 1000),
        "norm": weights(576, seed=1),
        "half": weights(64, 64, seed=2).half(),
        "single": weights(64, 64, seed=3).float(),
        "fp8": (weights(64, 64, seed=4) * 100).to(torch.float8_e4m3fn),
        "count": torch.tensor(steps),
        "empty": torch.empty(0, 3),
        "frozen": weights(300, 300, seed=5),
    }
    for name in "large", "norm", "half", "single", "fp8":
        for step in range(steps):
            tensors[name].view(-1).view(torch.uint8)[4 * step :: 97 * tensors[name].itemsize] ^= 1
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def test_an_update_is_small_and_applies_and_loads(device):
    update = save(model(1, device), {"step": "1"}, base=model(0, device))
    assert len(update) < 12_000
    with weightpack.safe_open(update, "pt") as file:
        assert file.metadata() == {"step": "1"}
    assert_same(load(update, device, base=model(0, device)), model(1))
    assert_same(load(update, base=save(model())), model(1))
    held = model(0, device)
    apply_file(held, update)
    assert_same(held, model(1))


def test_a_base_may_be_strided_or_of_numpy():
    old, new = model()["single"], model(1)["single"]
    update = save({"w": new}, base={"w": old.T.contiguous().T})
    assert len(update) < 500
    assert np.array_equal(weightpack.numpy.load(update, base={"w": old.numpy()})["w"], new.numpy())
    assert weightpack.numpy.save({"w": new.numpy()}, base={"w": old.numpy()}) == update


def test_an_open_file_keeps_its_base():
    with weightpack.safe_open(save(model(1), base=model()), "pt", base=(base := model())) as file:
        base.clear()
        gc.collect()
        assert_same(file.get_tensors(), model(1))


def test_a_base_of_other_things_is_refused_by_name():
    with pytest.raises(ArgumentError, match=r'"large".*not an array'):
        save(model(), base={"large": 3})


@pytest.mark.parametrize("name", ["large", "norm", "frozen"])
def test_a_wrong_base_changes_nothing(name, device):
    def wrong(device="cpu"):
        tensors = model(0, device)
        tensors[name].view(-1)[-1] += 1
        return tensors

    held = wrong(device)
    with pytest.raises(WrongBaseError, match=name):
        apply_file(held, save(model(1), base=model()))
    assert_same(held, wrong())


def test_no_damage_changes_anything(device):
    update, held = save(model(1), base=model()), model(0, device)
    for place in range(0, len(update), len(update) // 40):
        flipped = bytearray(update)
        flipped[place] ^= 16
        for damaged in flipped, update[:place]:
            with pytest.raises(FormatError):
                apply_file(held, damaged)
    assert_same(held, model())


def test_a_failure_to_read_at_any_point_changes_nothing():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            self.reads_left -= 1
            if self.reads_left < 0:
                raise OSError("the disk is gone")
            return super().read(size)

    # The largest tensor is replaced whole, so that it takes several reads.
    new = model(1) | {"large": weights(3000, 1000, seed=9)}
    old = model() | {"large": weights(3000, 1000)}
    update, held = save(new, base=old), {name: tensor.clone() for name, tensor in old.items()}
    for reads in range(1, 100):
        file = Failing(update)
        file.reads_left = reads
        try:
            apply_file(held, file, threads=1)
            break
        except (OSError, WeightpackError):
            assert_same(held, old)
    assert reads > 3
    assert_same(held, new)


def test_a_base_is_not_overwritten_while_it_is_read():
    update, base = save(model(1), base=model()), model()
    with pytest.raises(ArgumentError, match="part of the base"):
        load_into(base, update, base=base)
    assert_same(base, model())
    targets = model(5)
    load_into(targets, update, base=base)
    assert_same(targets, model(1))


@pytest.mark.parametrize("place", ["far/away/from/it", "a/b/c/d", "a/other/place", "."])
def test_a_base_is_kept_for_a_distant_difference(tmp_path, place):
    base, update = tmp_path / "a/b/base.safetensors.wpk", tmp_path / place / "update.safetensors.wpk"
    for folder in base.parent, update.parent:
        folder.mkdir(parents=True, exist_ok=True)
    old, other = {"w": weights(64, 64)}, {"w": weights(64, 64, seed=1)}
    save_file(old, base)
    save_file(old, update, base=base)
    save_file(old, base, {"same": "weights"})
    with pytest.raises(ArgumentError, match=r"update\.safetensors\.wpk is a difference from it"):
        save_file(other, base)
    assert_same(load_file(update), old)
    update.unlink()
    save_file(other, base)


def test_a_chain_of_files_opens_by_its_last(tmp_path, device, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(model(), "0.safetensors")
    save_file(model(1, device), "1.wpk", base="0.safetensors")
    assert save_file(model(2, device), "2.wpk", base="1.wpk").stored_bytes < 12_000
    with weightpack.safe_open("2.wpk", "pt", device) as file:
        monkeypatch.chdir(tmp_path.parent)
        assert_same(file.get_tensors(), model(2))

    with pytest.raises(ArgumentError, match=r"1\.wpk is a difference from it"):
        save_file(model(7), tmp_path / "0.safetensors")
    save_file(model(), tmp_path / "0.safetensors")

    (tmp_path / "0.safetensors").unlink()
    targets = model(5, device)
    with pytest.raises(WrongBaseError, match=r"1\.wpk.*0\.safetensors is missing"):
        load_into(targets, tmp_path / "2.wpk")
    assert_same(targets, model(5))
    assert_same(load_file(tmp_path / "2.wpk", device, base=model()), model(2))


def test_a_trainers_folder_uses_each_counterpart(tmp_path):
    for step in 0, 1:
        folder = tmp_path / f"checkpoint-{step}"
        folder.mkdir()
        save_file(model(step), folder / "model.safetensors")
        moments = {0: {"exp_avg": -model(step)["large"].float(), "step": torch.tensor(step)}}
        torch.save({"state": moments, "param_groups": [{"lr": 0.1}]}, folder / "optimizer.pt")
        torch.save({"seed": 1}, folder / "training_args.bin")
    packed = tmp_path / "packed"
    report = weightpack.compress(folder, packed, base=tmp_path / "checkpoint-0")
    assert report.stored_bytes < 0.02 * report.bytes
    moved = (tmp_path / "checkpoint-0").rename(tmp_path / "moved")
    weightpack.decompress(packed, tmp_path / "restored", base=moved)
    assert (tmp_path / "restored/optimizer.pt").read_bytes() == (folder / "optimizer.pt").read_bytes()
