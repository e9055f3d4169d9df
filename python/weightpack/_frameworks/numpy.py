"""NumPy, whose dtypes CuPy and JAX share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .base import ML_DTYPES, USUAL_DTYPES, Framework, Layout, Memory, Region, Unsuitable

_NAMES = {theirs: ours for ours, theirs in (USUAL_DTYPES | ML_DTYPES).items()}


def dtype_named(name: str) -> np.dtype[Any]:
    if name in USUAL_DTYPES:
        return np.dtype(USUAL_DTYPES[name])
    if name not in ML_DTYPES:
        raise Unsuitable(f"NumPy has no packed {name}")
    try:
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, ML_DTYPES[name]))
    except (ImportError, AttributeError):
        raise Unsuitable(f"NumPy has no {name} without a recent ml_dtypes package") from None
    return found


def name_of(dtype: np.dtype[Any]) -> str:
    if dtype.name not in _NAMES:
        raise Unsuitable(f"the format has no {dtype}")
    return _NAMES[dtype.name]


def _region(array: np.ndarray[Any, Any]) -> Region:
    return array.ctypes.data, array.nbytes, None


class Numpy(Framework):
    def device(self, device: Any) -> Any:
        if device != "cpu":
            raise Unsuitable(f"NumPy has no device {device!r}")
        return device

    def layout(self, dtype: str, shape: Sequence[int]) -> Layout:
        return Layout(dtype_named(dtype), shape)

    def allocate(self, layouts: Sequence[Layout], device: Any) -> tuple[list[Any], list[Region]]:
        arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
        return arrays, [_region(array) for array in arrays]

    def select(self, array: Any, index: tuple[Any, ...]) -> Any:
        part = np.asarray(array[index])
        return part if part.flags.c_contiguous and part.nbytes >= array.nbytes else part.copy()


def memory_of(array: Any, writable: bool) -> Memory:
    if isinstance(array, np.ma.MaskedArray):
        raise Unsuitable("the format has no masks")
    if writable and (isinstance(array, np.generic) or not array.flags.writeable):
        raise Unsuitable("the array is read-only")
    name = name_of(array.dtype)
    plain = np.asarray(array, dtype_named(name), order="C")
    is_copy = writable and plain.ctypes.data != array.ctypes.data
    return Memory(
        name, plain.shape, _region(plain), plain, partial(np.copyto, array, plain) if is_copy else None
    )
