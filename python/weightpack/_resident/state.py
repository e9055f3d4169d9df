"""`state_dict` and `load_state_dict`, for a model that has compressed weights."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module

from .._core.errors import bad_argument
from .._frameworks.copies import mark_as_copy
from . import mixtures
from .internals import add_load_state_dict_hook, add_state_dict_hook, parameters_of
from .stored import Stored
from .weight import CompressedWeight

# The last state dict's key for each weight, and what it got, by which tied weights stay tied.
_LAST_SAVED: "weakref.WeakKeyDictionary[Stored, tuple[str, weakref.ref[torch.Tensor]]]"
_LAST_SAVED = weakref.WeakKeyDictionary()
# The models that have been compressed, by which an update finds those that its tensors belong to.
RESIDENT_MODELS: "weakref.WeakSet[Module]" = weakref.WeakSet()
_decodes: ContextVar[bool] = ContextVar("weightpack.decodes", default=True)


@contextmanager
def without_copies() -> Iterator[None]:
    """In this thread, `state_dict` gives the compressed weights themselves. It is for callers that want only
    names, shapes or small tensors, and should not pay for the raw model."""
    token = _decodes.set(False)
    try:
        yield
    finally:
        _decodes.reset(token)


def add_hooks(model: Module) -> None:
    RESIDENT_MODELS.add(model)
    for module in model.modules():
        if any(isinstance(weight, CompressedWeight) for weight in module.parameters(recurse=False)):
            add_state_dict_hook(module, _decode_state)
        if any(isinstance(weight, CompressedWeight) for weight in module.parameters()):
            add_load_state_dict_hook(module, _refuse_new_weights)
            add_state_dict_hook(module, _watch_whole if module is model else _watch_part)


def _watch_whole(model: Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    if _decodes.get():
        mixtures.watch(model, state, prefix)


def _watch_part(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """It is for a part whose own `state_dict` was called."""
    if not prefix:
        _watch_whole(module, state, prefix, metadata)


def _decode_state(module: Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Puts copies in host memory into a state dict, since the GPU may have no room for them."""
    if not _decodes.get():
        return
    for name, weight in parameters_of(module).items():
        key = prefix + name
        # With `keep_vars`, the parameter itself is wanted.
        if (
            not isinstance(weight, CompressedWeight)
            or weight.stored is None
            or state.get(key, weight) is weight
        ):
            continue
        last = _LAST_SAVED.get(weight.stored) if weight.is_whole else None
        if last and (twin := last[1]()) is not None and state.get(last[0]) is twin:
            state[key] = twin.detach()
        else:
            # An inference tensor would not count the writes to it.
            with torch.inference_mode(False):
                state[key] = weight.decoded().cpu()
            mark_as_copy(state[key], weight)
            if weight.is_whole:
                _LAST_SAVED[weight.stored] = key, weakref.ref(state[key])


def _refuse_new_weights(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_others: Any
) -> None:
    """Fails before anything is loaded if a compressed weight would have to change. PyTorch would load all the
    other tensors, and only then report it."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(remove_duplicate=False):
        given = state.get(prefix + name, weight)
        if not isinstance(weight, CompressedWeight) or given is weight:
            continue
        if not weight.has_values(given):
            cause = "a compressed weight cannot be given new values; load them before compressing the model"
            raise bad_argument(None, prefix + name, cause)
        # The dictionary is PyTorch's own copy, and copying a weight to itself does nothing.
        state[prefix + name] = weight
