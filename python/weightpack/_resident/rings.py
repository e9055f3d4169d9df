"""The buffers that groups of weights are decoded into, in turn.

What is in a buffer may be used only under the ring's lock, and only until the next `enter`.
"""

import threading
from collections.abc import Sequence
from itertools import accumulate

import torch

from .._native import Packed, Prefetcher, ResidentGroup
from .internals import current_stream
from .memory import allocate
from .stored import Stored
from .tiles import divide_up

# As in PyTorch's own allocations. Libraries choose kernels by alignment, and so round differently with less.
_ALIGNMENT = 512


def offsets(group: Sequence[Stored]) -> list[int]:
    """Where each weight starts in a CPU's buffer, and then the length that the buffer needs."""
    return list(
        accumulate((divide_up(stored.nbytes, _ALIGNMENT) * _ALIGNMENT for stored in group), initial=0)
    )


class Ring:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.buffers: list[torch.Tensor] = []

    def enter(self, group: int) -> int | None:
        """The number of the buffer that now holds the group, or `None` if buffers cannot be used."""
        raise NotImplementedError


class CpuRing(Ring):
    def __init__(self, groups: Sequence[Sequence[Stored]]) -> None:
        super().__init__()
        size = max(offsets(group)[-1] for group in groups)
        self.buffers.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        start = self.buffers[0].data_ptr()
        self._packed = [[stored.packed for stored in group] for group in groups]
        self._regions = [
            [(start + at, stored.nbytes, None) for stored, at in zip(group, offsets(group), strict=False)]
            for group in groups
        ]
        self._group: int | None = None

    def enter(self, group: int) -> int:
        if group != self._group:
            self._group = None
            Packed.decode(self._packed[group], self._regions[group])
            self._group = group
        return 0


class GpuRing(Ring):
    """While one group is in use, it decodes the one that followed that group last time."""

    def __init__(self, groups: Sequence[ResidentGroup], device: torch.device) -> None:
        super().__init__()

        def add_buffer(size: int) -> torch.Tensor:
            self.buffers.append(allocate(device, size))
            return self.buffers[-1]

        self._prefetcher = Prefetcher(groups, add_buffer)
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._handle = self._stream.cuda_stream
        self._group: int | None = None
        self._lane = 0

    def enter(self, group: int) -> int | None:
        handle = current_stream(self._device)
        # A replay would overwrite the buffers unseen. The default stream cannot be captured.
        if handle and torch.cuda.is_current_stream_capturing():
            return None
        if handle != self._handle:
            self._change_stream()
        if group != self._group:
            self._group = None
            self._lane = self._prefetcher.acquire(group, handle)
            self._group = group
        return self._lane

    def _change_stream(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._stream)
        for buffer in self.buffers:
            buffer.record_stream(stream)
        self._stream = stream
        self._handle = stream.cuda_stream
