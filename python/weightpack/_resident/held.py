"""Tensors that lie compressed in GPU memory until they are wanted again, with no model around them."""

from collections.abc import Mapping
from functools import cache, partial

import torch

from .._frameworks.torch import NAMES
from .._native import GpuPacker, Placer
from .internals import current_stream
from .memory import allocate
from .tiles import span

# A smaller tensor saves less than its tables take.
_MIN_LEN = 16 << 10

_packer = cache(GpuPacker)
_placer = cache(Placer)


def release_packers() -> None:
    """Frees the encoders' buffers on the GPUs, until the next tensors are compressed."""
    _packer.cache_clear()


class HeldOnGpu:
    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        packer, placer = _packer(device.index), _placer(device.index)
        self._device = device
        self._raw: dict[str, torch.Tensor] = {}
        self._likes: dict[str, torch.Tensor] = {}
        packed = []
        for name, tensor in tensors.items():
            if tensor.nbytes < _MIN_LEN or tensor.itemsize > 4 or NAMES[tensor.dtype] == "F4":
                self._raw[name] = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
                continue
            values = tensor.to(device).contiguous()
            region = (*span(values), (device.index, current_stream(device)))
            packed.append(packer.pack(region, NAMES[values.dtype], values.shape))
            self._likes[name] = torch.empty(values.shape, dtype=values.dtype, device="meta")
        self._placed = placer.place(packed, False, partial(allocate, device)).tensors() if packed else []

    def decode(self, device: torch.device) -> dict[str, torch.Tensor]:
        """New tensors."""
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self._raw.items()}
        for (name, like), placed in zip(self._likes.items(), self._placed, strict=True):
            values = torch.empty_like(like, device=self._device)
            placed.decode(span(values), current_stream(self._device))
            tensors[name] = values.to(device)
        return tensors
