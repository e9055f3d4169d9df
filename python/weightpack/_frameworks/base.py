"""What loading and saving need of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

# A CUDA device's number, and a handle of one of its streams.
Queue: TypeAlias = tuple[int, int]
# An address, a length in bytes and, unless the memory is the host's, a queue. The compiled module trusts it,
# so whoever passes one on must hold the array that owns the memory until the call returns.
Region: TypeAlias = tuple[int, int, Queue | None]

# A file's dtypes, by the names that the libraries share. NumPy has the second set only through ml_dtypes,
# whose F4 and F6 take a byte for each value, and so cannot hold a file's bytes.
USUAL_DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Layout(NamedTuple):
    """An array's dtype and shape, in its library's terms."""

    dtype: Any
    shape: Sequence[int]


class Memory(NamedTuple):
    """An array's bytes in row-major order, with its dtype and shape as a file records them."""

    dtype: str
    shape: Sequence[int]
    region: Region
    owner: object
    # If the bytes are a copy, this writes them back to the array.
    write_back: Callable[[], object] | None = None
    # Whether the array's library works on the region's stream, and so sees what is queued there.
    is_ordered: bool = False


class Unsuitable(Exception):
    """An array or device cannot be used. The caller adds the names of the file and tensor."""


class NoGpu(Unsuitable):
    """The library cannot use the GPU that was asked for."""


class Framework(ABC):
    """An array library that can allocate what is loaded."""

    usual_device: Any = "cpu"

    @abstractmethod
    def device(self, device: Any) -> Any:
        """The library's hashable name for a device that the user named."""

    @abstractmethod
    def layout(self, dtype: str, shape: Sequence[int]) -> Layout:
        """The array that holds such a tensor bit for bit. Raises `Unsuitable` if there is none."""

    @abstractmethod
    def allocate(self, layouts: Sequence[Layout], device: Any) -> tuple[list[Any], list[Region]]:
        """New arrays to decode into. They are on the host unless the device is a CUDA GPU."""

    def state(self, device: Any) -> Hashable:
        """What a new array on the device takes from this thread's settings, such as its stream."""
        return None

    def spare_bytes(self, device: Any) -> int | None:
        """The memory that the device has free, if the library can tell."""
        return None

    def deliver(self, array: Any, device: Any) -> Any:
        """Moves a filled array to its device, if it is not there yet."""
        return array

    @abstractmethod
    def select(self, array: Any, index: tuple[Any, ...]) -> Any:
        """Indexes an array. The result is contiguous, and keeps no larger array alive."""


def cuda_ordinal(device: Any) -> int | None:
    """The number in `1` or `"cuda:1"`. For `"cuda"`, which means the current device, there is none."""
    kind, _, number = f"cuda:{device}".partition(":") if type(device) is int else str(device).partition(":")
    if kind != "cuda" or not (number.isdecimal() or device == "cuda"):
        raise Unsuitable(f"{device!r} is not a device that it can use")
    return int(number) if number else None
