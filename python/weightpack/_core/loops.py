"""Reading ahead of a caller who turns out to be going through a checkpoint's tensors in order."""

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._native import Checkpoint, Tensor
from .loading import BATCH, Loader

# A GPU loads this much in about ten times what a load costs to start and finish.
_MOST_ON_GPU = 1 << 30


@dataclass
class _Run:
    """Tensors that one thread has asked for, each the next in an order of the checkpoint's."""

    # The thread, and its library's state. An array that was made in one state may not suit another.
    context: Hashable
    last: str
    count: int = 1
    nbytes: int = 0
    waiting: dict[str, Any] = field(default_factory=dict)


class LoopReader:
    """One tensor at a time leaves the pipeline empty between tensors. So from the third in a row, by name or
    by place in the file, a load also takes those that follow: as many bytes as the run has had, up to
    a limit. Whoever leaves the order frees them. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, device: Any) -> None:
        self._checkpoint, self._loader, self._device = checkpoint, loader, device
        self._run: _Run | None = None
        self._has_failed = False

    @cached_property
    def _orders(self) -> list[dict[str, str]]:
        """For each order, the name that follows each name."""
        names = self._checkpoint.names()
        return [dict(itertools.pairwise(order)) for order in (sorted(names), names)]

    def take(self, tensor: Tensor) -> Any:
        context = threading.get_ident(), self._loader.framework.state(self._device)
        run, order = self._run, None
        if run and run.context == context:
            order = next((order for order in self._orders if order.get(run.last) == tensor.name), None)
        if run is None or order is None:
            self._run = run = _Run(context, tensor.name)
        else:
            run.last, run.count = tensor.name, run.count + 1
        run.nbytes += tensor.nbytes
        if tensor.name in run.waiting:
            return run.waiting.pop(tensor.name)
        run.waiting.clear()
        if order and run.count >= 3 and not self._has_failed:
            batch = self._batch_from(tensor, order, min(run.nbytes, self._limit()))
            try:
                arrays = self._loader.load(batch, self._device)
            except Exception:
                # The fault may be a later tensor's, or memory that only the batch lacks.
                self._has_failed = True
            else:
                run.waiting = {each.name: array for each, array in zip(batch, arrays, strict=True)}
                return run.waiting.pop(tensor.name)
        return self._loader.load([tensor], self._device)[0]

    def _limit(self) -> int:
        """The caller may need the rest of a GPU's memory for what it does with each tensor."""
        spare = self._loader.framework.spare_bytes(self._device)
        return BATCH if spare is None else min(_MOST_ON_GPU, spare // 8)

    def _batch_from(self, first: Tensor, order: dict[str, str], room: int) -> list[Tensor]:
        """The tensor, and as many of those after it as have `room` bytes between them."""
        batch = [first]
        while (name := order.get(batch[-1].name)) is not None:
            tensor = self._checkpoint.tensor(name)
            room -= tensor.nbytes
            if room < 0:
                break
            batch.append(tensor)
        return batch
