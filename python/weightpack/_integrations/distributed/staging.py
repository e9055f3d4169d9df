"""The copy of a state dictionary that `async_save` writes while training goes on."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from ..checkpoints.nesting import is_dense, rebuilt
from ..checkpoints.snapshot import Snapshot


class _Staged(dict[str, Any]):
    """Its last tensors may still be on their way. PyTorch's thread begins by listing or pickling it."""

    snapshot: Snapshot

    def items(self) -> Any:
        self.snapshot.wait()
        return super().items()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


def _local(value: Any) -> torch.Tensor | None:
    """An ordinary tensor, or this rank's part of a `DTensor`."""
    local = getattr(value, "_local_tensor", value) if isinstance(value, torch.Tensor) else None
    return local if is_dense(local) else None


def stage(state: dict[str, Any]) -> dict[str, Any]:
    sources: dict[int, torch.Tensor] = {}

    def note(value: Any, _path: str) -> Any:
        if (local := _local(value)) is not None:
            sources[id(value)] = local
        return value

    def replace(value: Any, _path: str) -> Any:
        if id(value) in copies and is_dense(value):
            return copies[id(value)]
        if id(value) in copies:
            divided = value.detach()
            divided._local_tensor = copies[id(value)]
            return divided
        if isinstance(value, torch.Tensor):
            return BlockingAsyncStager().stage({"value": value})["value"]
        return value if type(value) in (dict, OrderedDict, list, tuple) else copy.deepcopy(value)

    rebuilt(state, note)
    snapshot = Snapshot(list(sources.values()))
    try:
        copies = dict(zip(sources, snapshot.tensors, strict=True))
        staged = _Staged(rebuilt(state, replace))
    finally:
        snapshot.release()
    staged.snapshot = snapshot
    return staged
