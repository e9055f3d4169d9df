"""Tiling each weight as soon as it has been loaded, whatever code the model loads it with.

A weight that is not in use is a placeholder: one value, repeated to its shape. The first operation on it
makes it an ordinary tensor. Once all of that has been written, and the model has moved on, it goes into tiles
and is a placeholder again. So the model's code finds ordinary weights, in any order, and few of them are raw
at once.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ..._core import bad_argument
from ..._resident.internals import is_alias_of
from ..._resident.rewritable import TileMaker, shape_suits_tiles
from .calls import QUESTIONS, name_of, tensors_among

# It marks what has not been written: a NaN as bf16, and as an integer the largest.
_UNWRITTEN = 0x7FFF
# Small weights stay raw until they come to this many bytes, so that they are read together.
_MAX_OPEN = 256 << 20


def make_placeholder(weight: torch.Tensor, bits: int = _UNWRITTEN) -> None:
    value = torch.full((1,), bits, dtype=torch.int16, device=weight.device)
    weight.data = value.view(torch.bfloat16).expand(weight.shape)


def is_placeholder(weight: torch.Tensor) -> bool:
    return weight.ndim > 1 and weight.stride(-1) == 0


def _has_other_views(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    # The weight counts, and so does the storage's Python object.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def mark_unwritten(weight: torch.Tensor) -> None:
    weight.data.view(torch.int16).fill_(_UNWRITTEN)


def _has_gaps(weight: torch.Tensor) -> bool:
    return weight.dtype is torch.bfloat16 and int(weight.data.view(torch.int16).amax()) == _UNWRITTEN


def refuse_gaps(weight: torch.Tensor, name: str) -> None:
    if _has_gaps(weight):
        raise bad_argument(None, name, "the checkpoint lacks a part of this weight, or has NaN there")


def refuse_cast(sources: Iterable[Any], name: str) -> None:
    """The tensors among `sources` are about to be copied into the weight."""
    for source in tensors_among(sources):
        if source.is_floating_point() and source.dtype is not torch.bfloat16:
            cause = f"it is {source.dtype} in the checkpoint, and only bf16 goes into tiles exactly"
            raise bad_argument(None, name, cause)


@dataclass(eq=False)
class _Weight:
    name: str
    parameter: Parameter
    tiled: torch.Tensor | None = None
    # Asking the parameter would have the batcher finish its copies first.
    is_placeholder: bool = True


class Tiler(TorchFunctionMode):
    """Load the weights inside it, and then call `finish`."""

    def __init__(self, placeholders: dict[str, Parameter], allows_casts: bool) -> None:
        super().__init__()
        for name, parameter in placeholders.items():
            if _has_other_views(parameter):
                raise bad_argument(
                    None, name, "the model keeps a view of this weight, so it cannot be in tiles"
                )
        self._weights = {id(parameter): _Weight(name, parameter) for name, parameter in placeholders.items()}
        self._allows_casts = allows_casts
        self._maker = TileMaker(next(iter(placeholders.values())).device)
        self._open: list[_Weight] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name not in QUESTIONS:
            tensors = tensors_among([*args, *kwargs.values()])
            used = [self._weights[id(tensor)] for tensor in tensors if id(tensor) in self._weights]
            for weight in used:
                if weight.is_placeholder:
                    if sum(raw.parameter.nbytes for raw in [*self._open, weight]) > _MAX_OPEN:
                        self._close_all_but(used)
                    self._make_ordinary(weight)
        if name in ("copy_", "__setitem__") and not self._allows_casts:
            self._refuse_cast(args[0], args[1:])
        return func(*args, **kwargs)

    def _refuse_cast(self, target: torch.Tensor, sources: Any) -> None:
        for source in sources:
            if (
                isinstance(source, torch.Tensor)
                and source.is_floating_point()
                and source.dtype != target.dtype
            ):
                for weight in self._weights.values():
                    if is_alias_of(target, weight.parameter):
                        refuse_cast([source], weight.name)

    def _make_ordinary(self, weight: _Weight) -> None:
        values = weight.parameter.data if weight.tiled is None else weight.tiled
        weight.parameter.data = values.clone(memory_format=torch.contiguous_format)
        weight.tiled, weight.is_placeholder = None, False
        self._open.append(weight)

    def _close_all_but(self, used: list[_Weight]) -> None:
        for weight in list(self._open):
            parameter = weight.parameter
            # Through a view the model could still write to it.
            if weight in used or _has_other_views(parameter) or _has_gaps(parameter):
                continue
            self._open.remove(weight)
            if shape_suits_tiles(parameter) and parameter.is_contiguous():
                weight.tiled = self._maker.tile(parameter.data)
            if weight.tiled is not None:
                make_placeholder(parameter)
                weight.is_placeholder = True
                self._maker.fill_slab()

    def finish(self, may_be_absent: Collection[str]) -> dict[str, torch.Tensor]:
        """Returns the weights that went into tiles. The others are ordinary ones, or absent and zero."""
        self._close_all_but([])
        self._maker.fill_slab(min_len=0)
        for weight in self._weights.values():
            if weight.tiled is None and weight.is_placeholder:
                if weight.name not in may_be_absent:
                    raise bad_argument(None, weight.name, "the checkpoint lacks this weight")
                make_placeholder(weight.parameter, bits=0)
            elif weight in self._open:
                refuse_gaps(weight.parameter, weight.name)
        return {weight.name: weight.tiled for weight in self._weights.values() if weight.tiled is not None}
