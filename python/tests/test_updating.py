"""`load_into` and `apply_file` give their targets all the file's values, or leave them as they were."""

import io
import os
import signal
import time

import numpy as np
import pytest
import torch

from support import assert_same, damage, needs_gpu, weights
from weightpack import ArgumentError, FormatError, WrongBaseError, safe_open
from weightpack.torch import apply_file, load_into, save_file

# How a second target shares the memory of the first.
TIES = {
    "itself": lambda first: first,
    "a_view": lambda first: first[None],
    "transposed": lambda first: first.T,
    "a_row": lambda first: first[3],
    "a_column": lambda first: first[:, 3],
}


def model(seed, device="cpu", layers=4):
    return {f"layers.{n}": weights(600, 512, seed=seed + n, device=device) for n in range(layers)}


@pytest.mark.parametrize("is_difference", [False, True])
@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_tied_targets_take_one_value_and_refuse_two(tie, is_strided, is_difference, tmp_path, device):
    def state(seed, device="cpu"):
        first = weights(64, 64, seed=seed, device=device)
        first = first.T if is_strided else first
        return {"before": weights(8, seed=seed, device=device), "embed": first, "head": tie(first)}

    save_file(state(0), tmp_path / "base.wpk")
    base = tmp_path / "base.wpk" if is_difference else None
    save_file(state(1), tmp_path / "one.wpk", base=base)
    other = state(1)["head"].clone()
    other[(-1,) * other.ndim] += 1
    save_file(state(1) | {"head": other}, tmp_path / "two.wpk", base=base)

    update, targets = apply_file if is_difference else load_into, state(0, device)
    with pytest.raises(ArgumentError, match=r"two\.wpk.*(embed.*head|head.*embed).*different values"):
        update(targets, tmp_path / "two.wpk")
    assert_same(targets, state(0))
    update(targets, tmp_path / "one.wpk")
    assert_same(targets, state(1))


def test_tied_numpy_targets(path):
    one = np.zeros((4, 4), np.float32)
    values = torch.arange(16.0).view(4, 4)
    save_file({"a": values, "same": values, "turned": values.T}, path)
    with safe_open(path, "np") as file:
        for targets in {"a": one, "turned": one}, {"a": one[::-1], "same": one}:
            with pytest.raises(ArgumentError, match="different values"):
                file.load_into(targets)
            assert not one.any()
        file.load_into({"a": one, "same": one, "turned": one.T})
    assert one.tolist() == values.tolist()


def test_targets_that_interleave_without_sharing(path, device):
    save_file({"even": weights(6, 3), "odd": weights(6, 3, seed=1)}, path)
    both = torch.zeros(6, 6, dtype=torch.bfloat16, device=device)
    targets = {"even": both[:, ::2], "odd": both[:, 1::2]}
    load_into(targets, path)
    assert_same(targets, {"even": weights(6, 3), "odd": weights(6, 3, seed=1)})


def test_an_expanded_target_is_refused(path):
    save_file({"a": torch.ones(3), "b": torch.ones(2, 3)}, path)
    targets = {"a": torch.zeros(3), "b": torch.zeros(3).expand(2, 3)}
    with pytest.raises(ArgumentError, match="expanded"):
        load_into(targets, path)
    assert not targets["a"].any()


@pytest.mark.parametrize("is_difference", [False, True])
def test_damage_is_found_before_anything_is_written(is_difference, path, tmp_path, device):
    save_file(model(0), tmp_path / "base.wpk")
    tuned = {name: tensor * 1.01 for name, tensor in model(0).items()}
    save_file(tuned, path, base=tmp_path / "base.wpk" if is_difference else None)
    damage(path, 0.9)
    targets = model(0, device)
    with pytest.raises(FormatError, match=r"layers\.3"):
        (apply_file if is_difference else load_into)(targets, path)
    assert_same(targets, model(0))


def test_a_base_that_differs_in_its_last_tensor_changes_nothing(path, tmp_path, device):
    save_file(model(0), tmp_path / "base.wpk")
    save_file({name: tensor * 1.01 for name, tensor in model(0).items()}, path, base=tmp_path / "base.wpk")
    save_file(model(0) | {"layers.3": -model(0)["layers.3"]}, tmp_path / "wrong.safetensors")
    targets = model(9, device)
    with pytest.raises(WrongBaseError):
        load_into(targets, path, base=tmp_path / "wrong.safetensors")
    assert_same(targets, model(9))


@needs_gpu
def test_a_wrong_base_on_one_device_changes_no_other(path, tmp_path):
    save_file(model(0), tmp_path / "base.wpk")
    save_file({name: tensor * 1.01 for name, tensor in model(0).items()}, path, base=tmp_path / "base.wpk")
    targets = model(0) | {"layers.3": weights(600, 512, seed=9, device="cuda")}
    with pytest.raises(WrongBaseError):
        apply_file(targets, path)
    assert_same(targets["layers.0"], model(0)["layers.0"])


@pytest.mark.skipif(os.name != "posix", reason="signals are sent only on POSIX systems")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("is_difference", [False, True])
def test_a_signal_waits_until_all_targets_are_written(name, is_difference, path, tmp_path, monkeypatch):
    # These are more than one batch, so some are read after the first have been written.
    number, targets = getattr(signal, name), model(0, layers=10)
    save_file(targets, tmp_path / "base.wpk")
    tuned = {name: tensor * 1.01 for name, tensor in targets.items()}
    save_file(tuned, path, base=tmp_path / "base.wpk" if is_difference else None)
    # The last target is strided, so that Python fills it after the others.
    targets["layers.9"] = targets["layers.9"].T.contiguous().T
    old = targets["layers.0"].clone()

    class Interrupting(io.FileIO):
        def read(self, size):
            if not torch.equal(targets["layers.0"], old):
                os.kill(os.getpid(), number)
                time.sleep(0.05)
            return super().read(size)

    # An update that is too large to hold in memory is still being read as it is applied.
    monkeypatch.setattr("weightpack._core.updating.host_memory", lambda: 0)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with Interrupting(path) as file, pytest.raises(KeyboardInterrupt):
            (apply_file if is_difference else load_into)(targets, file, threads=1)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert_same(targets, tuned)
