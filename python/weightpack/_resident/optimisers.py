"""Stopping an optimiser that still holds parameters which were replaced, and would train only the others.

Swapping a parameter's contents in place would not do: PyTorch refuses that for one with a view or a weak
reference, and another model may share it.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core.errors import bad_argument
from .internals import parameters_of

# By the `id` of each replaced parameter that is still alive: the module that had it, and its name there.
_PLACES: dict[int, tuple["weakref.ref[Module]", str]] = {}


def note_replaced(old: torch.Tensor, module: Module, name: str) -> None:
    _watch_steps()
    _PLACES[id(old)] = weakref.ref(module), name
    weakref.finalize(old, _PLACES.pop, id(old), None)


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
    if not _PLACES:
        return
    # A closure computes the gradients within the step.
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    for group in optimiser.param_groups:
        for old in group["params"]:
            new = _successor_of(old)
            if new is None or new is old:
                continue
            if new.grad is not None or old.grad is not None or (has_closure and new.requires_grad):
                cause = (
                    "the optimiser was made before this weight was compressed, and cannot change it; train "
                    "before compressing the model, or freeze its large weights"
                )
                raise bad_argument(None, getattr(new, "weight_name", None), cause)


def _successor_of(old: torch.Tensor) -> torch.Tensor | None:
    place = _PLACES.get(id(old))
    if place is None or (module := place[0]()) is None:
        return None
    return parameters_of(module).get(place[1])
