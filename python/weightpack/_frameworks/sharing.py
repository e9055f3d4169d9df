"""Where an array's values lie in memory, and copying them, for arrays that may share memory with others.

PyTorch, NumPy and CuPy have the same few operations under different names.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Footprint(NamedTuple):
    """Arrays with equal footprints are the same values. Addresses and strides are in bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    # All else that decides what the bytes mean.
    form: tuple[Any, ...]

    @property
    def start(self) -> int:
        return self.address + sum(min(reach, 0) for reach in self._reaches())

    @property
    def end(self) -> int:
        return self.address + sum(max(reach, 0) for reach in self._reaches()) + self.itemsize

    @property
    def repeats_values(self) -> bool:
        return any(
            extent > 1 and stride == 0 for extent, stride in zip(self.shape, self.strides, strict=True)
        )

    def overlaps(self, other: "Footprint") -> bool:
        """Whether either reaches into the other's memory."""
        return self.device == other.device and self.start < other.end and other.start < self.end

    def _reaches(self) -> list[int]:
        return [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]


def _is_of(array: Any, module: str, class_name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), class_name, ()))


def footprint(array: Any) -> Footprint | None:
    """There is none for an empty array, or for one of another library."""
    form: tuple[Any, ...]
    if _is_of(array, "torch", "Tensor"):
        device, address = str(array.device), array.data_ptr()
        strides = tuple(stride * array.itemsize for stride in array.stride())
        form = (array.dtype, array.is_conj(), array.is_neg())
    elif _is_of(array, "numpy", "ndarray"):
        device, address, strides, form = "cpu", array.ctypes.data, array.strides, (str(array.dtype),)
    elif _is_of(array, "cupy", "ndarray"):
        device, address = f"cuda:{array.device.id}", array.data.ptr
        strides, form = array.strides, (str(array.dtype),)
    else:
        return None
    if 0 in array.shape or address == 0:
        return None
    return Footprint(device, address, tuple(array.shape), strides, array.itemsize, form)


def overlapping(placed: Iterable[tuple[Footprint, T]]) -> list[list[T]]:
    """The groups of those that reach into each other's memory."""
    groups: list[list[T]] = []
    device, end = None, 0
    for found, item in sorted(placed, key=lambda pair: (pair[0].device, pair[0].start)):
        if found.device != device or found.start >= end:
            groups.append([])
            device, end = found.device, 0
        groups[-1].append(item)
        end = max(end, found.end)
    return [group for group in groups if len(group) > 1]


def copy_of(array: Any) -> Any:
    """The same values in row-major memory of their own, on the same device."""
    if _is_of(array, "torch", "Tensor"):
        return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
    return array.copy(order="C")


def assign(target: Any, values: Any) -> None:
    if _is_of(target, "torch", "Tensor"):
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(values)
    else:
        target[...] = values


def have_same_bits(first: Any, second: Any) -> bool:
    """Both are results of `copy_of`, from one library."""
    if _is_of(first, "torch", "Tensor"):
        torch = sys.modules["torch"]
        return bool(torch.equal(first.view(-1).view(torch.uint8), second.view(-1).view(torch.uint8)))
    return bool(first.tobytes() == second.tobytes())
