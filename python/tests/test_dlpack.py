"""Arrays of libraries that we know only through DLPack."""

import numpy as np
import pytest
import torch

from support import assert_same, weights
from weightpack import ArgumentError
from weightpack._frameworks.torch import DTYPES
from weightpack.torch import load_file, load_into, save_file


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
def test_every_dtype_round_trips(path, device, wrap):
    noise = torch.randint(0, 2, (3, 5, 16), dtype=torch.uint8, device=device)
    beyond = ("F4", "F8") if torch.__version__ < "2.10" else "F4"
    tensors = {name: noise.view(dtype)[1] for name, dtype in DTYPES.items() if not name.startswith(beyond)}
    tensors |= {"scalar": weights(device=device), "none": weights(0, 2, device=device)}
    save_file({name: wrap(tensor) for name, tensor in tensors.items()}, path)
    assert_same(load_file(path), tensors)
    targets = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    load_into({name: wrap(target) for name, target in targets.items()}, path)
    assert_same(targets, tensors)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (np.zeros((768, 2), np.float32)[:, 0], "not contiguous"),
        (np.frombuffer(bytes(768 * 4), np.float32), "read-only"),
        (np.zeros(768, np.complex128), "no dtype"),
        (np.zeros(768, ">f4"), "cannot export"),
    ],
)
def test_targets_that_cannot_be_filled(path, saved, target, cause):
    with pytest.raises(ArgumentError, match=f'wpk: tensor "bias".*{cause}'):
        load_into({"bias": Foreign(target)}, path)
