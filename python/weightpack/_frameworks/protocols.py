"""Arrays of any library, through DLPack or the CUDA array interface."""

import math
from collections.abc import Sequence
from typing import Any

from .._native import read_dlpack
from .base import Memory, Unsuitable

# DLPack's device types: ordinary and pinned host memory, and a GPU's.
_ON_HOST, _CUDA = (1, 3), 2
# DLPack's name for the legacy default stream, which the driver calls 0.
_DEFAULT_STREAM = 1

# A dtype for each of DLPack's codes and widths.
_DLPACK_DTYPES = {
    **{(0, bits): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"F{bits}" for bits in (16, 32, 64)},
    (4, 16): "BF16",
    (5, 64): "C64",
    (6, 8): "BOOL",
    (10, 8): "F8_E4M3",
    (11, 8): "F8_E4M3FNUZ",
    (12, 8): "F8_E5M2",
    (13, 8): "F8_E5M2FNUZ",
    (14, 8): "F8_E8M0",
}
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


def _check(shape: Sequence[int], strides: Sequence[int] | None, unit: int, is_allowed: bool) -> None:
    if not is_allowed:
        raise Unsuitable("the array is read-only")
    for axis, stride in enumerate(strides if strides and 0 not in shape else ()):
        if shape[axis] > 1 and stride != unit * math.prod(shape[axis + 1 :]):
            raise Unsuitable("the array is not contiguous")


def through_dlpack(array: Any, writable: bool) -> Memory:
    kind, ordinal = array.__dlpack_device__()
    if kind != _CUDA and kind not in _ON_HOST:
        raise Unsuitable("the array is neither on the host nor on a CUDA GPU")
    # The array's library makes the stream that we name wait for its own work.
    stream = _DEFAULT_STREAM if kind == _CUDA else None
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        found = read_dlpack(capsule)
    except (BufferError, RuntimeError) as cause:
        raise Unsuitable(f"DLPack cannot export it: {cause}") from None
    code, bits, lanes = found.dtype
    if (code, bits) not in _DLPACK_DTYPES or lanes != 1:
        raise Unsuitable(f"the format has no dtype for DLPack's {found.dtype}")
    _check(found.shape, found.strides, 1, found.is_writable or not writable)
    queue = (int(ordinal), 0) if kind == _CUDA else None
    region = (found.address, math.prod(found.shape) * bits // 8, queue)
    return Memory(_DLPACK_DTYPES[code, bits], found.shape, region, capsule)


def through_cuda_array_interface(array: Any, writable: bool) -> Memory:
    interface = array.__cuda_array_interface__
    (address, is_read_only), shape, text = interface["data"], interface["shape"], interface["typestr"]
    size = int(text[2:]) if text[2:].isdecimal() else 0
    dtype = _DLPACK_DTYPES.get((_DLPACK_CODES.get(text[1], -1), 8 * size))
    if dtype is None or text[0] == ">":
        raise Unsuitable(f"the format has no {text}")
    if interface.get("mask") is not None:
        raise Unsuitable("the format has no masks")
    _check(shape, interface.get("strides"), size, not (writable and is_read_only))
    # The interface names no device. If the guess is wrong, the driver says so before anything is touched.
    ordinal = array.__dlpack_device__()[1] if hasattr(array, "__dlpack_device__") else 0
    queue = (ordinal, interface.get("stream") or 0)
    return Memory(dtype, shape, (address, math.prod(shape) * size, queue), array)
