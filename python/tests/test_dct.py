"""The DCT, against SciPy."""

import numpy as np
import pytest
import scipy.fft
import torch

from support import assert_same, run_python
from weightpack import ArgumentError
from weightpack.dct import dct, dct2, idct, idct2

CASES = [
    (dct, scipy.fft.dctn, 1),
    (idct, scipy.fft.idctn, 1),
    (dct2, scipy.fft.dctn, 2),
    (idct2, scipy.fft.idctn, 2),
]


@pytest.mark.parametrize(("ours", "theirs", "axes"), CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_values(ours, theirs, axes, dtype, tolerance, device):
    for shape in [(1, 1), (3, 8, 8), (2, 3, 31, 17), (300, 576), (0, 4, 4)]:
        values = np.random.default_rng(0).normal(size=shape).astype(dtype)
        wanted = theirs(values.astype(np.float64), axes=range(-axes, 0), norm="ortho")
        tensor = torch.tensor(values, device=device)
        found = ours(tensor)
        assert (found.dtype, found.device) == (tensor.dtype, tensor.device)
        np.testing.assert_allclose(found.cpu().numpy(), wanted, atol=tolerance)
        np.testing.assert_allclose(ours(values), wanted, atol=tolerance)
        assert_same(tensor.cpu().numpy(), values)


def test_in_place_and_with_any_strides(device):
    tensor = torch.randn(40, 60, device=device)
    wanted = dct(tensor.T.contiguous())
    assert_same(dct(tensor.T), wanted)
    for same in (tensor.T.contiguous(), tensor.T):
        assert dct(same, out=same) is same
        assert_same(same, wanted)


def test_refusals(device):
    flat = torch.zeros(12, device=device)
    for x, out, cause in [
        (flat.half(), None, "F16"),
        (flat[0], None, "axes"),
        (flat[:0], None, "0|zero"),
        (flat, flat.double(), "its output F64"),
        (flat[:8], flat[4:], "overlap"),
        ([1.0], None, "list"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            dct(x, out=out)


def test_a_forked_child_has_threads_of_its_own():
    program = """
        import os, numpy as np
        from weightpack.dct import dct2
        wanted = dct2(np.eye(1024))
        if os.fork() == 0:
            os._exit(0 if (dct2(np.eye(1024)) == wanted).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(program).strip() == "0"
