"""Standard Zstandard and LZ4 on a GPU, a batch at a time."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from . import _native
from ._core.errors import WeightpackError, bad_argument
from ._core.sources import Data
from ._frameworks import memory_of
from ._frameworks.base import Memory, Region, Unsuitable, cuda_ordinal

__all__ = ["Codec", "compress_bound"]

_Format: TypeAlias = Literal["zstd", "lz4", "lz4-block"]
_Outcomes: TypeAlias = list[int | WeightpackError]


def compress_bound(size: int, /) -> int:
    """The size of output that is always enough for compressing this many bytes."""
    return _native.compress_bound(size)


class Codec:
    """The codecs on one GPU, and the scratch memory that they reuse. Threads may share it.

    Each input and output is a buffer such as `bytes` or `bytearray`, or an array on the host or on that GPU,
    taken as its bytes. A call runs on the arrays' stream and waits for it. For each item it returns a size in
    bytes, or the exception that says why there is none: one bad item does not spoil the others.

    `dictionary` is for decoding Zstandard. `scratch_limit` caps the GPU memory that one call uses.
    """

    def __init__(
        self,
        device: Any = "cuda:0",
        *,
        verify_checksums: bool = True,
        dictionary: Data | None = None,
        scratch_limit: int | None = None,
    ) -> None:
        try:
            ordinal = cuda_ordinal(device if type(device) is int else str(device))
        except Unsuitable:
            ordinal = None
        if ordinal is None:
            raise bad_argument(None, None, f"a GPU and its number are needed, as in cuda:0, and not {device}")
        dictionary = None if dictionary is None else bytes(dictionary)
        self._codec = _native.BatchCodec(ordinal, verify_checksums, dictionary, scratch_limit)

    def decompressed_lens(self, inputs: Iterable[Any], *, format: _Format = "zstd") -> _Outcomes:
        """The size that each input decodes to, whether it declares one or not."""
        sources = _memories(inputs, writable=False)
        return self._codec.decompressed_lens(_regions(sources), format)

    def decompress(
        self, inputs: Iterable[Any], outputs: Iterable[Any], *, format: _Format = "zstd"
    ) -> _Outcomes:
        """Decodes each input to the start of its output."""
        sources, targets = _memories(inputs, writable=False), _memories(outputs, writable=True)
        return self._codec.decompress(_regions(sources), _regions(targets), format)

    def compress(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> _Outcomes:
        """Encodes each input as a Zstandard frame, at the start of its output."""
        sources, targets = _memories(inputs, writable=False), _memories(outputs, writable=True)
        return self._codec.compress(_regions(sources), _regions(targets))


def _memory(item: Any, writable: bool) -> Memory:
    if not isinstance(item, Data):
        memory = memory_of(item, writable=writable)
        if memory.write_back:
            raise Unsuitable("it is not contiguous, little-endian and on the host or a CUDA GPU")
        return memory
    view = memoryview(item)
    if not view.c_contiguous or (writable and view.readonly):
        raise Unsuitable("it is read-only or not contiguous")
    return Memory("U8", [view.nbytes], (_native.address_of(view), view.nbytes, None), view)


def _memories(items: Iterable[Any], *, writable: bool) -> list[Memory]:
    memories: list[Memory] = []
    try:
        for item in items:
            memories.append(_memory(item, writable))
    except Unsuitable as cause:
        raise bad_argument(
            None, None, f"{'output' if writable else 'input'} {len(memories)}: {cause}"
        ) from None
    return memories


def _regions(memories: list[Memory]) -> list[Region]:
    return [memory.region for memory in memories]
