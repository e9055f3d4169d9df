"""The operators that stand for a layer's product and lookup in vLLM's compiled graphs.

vLLM keeps those graphs on disk, and reuses them whatever the weights are. So a graph has only a handle as
one of its inputs, and the operator finds the layer's weight when it runs, in tiles or not.
"""

import weakref
from collections.abc import Callable

import torch
from torch.nn import Module, functional

from ..._resident.rewritable import tiles_in

_LIBRARY = torch.library.Library("weightpack", "FRAGMENT")
_LAYERS: "weakref.WeakValueDictionary[int, Module]" = weakref.WeakValueDictionary()


def handle_for(layer: Module, device: torch.device) -> torch.Tensor:
    """A tensor whose address stands for the layer."""
    handle = torch.empty(1, dtype=torch.uint8, device=device)
    _LAYERS[handle.data_ptr()] = layer
    return handle


def _weight_of(handle: torch.Tensor) -> torch.Tensor:
    return _LAYERS[handle.data_ptr()].weight  # type: ignore[return-value]


def _linear(handle: torch.Tensor, input: torch.Tensor, bias: torch.Tensor | None, rows: int) -> torch.Tensor:
    weight = _weight_of(handle)
    tiles = tiles_in(weight)
    is_usual = input.dtype is torch.bfloat16 and input.shape[-1] == weight.shape[1] and input.numel() > 0
    if tiles is not None and is_usual and (bias is None or bias.dtype is torch.bfloat16):
        return tiles.multiply(input, bias)
    return functional.linear(input, weight, bias)


def _embedding(handle: torch.Tensor, tokens: torch.Tensor, columns: int) -> torch.Tensor:
    weight = _weight_of(handle)
    if (tiles := tiles_in(weight)) is not None:
        return tiles.look_up(tokens, counts_back=False)
    return functional.embedding(tokens, weight)


def _define(schema: str, run: Callable[..., torch.Tensor], fake: Callable[..., torch.Tensor]) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"weightpack::{name}", fake, lib=_LIBRARY)


_define(
    "layer_linear(Tensor handle, Tensor input, Tensor? bias, int rows) -> Tensor",
    _linear,
    lambda handle, input, bias, rows: input.new_empty((*input.shape[:-1], rows)),
)
_define(
    "layer_embedding(Tensor handle, Tensor tokens, int columns) -> Tensor",
    _embedding,
    lambda handle, tokens, columns: tokens.new_empty((*tokens.shape, columns), dtype=torch.bfloat16),
)
