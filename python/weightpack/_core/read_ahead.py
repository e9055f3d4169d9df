"""Loading in batches for a caller that asks for one tensor at a time."""

import threading
from collections.abc import Iterable
from typing import Any

from .._native import Tensor
from .loading import Loader, batches


class ReadAhead:
    """One small tensor cannot keep the pipeline full, so each load also fetches the tensors that come next.

    Any order of asking gives the right values; the order of `tensors` is the fast one. Each array has memory
    of its own, and at most two batches wait to be taken. Threads may share it.
    """

    def __init__(self, loader: Loader, tensors: Iterable[Tensor]) -> None:
        self._loader = loader
        self._batches = list(batches(tensors))
        self._batch_of = {tensor: number for number, batch in enumerate(self._batches) for tensor in batch}
        self._waiting: dict[int, dict[Tensor, Any]] = {}
        self._lock = threading.Lock()

    def take(self, tensor: Tensor, device: Any) -> Any:
        """If the tensor was read ahead, it is on the device that was named for an earlier one."""
        number = self._batch_of[tensor]
        with self._lock:
            if number not in self._waiting:
                # The caller has no use for what it passed over. If it asks after all, that is read again.
                for earlier, left in self._waiting.items():
                    if earlier != number - 1:
                        left.clear()
                batch = self._batches[number]
                self._waiting[number] = dict(zip(batch, self._loader.load(batch, device), strict=True))
            found = self._waiting[number].pop(tensor, None)
            return self._loader.load([tensor], device)[0] if found is None else found

    def clear(self) -> None:
        """Frees what has not been taken."""
        with self._lock:
            self._waiting.clear()
