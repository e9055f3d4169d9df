"""`get_slice`, against indexing the whole tensor."""

import itertools

import numpy as np
import pytest
import torch

from support import assert_same, weights
from weightpack import safe_open
from weightpack._frameworks.torch import DTYPES
from weightpack.torch import save_file

S = np.s_
ITEMS = [
    0,
    -1,
    3,
    S[:],
    S[1:4],
    S[-3:],
    S[:99],
    S[4:2],
    S[::2],
    S[1::3],
    S[::-1],
    S[4:0:-2],
    S[1:3:-1],
    None,
    ...,
]
LISTS = [[3, 1, 3], [-1], [], np.int64(2), np.array([2]), np.array([[0, 1], [4, 2]]), True, False]
MASKS = [np.arange(7) % 2 == 0, [True, False] * 3 + [True], np.arange(35).reshape(7, 5) % 3 == 0]
CUBE = np.arange(7 * 5 * 6, dtype=np.float32).reshape(7, 5, 6)


def outcome(array, index):
    try:
        return array[index]
    except IndexError:
        return None


def check(sliced, whole, indexes):
    for index in indexes:
        wanted, found = outcome(whole, index), outcome(sliced, index)
        assert (found is None) == (wanted is None), index
        if wanted is not None:
            assert (tuple(found.shape), found.tolist()) == (tuple(wanted.shape), wanted.tolist()), index


@pytest.fixture
def cube(either_path):
    save_file({"cube": CUBE}, either_path)
    return either_path


def test_numpy_takes_every_kind_of_index(cube):
    items = [*ITEMS, *LISTS, *MASKS, 7, -8]
    indexes = [
        (),
        *items,
        *itertools.product(items, repeat=2),
        *itertools.product([*ITEMS[::2], [1, 2]], repeat=4),
    ]
    check(safe_open(cube, "np").get_slice("cube"), CUBE, indexes)


def test_pytorch_takes_every_kind_of_index(cube, device):
    sliced = safe_open(cube, "pt", device).get_slice("cube")
    # PyTorch itself has no negative steps, so NumPy is the oracle for the basic kinds.
    check(sliced, CUBE, [i for i in itertools.product(ITEMS, repeat=3) if i.count(...) < 2])
    forwards = [item for item in ITEMS if not isinstance(item, slice) or (item.step or 1) > 0]
    fancy = [[3, 1, 3], [], torch.tensor(2), torch.tensor([2]), True, *map(torch.tensor, MASKS), 7, -8]
    pairs = [*itertools.product(fancy, forwards), *itertools.product(forwards, fancy)]
    check(sliced, torch.from_numpy(CUBE), [*fancy, *pairs])


def test_scalars_keep_their_shape(path, saved, device):
    scalar = safe_open(path, "pt", device).get_slice("step")
    assert scalar.get_shape() == []
    for index in (..., (), None):
        assert_same(scalar[index], saved["step"][index])
    with pytest.raises(IndexError, match=r'model\.safetensors\.wpk: tensor "step"'):
        scalar[0]


@pytest.mark.parametrize(
    "dtype", [DTYPES[name] for name in ("U16", "F8_E4M3", "F4", "C64") if name in DTYPES]
)
def test_dtypes_that_pytorch_can_barely_index(path, device, dtype):
    noise = torch.randint(0, 256, (6, 8, dtype.itemsize), dtype=torch.uint8)
    save_file({"m": noise.view(dtype)[..., 0], "v": noise[0].view(dtype)[..., 0]}, path)
    file = safe_open(path, "pt", device)
    assert_same(file.get_slice("m")[::-1, [1, 2]], noise.flip(0)[:, [1, 2]].view(dtype)[..., 0])
    assert_same(file.get_slice("v")[3:5], noise[0, 3:5].view(dtype)[..., 0])


def test_a_slice_reads_and_keeps_little(either_path, device):
    tensor = weights(4096, 1024)
    save_file({"w": tensor}, either_path)
    with safe_open(either_path, "pt", device) as file:
        sliced = file.get_slice("w")
    part = sliced[2000:2100, 10:20]
    assert_same(part, tensor[2000:2100, 10:20])
    assert part.is_contiguous()
    assert part.untyped_storage().nbytes() == part.nbytes
    assert 0 < file.stats.bytes_in < tensor.nbytes / 10
