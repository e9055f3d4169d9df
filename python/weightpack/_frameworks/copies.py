"""Knowing the copies that a resident model's `state_dict` gives for its compressed weights.

The same dictionary has the model's small tensors themselves, so a load into it would change only those.
"""

import weakref

import torch

_STORAGES: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def mark_as_copy(tensor: torch.Tensor) -> None:
    _STORAGES.add(tensor.untyped_storage())


def is_copy(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor is such a copy, or a view of one."""
    return tensor.untyped_storage() in _STORAGES
