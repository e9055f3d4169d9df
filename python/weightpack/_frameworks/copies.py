"""Knowing the copies that a resident model's `state_dict` gives for its compressed weights.

The same dictionary has the model's small tensors themselves, so a load into it would change only those.
"""

import weakref

import torch

_ORIGINALS: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[torch.Tensor]]"
_ORIGINALS = weakref.WeakKeyDictionary()


def mark_as_copy(tensor: torch.Tensor, original: torch.Tensor) -> None:
    _ORIGINALS[tensor.untyped_storage()] = weakref.ref(original)


def is_copy(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor is such a copy, or a view of one."""
    return len(_ORIGINALS) > 0 and tensor.untyped_storage() in _ORIGINALS


def original_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The weight that a copy was made of, unless that is gone or the copy is now a view of another form."""
    original = _ORIGINALS[tensor.untyped_storage()]()
    if original is None or tensor.dtype != original.dtype:
        return None
    return original if (tensor.shape, tensor.stride()) == (original.shape, original.stride()) else None
