"""Arrays of any library that has the CUDA array interface."""

import math
from typing import Any

from .base import Memory, Unsuitable

_DTYPES = {
    "b1": "BOOL",
    "c8": "C64",
    **{f"f{size}": f"F{8 * size}" for size in (2, 4, 8)},
    **{f"{kind}{size}": f"{kind.upper()}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int) -> bool:
    if strides is None or 0 in shape:
        return True
    wanted = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return all(
        extent == 1 or stride == usual for extent, stride, usual in zip(shape, strides, wanted, strict=True)
    )


def memory_of(array: Any, writable: bool) -> Memory:
    interface = array.__cuda_array_interface__
    (address, is_read_only), shape, code = interface["data"], interface["shape"], interface["typestr"]
    if code[0] == ">" or code[1:] not in _DTYPES:
        raise Unsuitable(f"the format has no {code}")
    itemsize = int(code[2:])
    if interface.get("mask") is not None or not _is_row_major(shape, interface.get("strides"), itemsize):
        raise Unsuitable("the array is masked or not contiguous")
    if writable and is_read_only:
        raise Unsuitable("the array is read-only")
    # The interface names no device. If the guess is wrong, the driver says so before anything is touched.
    ordinal = array.__dlpack_device__()[1] if hasattr(array, "__dlpack_device__") else 0
    # Its 1 and 2 are the driver's own handles for the two default streams.
    queue = (ordinal, interface.get("stream") or 0)
    return Memory(_DTYPES[code[1:]], shape, (address, math.prod(shape) * itemsize, queue), array)
