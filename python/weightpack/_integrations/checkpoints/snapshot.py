"""Copying tensors to host memory, so that training may go on while the copies are written."""

from collections.abc import Sequence
from functools import cache

import torch

from ..._frameworks.sharing import footprint

# PyTorch rounds each pinned allocation up to a power of two, and keeps it for the next save.
_SLAB_LEN = 256 << 20
_ALIGNMENT = 256


class Snapshot:
    """Making one queues the copies. The originals may change after `release`, and the copies may be read
    after `wait`.

    A part of the tensors is first cloned on its GPU, which takes almost no time, and crosses the bus after
    the rest. That part is at most half of them, and a quarter of the memory that the driver has free.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._released: list[torch.cuda.Event] = []
        self._finished: list[torch.cuda.Event] = []
        self._originals = [tensor.detach() for tensor in tensors]
        keys = [footprint(tensor) or id(tensor) for tensor in self._originals]
        distinct = dict(zip(keys, self._originals, strict=True))
        copies: dict[object, torch.Tensor] = {}
        for device in {tensor.device for tensor in distinct.values() if tensor.is_cuda}:
            there = {key: tensor for key, tensor in distinct.items() if tensor.device == device}
            copies.update(zip(there, self._fetch(list(there.values()), device), strict=True))
        for key, tensor in distinct.items():
            if not tensor.is_cuda:
                copies[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.tensors = [copies[key] for key in keys]

    def release(self) -> None:
        for event in self._released:
            event.synchronize()
        self._originals.clear()

    def wait(self) -> None:
        for event in self._finished:
            event.synchronize()

    def _fetch(self, tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        copies = _pinned_like(tensors)
        stream, side = torch.cuda.current_stream(device), _side_stream(device)
        room = min(sum(tensor.nbytes for tensor in tensors) // 2, torch.cuda.mem_get_info(device)[0] // 4)
        side.wait_stream(stream)
        direct, late = [], []
        for tensor, copy in sorted(zip(tensors, copies, strict=True), key=lambda pair: -pair[0].nbytes):
            if tensor.nbytes <= room:
                room -= tensor.nbytes
                late.append((tensor, copy))
            else:
                direct.append((tensor, copy))
        with torch.cuda.stream(side):
            for tensor, copy in direct:
                copy.copy_(tensor, non_blocking=True)
        self._released.append(side.record_event())
        clones = [(tensor.clone(memory_format=torch.contiguous_format), copy) for tensor, copy in late]
        self._released.append(stream.record_event())
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            for clone, copy in clones:
                copy.copy_(clone, non_blocking=True)
                # Its memory is free again as soon as that copy has ended.
                clone.record_stream(side)
        self._finished.append(side.record_event())
        return copies


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned_like(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The largest go first, and the others fill what those leave of their slabs."""
    lens = [max(1, -(-tensor.nbytes // _ALIGNMENT)) * _ALIGNMENT for tensor in tensors]
    left = sum(lens)
    free: list[torch.Tensor] = []
    free_lens: list[int] = []
    copies = {}
    for number in sorted(range(len(tensors)), key=lens.__getitem__, reverse=True):
        tensor, needed = tensors[number], lens[number]
        place = next((place for place, free_len in enumerate(free_lens) if free_len >= needed), len(free))
        if place == len(free):
            slab_len = 1 << (max(needed, min(left, _SLAB_LEN)) - 1).bit_length()
            free.append(torch.empty(slab_len, dtype=torch.uint8, device="cpu", pin_memory=True))
            free_lens.append(slab_len)
        start = len(free[place]) - free_lens[place]
        copies[number] = free[place][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free_lens[place] -= needed
        left -= needed
    return [copies[number] for number in range(len(tensors))]
