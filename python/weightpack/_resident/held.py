"""Tensors that lie compressed in GPU memory until they are wanted again, with no model around them."""

from collections.abc import Mapping
from functools import cache, partial

import torch

from .._frameworks.torch import NAMES
from .._native import GpuPacker, Packed, Placer
from .internals import current_stream
from .memory import allocate, free_memory
from .tiles import span

# A smaller tensor saves less than its tables take.
_MIN_LEN = 16 << 10

_packer = cache(GpuPacker)
_placer = cache(Placer)


def release_packers() -> None:
    """Frees the encoders' buffers on the GPUs, until the next tensors are compressed."""
    _packer.cache_clear()


def _pack(values: torch.Tensor, device: torch.device) -> Packed:
    """The payloads wait on the GPU to be placed, which takes no host threads and no trip over the bus."""
    region = (*span(values), (device.index, current_stream(device)))
    pack = partial(_packer(device.index).pack, region, NAMES[values.dtype], values.shape, stays_on_gpu=True)
    try:
        return pack()
    except MemoryError:
        # Their memory comes from the driver, and in a trainer PyTorch's cache may hold all that is spare.
        free_memory(device)
        return pack()


class HeldOnGpu:
    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        placer = _placer(device.index)
        self._device = device
        self._raw: dict[str, torch.Tensor] = {}
        self._likes: dict[str, torch.Tensor] = {}
        packed = []
        for name, tensor in tensors.items():
            if tensor.nbytes < _MIN_LEN or tensor.itemsize > 4 or NAMES[tensor.dtype] == "F4":
                self._raw[name] = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
                continue
            values = tensor.to(device).contiguous()
            packed.append(_pack(values, device))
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
