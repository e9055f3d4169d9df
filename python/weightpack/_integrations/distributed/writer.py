"""Saving a rank's share."""

import io
import threading
import weakref
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ..._core import bad_argument
from ...torch import save_file
from ..view import hidden
from . import folder
from .sweeping import SaveInProgress

# For each writer, its saves by their threads. They are not in the writer, which `async_save` may pickle.
_in_progress: "weakref.WeakKeyDictionary[Writer, dict[int, SaveInProgress]]" = weakref.WeakKeyDictionary()


def _as_stored(data: torch.Tensor | io.BytesIO) -> torch.Tensor:
    if isinstance(data, io.BytesIO):
        if not data.getbuffer():
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
    if folder.is_stored_as_bytes(data.dtype):
        return data.detach().resolve_conj().unsqueeze(-1).view(torch.uint8)
    return data


def _name(item: WriteItem) -> str:
    """A rank can hold several pieces of one tensor. The brackets also keep clear of `__metadata__`."""
    return f"{item.index.fqn}{list(item.index.offset or ())}"


class Writer(folder.InFolder, StorageWriter):
    """The `storage_writer` for `save` and `async_save`. Every rank must be able to reach the folder.

    A checkpoint that is there already stays whole until the new one is complete, and is then removed. Of
    saves that overlap, the last to finish is the one that stays.
    """

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise bad_argument(
                str(self.path), None, "the ranks must agree on one checkpoint, so use_collectives is needed"
            )
        if is_coordinator:
            self.path.mkdir(parents=True, exist_ok=True)
            _in_progress.setdefault(self, {})[threading.get_ident()] = SaveInProgress(self.path)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self.path.mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # The name is not in the plan, since a planner that caches would hand back that of an earlier save.
        file, tensors, results = folder.new_archive_name(), {}, []
        for item in plan.items:
            tensor = tensors[_name(item)] = _as_stored(planner.resolve_data(item))
            results.append(WriteResult(item.index, tensor.nbytes, (file, _name(item))))
        if tensors:
            save_file(tensors, self.path / file)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for rank in results for result in rank}
        ours = folder.archives_of(metadata)
        with hidden():
            for name in ours:
                # Opening asks the server, where a network file system might remember an older listing.
                (self.path / name).open("rb").close()
            # The save that published these has finished, so no one will publish them again.
            replaced = folder.published_archives(self.path) or set()
            folder.write_metadata(self.path, metadata)
            for name in replaced - ours:
                (self.path / name).unlink(missing_ok=True)
            if save := _in_progress.get(self, {}).pop(threading.get_ident(), None):
                save.finish()
