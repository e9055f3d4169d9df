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
        if not _has_the_values_of(weight, given):
            cause = "a compressed weight cannot be given new values; load them before compressing the model"
            raise bad_argument(None, prefix + name, cause)
        # The dictionary is PyTorch's own copy, and copying a weight to itself does nothing.
        state[prefix + name] = weight


def _has_the_values_of(weight: CompressedWeight, given: object) -> bool:
    if not isinstance(given, torch.Tensor) or given.shape != weight.shape or given.is_meta:
        return False
    ours = weight.decoded().to(given.device).contiguous()
    theirs = given.detach().to(weight.dtype).contiguous()
    return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
