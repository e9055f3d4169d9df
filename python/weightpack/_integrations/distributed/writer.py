"""Saving a rank's share."""

import io
import os
import pickle
import threading
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ..._core import bad_argument
from ..checkpoints.bases import Base
from ..checkpoints.locking import SaveInProgress
from ..checkpoints.nesting import is_archivable
from ..checkpoints.shares import DISTRIBUTED
from ..checkpoints.writing import write_shares
from . import folder, staging

# For each writer, its saves by their threads. They are not in the writer, which `async_save` may pickle.
_in_progress: "weakref.WeakKeyDictionary[Writer, dict[int, SaveInProgress]]" = weakref.WeakKeyDictionary()


def _as_stored(data: torch.Tensor | io.BytesIO) -> torch.Tensor:
    if isinstance(data, io.BytesIO):
        if not data.getbuffer():
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
    if not is_archivable(data.dtype):
        return data.detach().resolve_conj().unsqueeze(-1).view(torch.uint8)
    return data


def _name(item: WriteItem) -> str:
    """A rank can hold several pieces of one tensor. The brackets also keep clear of `__metadata__`."""
    return f"{item.index.fqn}{list(item.index.offset or ())}"


class Writer(folder.InFolder, StorageWriter):
    """The `storage_writer` for `save` and `async_save`. Every rank must be able to reach the folder, or
    the prefix in an object store. `base` is an earlier checkpoint of the same ranks, from which only the
    differences are stored. `threads` is the most that each rank uses.

    A checkpoint that is there already stays whole until the new one is complete, and is then removed. Of
    saves that overlap, the last to finish is the one that stays.
    """

    # PyTorch takes a writer for its stager if it has this, `stage`, `synchronize_staging` and `close`.
    _synchronize_after_execute = False
    should_synchronize_after_execute = False

    def __init__(self, path: str | os.PathLike[str], *, base: Base = None, threads: int = 0) -> None:
        super().__init__(path, base)
        self._threads = threads

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """`async_save` calls this to copy the state to host memory."""
        return staging.stage(state_dict)

    def synchronize_staging(self) -> None:
        """There is nothing to wait for: the state may change as soon as `stage` has returned."""

    def close(self) -> None:
        """There is nothing to free: each copy goes with its save."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise bad_argument(
                self._folder.name,
                None,
                "the ranks must agree on one checkpoint, so use_collectives is needed",
            )
        if is_coordinator and isinstance(self.path, Path):
            self._folder.make()
            _in_progress.setdefault(self, {})[threading.get_ident()] = SaveInProgress(self.path)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._folder.make()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # The shares' names are not in the plan, since a planner that caches would hand back earlier ones.
        tensors = {_name(item): _as_stored(planner.resolve_data(item)) for item in plan.items}
        bases = folder.ListedBases(self._base, DISTRIBUTED)
        shares = write_shares(self._folder, tensors, bases, self._threads)
        results = []
        for item in plan.items:
            name = _name(item)
            results.append(WriteResult(item.index, tensors[name].nbytes, (shares[name], name)))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for rank in results for result in rank}
        shares = {share for share, _ in metadata.storage_data.values()}
        save = _in_progress.get(self, {}).pop(threading.get_ident(), None)
        self._folder.publish(pickle.dumps(metadata), shares, save)
