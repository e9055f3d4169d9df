"""Filling new and existing arrays from a checkpoint's tensors."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .. import _native
from .._frameworks import memory_of
from .._frameworks.base import Framework, Layout, Memory, NoGpu, Region, Unsuitable
from .._frameworks.indexing import narrow
from .._native import Tensor
from .errors import BadIndexError, GpuError, bad_argument, describe, warn
from .reports import Stats

# Less than this on the CPU slows no load, and is not worth a warning.
_NOTICEABLE = 1 << 20
# The bytes loaded at once on the way to somewhere else, and so about the memory that this needs.
BATCH = 256 << 20


def batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of at most `BATCH` bytes, or of one tensor."""
    batch: list[Tensor] = []
    total = 0
    for tensor in tensors:
        if batch and total + tensor.nbytes > BATCH:
            yield batch
            batch, total = [], 0
        batch.append(tensor)
        total += tensor.nbytes
    if batch:
        yield batch


class Loader:
    """Loads tensors as one library's arrays, and counts the bytes. Threads may share it."""

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self.stats = Stats(bytes_in=0, bytes_out=0, bytes_decoded_on_cpu=0)
        self._counting = threading.Lock()

    def device(self, device: Any, file: str, tensor: str | None = None) -> Any:
        try:
            return self.framework.device(self.framework.usual_device if device is None else device)
        except NoGpu as cause:
            raise GpuError._about(file, tensor, cause) from None
        except Unsuitable as cause:
            raise bad_argument(file, tensor, cause) from None

    def load(self, tensors: Sequence[Tensor], device: Any) -> list[Any]:
        """New arrays on a device that `device` has returned."""
        try:
            arrays, regions = self.framework.allocate([self._layout(tensor) for tensor in tensors], device)
        except Exception as error:
            size = sum(tensor.nbytes for tensor in tensors)
            error.add_note(describe(tensors[0].file, None, f"{size} bytes were being allocated on {device}"))
            raise
        self._fill(tensors, regions)
        return [self.framework.deliver(array, device) for array in arrays]

    def load_part(self, tensor: Tensor, index: Any, device: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        try:
            shape = list(self.framework.layout(tensor.dtype, tensor.shape).shape)
        except Unsuitable as cause:
            raise bad_argument(tensor.file, tensor.name, f"{cause}, so it cannot be sliced") from None
        try:
            # The first axis of a vector of packed pairs is not the file's.
            if shape[:1] == tensor.shape[:1] and (narrowed := narrow(index, shape)):
                rows, index = narrowed
                tensor = tensor.rows(rows.start, rows.stop)
            return self.framework.select(self.load([tensor], device)[0], index)
        except IndexError as cause:
            raise BadIndexError._about(tensor.file, tensor.name, cause) from None

    def fill(self, pairs: Sequence[tuple[Tensor, Memory]], hold_base: bool = False) -> None:
        """Loads into the results of `target_memory`, which must not overlap. It may fail midway."""
        self._fill([tensor for tensor, _ in pairs], [memory.region for _, memory in pairs], hold_base)
        for _, memory in pairs:
            if memory.write_back:
                memory.write_back()

    def _layout(self, tensor: Tensor) -> Layout:
        try:
            return self.framework.layout(tensor.dtype, tensor.shape)
        except Unsuitable as cause:
            warn(tensor.file, tensor.name, f"{cause}, so it is given as a vector of its bytes")
            return self.framework.layout("U8", [tensor.nbytes])

    def _fill(self, tensors: Sequence[Tensor], regions: Sequence[Region], hold_base: bool = False) -> None:
        read, made, on_cpu = _native.load(tensors, regions, hold_base)
        with self._counting:
            self.stats = Stats(
                bytes_in=self.stats.bytes_in + read,
                bytes_out=self.stats.bytes_out + made,
                bytes_decoded_on_cpu=self.stats.bytes_decoded_on_cpu + on_cpu,
            )
        if on_cpu > max(_NOTICEABLE, made // 2):
            cause = (
                f"the CPU decoded {on_cpu} of {made} bytes, since the GPU takes no strided tensors or HCTN"
            )
            warn(tensors[0].file, None, cause)


def target_memory(tensor: Tensor, array: Any, known: Memory | None = None) -> Memory:
    """The bytes of an array that the tensor fits. They may be `known` already."""
    try:
        memory = known or memory_of(array, writable=True)
    except Unsuitable as cause:
        raise bad_argument(tensor.file, tensor.name, f"its target is of no use: {cause}") from None
    wanted, found = (tensor.dtype, tensor.shape), (memory.dtype, list(memory.shape))
    if found not in (wanted, ("U8", [tensor.nbytes])):
        mismatch = f"it is {wanted[0]} {wanted[1]}, and its target {found[0]} {found[1]}"
        raise bad_argument(tensor.file, tensor.name, mismatch)
    return memory
