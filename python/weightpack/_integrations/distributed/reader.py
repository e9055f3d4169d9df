"""Loading a rank's share, however the checkpoint was divided."""

import io
import os
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ..._core import FormatError, Loader, Tensor, bad_argument, batches, target_memory
from ..._frameworks.torch import Torch
from ..checkpoints.bases import Base, Bases
from ..checkpoints.nesting import is_archivable
from ..checkpoints.shares import DISTRIBUTED
from . import folder
from .unpickling import screened


class Reader(folder.InFolder, StorageReader):
    """The `storage_reader` for `load`. It runs no code from the checkpoint.

    Values that are not tensors may be plain data, or of classes given to
    `torch.serialization.add_safe_globals`. `weights_only=False` unpickles anything, as PyTorch's own reader
    does, and is for folders that you trust. `base` is as for `weightpack.torch.load_state`.
    """

    _metadata: Metadata
    _failure: Exception | None = None

    def __init__(self, path: str | os.PathLike[str], *, weights_only: bool = True, base: Base = None) -> None:
        super().__init__(path, base)
        self._weights_only = weights_only

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._failure = None
        try:
            return folder.read_metadata(self._folder, self._weights_only)
        except (OSError, FormatError) as error:
            if "rank" not in kwargs:
                raise
            # This is PyTorch's second try, whose error some versions swallow. Its next call can raise it.
            self._failure = error
            return Metadata({})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure:
            raise self._failure
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        loader = Loader(Torch())
        archive = cache(partial(Bases(self._base, DISTRIBUTED).open, self._folder))
        items: dict[Tensor, ReadItem] = {}
        for item in plan.items:
            file, name = self._metadata.storage_data[item.storage_index]
            stored = archive(file).tensor(name)
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, self._read_value(stored, item, loader))
            elif item.lengths:
                items[stored.rows(item.storage_offsets[0], item.storage_offsets[0] + item.lengths[0])] = item
            else:
                items[stored] = item
        # Each archive may have a base of its own, and one load takes one base.
        for _, in_archive in groupby(sorted(items, key=attrgetter("file")), key=attrgetter("file")):
            for batch in batches(in_archive):
                self._read_batch({rows: items[rows] for rows in batch}, planner, loader)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_value(self, stored: Tensor, item: ReadItem, loader: Loader) -> io.BytesIO:
        data = bytearray(stored.nbytes)
        if data:
            loader.fill([(stored, target_memory(stored, torch.frombuffer(data, dtype=torch.uint8)))])
        return screened(stored.file, item.storage_index.fqn, data) if self._weights_only else io.BytesIO(data)

    def _read_batch(self, items: dict[Tensor, ReadItem], planner: LoadPlanner, loader: Loader) -> None:
        """Rows go straight to their target where it takes all of them, and through a buffer where not."""
        targets = {rows: planner.resolve_tensor(item).detach() for rows, item in items.items()}
        pairs, copies = [], []
        for rows, item in items.items():
            target, entry = targets[rows], self._metadata.state_dict_metadata[item.storage_index.fqn]
            assert isinstance(entry, TensorStorageMetadata)
            if target.shape != item.lengths:
                raise bad_argument(
                    rows.file, rows.name, f"{list(item.lengths)} of it cannot fill {list(target.shape)}"
                )
            dtype = entry.properties.dtype
            as_bytes = not is_archivable(dtype)
            if not as_bytes and (target.dtype, list(target.shape)) == (dtype, rows.shape):
                pairs.append((rows, target))
                continue
            device = target.device if target.is_cuda else "cpu"
            buffer = torch.empty(rows.shape, dtype=torch.uint8 if as_bytes else dtype, device=device)
            part = buffer.view(dtype).squeeze(-1) if as_bytes else buffer
            for axis in range(1, part.ndim):
                part = part.narrow(axis, item.storage_offsets[axis], item.lengths[axis])
            pairs.append((rows, buffer))
            copies.append((target, part))
        # Tied parameters are one target. It gets the last of their values, as with PyTorch's own reader.
        memories = [(rows, target_memory(rows, target)) for rows, target in pairs]
        loader.fill(list({memory.region: (rows, memory) for rows, memory in memories}.values()))
        for target, part in copies:
            target.copy_(part)
        for rows, item in items.items():
            planner.commit_tensor(item, targets[rows])
