"""NumPy, whose dtypes CuPy and JAX share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .base import Framework, Layout, Memory, Region, Unsuitable

_BUILT_IN = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# Its F4 and F6 take a byte for each value, so they cannot hold a file's bytes.
_FROM_ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_NAMES = {theirs: ours for ours, theirs in (_BUILT_IN | _FROM_ML_DTYPES).items()}


def dtype_named(name: str) -> np.dtype[Any]:
    if name in _BUILT_IN:
        return np.dtype(_BUILT_IN[name])
    if name not in _FROM_ML_DTYPES:
        raise Unsuitable(f"NumPy has no packed {name}")
    try:
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _FROM_ML_DTYPES[name]))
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
