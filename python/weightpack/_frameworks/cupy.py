"""CuPy."""

from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from .base import Framework, Layout, Memory, NoGpu, Region, Unsuitable, cuda_ordinal
from .numpy import dtype_named, name_of
from .protocols import through_cuda_array_interface


def _bits(array: Any) -> Any:
    """The same memory as integers, which every operation and protocol supports."""
    return array.view(f"u{array.itemsize}")


def _region(array: Any) -> Region:
    # The interface names the current stream of the current device.
    with array.device:
        return through_cuda_array_interface(_bits(array), writable=False).region


class Cupy(Framework):
    usual_device = "cuda"

    def device(self, device: Any) -> int:
        ordinal = device.id if isinstance(device, cupy.cuda.Device) else cuda_ordinal(device)
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise NoGpu(f"CuPy has no usable GPU: {error}") from None
        if ordinal is not None and ordinal >= count:
            raise NoGpu(f"there is no cuda:{ordinal}: CuPy sees {count}")
        return int(cupy.cuda.runtime.getDevice() if ordinal is None else ordinal)

    def layout(self, dtype: str, shape: Sequence[int]) -> Layout:
        found = dtype_named(dtype)
        try:
            cupy.empty(0, found)
        except (TypeError, ValueError):
            raise Unsuitable(f"CuPy {cupy.__version__} has no {dtype}") from None
        return Layout(found, shape)

    def allocate(self, layouts: Sequence[Layout], device: int) -> tuple[list[Any], list[Region]]:
        with cupy.cuda.Device(device):
            arrays = [cupy.empty(shape, dtype) for dtype, shape in layouts]
        return arrays, [_region(array) for array in arrays]

    def state(self, device: int) -> Hashable:
        with cupy.cuda.Device(device):
            return int(cupy.cuda.get_current_stream().ptr)

    def spare_bytes(self, device: int) -> int | None:
        return int(cupy.cuda.Device(device).mem_info[0])

    def select(self, array: Any, index: tuple[Any, ...]) -> Any:
        with array.device:
            part = _bits(array)[index]
            is_whole = part.flags.c_contiguous and part.nbytes >= array.nbytes
            return (part if is_whole else part.copy()).view(array.dtype)


def memory_of(array: Any, writable: bool) -> Memory:
    name = name_of(array.dtype)
    if array.flags.c_contiguous:
        return Memory(name, array.shape, _region(array), array, None, True)
    with array.device:
        plain = _bits(array).copy(order="C")

    def write_back() -> None:
        with array.device:
            cupy.copyto(_bits(array), plain)

    return Memory(name, array.shape, _region(plain), plain, write_back if writable else None, True)
