"""Finding PyTorch tensors whose values are all part of another's."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch


class _Span(NamedTuple):
    """The bytes from a tensor's first to its last, and whether all of those are its own."""

    name: str
    start: int
    end: int
    is_solid: bool


def _span(name: str, tensor: torch.Tensor) -> _Span:
    reach, is_solid = 1, True
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        is_solid &= extent == 1 or stride == reach
        reach += (extent - 1) * stride
    return _Span(name, tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize, is_solid)


def aliases(state: Mapping[str, Any], prefer: Container[str] = ()) -> dict[str, str]:
    """Maps each name that need not be stored to the name of a tensor that holds its values. Between equals it
    keeps a preferred name, and then the first in alphabetical order."""
    by_device: dict[torch.device, list[_Span]] = {}
    for name, tensor in state.items():
        is_dense = (
            isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
        )
        # A subclass that dispatches for itself, such as a compressed weight, has no memory of its own.
        has_memory = is_dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if has_memory and tensor.numel() > 0 and tensor.data_ptr() != 0:
            by_device.setdefault(tensor.device, []).append(_span(name, tensor))
    found = {}
    for spans in by_device.values():
        spans.sort(
            key=lambda span: (span.start, -span.end, not span.is_solid, span.name not in prefer, span.name)
        )
        holder = None
        for span in spans:
            if holder and span.end <= holder.end:
                found[span.name] = holder.name
            elif span.is_solid:
                holder = span
    return found
