"""PyTorch operators that stand for work on a compressed weight in compiled graphs.

Each takes the weight's handle, and the sizes that a compiler needs to know of its result.
"""

from collections.abc import Callable
from typing import Any

import torch

from .internals import count_dispatch_modes
from .stored import Stored
from .tiles import Tiles

# These run below autograd, so they need none of what makes `torch.library.custom_op` slow to call.
_LIBRARY = torch.library.Library("weightpack", "FRAGMENT")


def _define(schema: str, run: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"weightpack::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.weightpack, name).default


def _tiles(handle: torch.Tensor) -> Tiles:
    source = Stored.held(handle).source
    assert isinstance(source, Tiles), "a compiler's guards tell tiled weights from others"
    return source


decode = _define(
    "decode(Tensor handle, SymInt count, ScalarType dtype) -> Tensor",
    run=lambda handle, count, dtype: Stored.held(handle).decode(dtype).view(count),
    fake=lambda handle, count, dtype: handle.new_empty(count, dtype=dtype),
)

look_up = _define(
    "look_up(Tensor handle, Tensor indices, bool counts_back, int[] item_shape) -> Tensor",
    run=lambda handle, indices, counts_back, _: _tiles(handle).look_up(indices, counts_back),
    fake=lambda handle, indices, _, shape: handle.new_empty((*indices.shape, *shape), dtype=torch.bfloat16),
)

multiply = _define(
    "multiply(Tensor handle, Tensor input, Tensor? bias, int width) -> Tensor",
    run=lambda handle, input, bias, _: _tiles(handle).multiply(input, bias),
    fake=lambda handle, input, bias, width: input.new_empty((*input.shape[:-1], width)),
)

multiply_picked = _define(
    "multiply_picked(Tensor handle, Tensor input, Tensor picks, int width) -> Tensor",
    run=lambda handle, input, picks, _: _tiles(handle).multiply_picked(input, picks),
    fake=lambda handle, input, picks, width: input.new_empty((input.shape[0], width)),
)

multiply_grouped = _define(
    "multiply_grouped(Tensor handle, Tensor input, Tensor ends, bool transposes, int width) -> Tensor",
    run=lambda handle, input, ends, transposes, _: _tiles(handle).multiply_grouped(input, ends, transposes),
    fake=lambda handle, input, ends, transposes, width: input.new_empty((input.shape[0], width)),
)


class TracedTiles:
    """Has the methods of `Tiles` while a compiler traces, when a weight is no more than its handle."""

    def __init__(self, handle: torch.Tensor, shape: tuple[int, ...]) -> None:
        self._handle = handle
        self._shape = shape

    def checked(self, indices: torch.Tensor) -> torch.Tensor:
        return torch.arange(self._shape[0], device=self._handle.device)[indices]

    def look_up(self, indices: torch.Tensor, counts_back: bool) -> torch.Tensor:
        return look_up(self._handle, indices, counts_back, self._shape[1:])  # type: ignore[no-any-return]

    def multiply(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return multiply(self._handle, input, bias, self._shape[0])  # type: ignore[no-any-return]

    def multiply_picked(self, input: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        return multiply_picked(self._handle, input, picks, self._shape[1])  # type: ignore[no-any-return]

    def multiply_grouped(self, input: torch.Tensor, ends: torch.Tensor, transposes: bool) -> torch.Tensor:
        width = self._shape[1 if transposes else 2]
        return multiply_grouped(self._handle, input, ends, transposes, width)  # type: ignore[no-any-return]


def tiles_of(handle: torch.Tensor, shape: tuple[int, ...]) -> Tiles | TracedTiles:
    """The tiles themselves, unless a tracer needs to see what is done with them."""
    if type(handle) is torch.Tensor and not count_dispatch_modes():
        return _tiles(handle)
    return TracedTiles(handle, shape)
