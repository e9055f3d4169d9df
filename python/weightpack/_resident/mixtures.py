"""Stopping a model that writes to its `state_dict` have left with parts of two models.

That dictionary has the small tensors themselves, and copies of the compressed ones. The copies are ordinary
tensors, so a write to one cannot be caught. It is found afterwards, by its version counter: when the copy is
dropped, or at the next `state_dict`. Until there is a mixture, nothing is added to the forward pass.
"""

import weakref
from itertools import chain, count
from typing import Any

import torch
from torch.nn import Module

from .._core.errors import bad_argument
from .._frameworks.copies import is_copy, original_of
from .internals import add_input_hook, parameters_of, version_of
from .weight import CompressedWeight

# The copies that are still alive.
_COPIES: dict[int, "_Copy"] = {}
_numbers = count()


def _versions_in(model: Module) -> list[int]:
    """Those of the tensors that are not compressed."""
    tensors = chain(model.parameters(), model.buffers())
    return [version_of(tensor) for tensor in tensors if not isinstance(tensor, CompressedWeight)]


class _Copy:
    def __init__(self, copy: torch.Tensor, weight: CompressedWeight, model: Module, rest: list[int]) -> None:
        # It shares the copy's values and counter, and lets the copy itself be dropped.
        self._values = copy.detach()
        self._version = version_of(copy)
        self._weight, self._handle = weakref.ref(weight), weakref.ref(weight.handle)
        self._model, self._rest = weakref.ref(model), rest

    def check(self) -> None:
        if version_of(self._values) == self._version:
            return
        weight, model = self._weight(), self._model()
        # A weight that has moved or taken an update since has another handle.
        if weight is None or model is None or weight.handle is not self._handle():
            return
        if _versions_in(model) == self._rest:
            return
        self._version = version_of(self._values)
        # Resuming from a checkpoint writes a frozen weight's own values to its copy.
        if not weight.has_values(self._values):
            weight.missed_a_write = True
            for module in model.modules():
                if id(weight) in map(id, parameters_of(module).values()):
                    add_input_hook(module, _refuse_to_run)


def watch(model: Module, state: dict[str, Any], prefix: str) -> None:
    """Checks the copies in earlier dictionaries, and starts to watch the model's in this one."""
    for earlier in list(_COPIES.values()):
        earlier.check()
    for weight in model.parameters():
        _refuse_if_behind(weight)
    rest = _versions_in(model)
    for key, copy in state.items():
        is_dense = type(copy) is torch.Tensor and copy.layout is torch.strided
        original = original_of(copy) if is_dense and key.startswith(prefix) and is_copy(copy) else None
        if isinstance(original, CompressedWeight):
            number = next(_numbers)
            _COPIES[number] = _Copy(copy, original, model, rest)
            weakref.finalize(copy, _dropped, number).atexit = False


def _dropped(number: int) -> None:
    _COPIES.pop(number).check()


def _refuse_to_run(module: Module, _args: Any, _kwargs: Any) -> None:
    for weight in parameters_of(module).values():
        _refuse_if_behind(weight)


def _refuse_if_behind(weight: torch.Tensor | None) -> None:
    if isinstance(weight, CompressedWeight) and weight.missed_a_write:
        cause = (
            "writes to state_dict() changed the model's small tensors, and only a copy of this compressed "
            "weight, so it has parts of two models; load it again, and write before compressing it"
        )
        raise bad_argument(None, weight.weight_name, cause)
