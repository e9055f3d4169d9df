"""JAX, on the CPU and on a GPU."""

import os

import numpy as np
import pytest
import torch

from support import assert_same, raw, weights
from weightpack import ArgumentError, WeightpackWarning, safe_open
from weightpack.numpy import save_file
from weightpack.torch import load_file

# Or it would leave no room for PyTorch.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax = pytest.importorskip("jax")


def test_round_trip(path, tmp_path, device):
    tensors = {f"{n}": weights(300, 500, seed=n) for n in range(2)}
    tensors |= {"one": torch.tensor(1.5), "two": torch.tensor(2.5), "none": torch.empty(0, 3)}
    save_file(tensors, path)
    with safe_open(path, "jax", device) as file:
        arrays = file.get_tensors()
        assert file.get_slice("1")[[7, 5], ::-2].tobytes() == np.asarray(arrays["1"])[[7, 5], ::-2].tobytes()
        with pytest.raises(IndexError):
            file.get_slice("1")[:, 500]
    for name, array in arrays.items():
        assert array.device.platform == ("cpu" if device == "cpu" else "gpu")
        assert (array.shape, array.tobytes()) == (tensors[name].shape, raw(tensors[name]))
    assert not jax.numpy.zeros((), np.float32, device=arrays["one"].device).any()
    save_file({**arrays, "turned": arrays["0"].T}, tmp_path / "again")
    assert_same(load_file(tmp_path / "again"), {**tensors, "turned": tensors["0"].T})


def test_wide_values_are_never_narrowed(path):
    wide = np.array([2**40 + 1])
    save_file({"wide": wide}, path)
    with pytest.warns(WeightpackWarning, match="jax_enable_x64"):
        assert safe_open(path, "flax").get_tensor("wide").tobytes() == wide.tobytes()
    with jax.enable_x64():
        assert safe_open(path, "flax").get_tensor("wide").tolist() == wide.tolist()


def test_arrays_are_not_changed_in_place(path, saved):
    with pytest.raises(ArgumentError, match="cannot be changed"):
        safe_open(path, "jax").load_into({"bias": jax.numpy.zeros(768)})
