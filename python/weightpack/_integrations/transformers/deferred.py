"""A state dict for transformers whose tensors are decoded on the device where they are wanted.

transformers takes each weight as `value[...].to(device, dtype)`, in the natural order of the names, from a
few threads. Only at `to` is the device known, so `[...]` loads nothing. One small weight cannot keep the
pipeline full, so each load also fetches the weights that come next.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._core.loading import Loader, batches, by_name
from ..._frameworks.torch import DTYPES, Torch
from ..._native import Checkpoint, Tensor


def _natural_order(tensor: Tensor) -> list[tuple[int, int, str]]:
    return [
        (0, int(part), "") if re.fullmatch("[0-9]+", part) else (1, 0, part)
        for part in tensor.name.split(".")
    ]


class _Supply:
    """Hands out whole tensors, each in memory of its own. Two batches can be waiting to be taken."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.loader = Loader(Torch())
        self._batches = list(batches(sorted(tensors, key=_natural_order)))
        self._batch_of = {tensor.name: n for n, batch in enumerate(self._batches) for tensor in batch}
        self._waiting: dict[int, dict[str, torch.Tensor]] = {}
        self._turn = threading.Lock()

    def take(self, tensor: Tensor, device: torch.device) -> torch.Tensor:
        number = self._batch_of[tensor.name]
        with self._turn:
            if number not in self._waiting:
                # The model has no use for what was passed over. If it asks after all, that is read again.
                for earlier, left in self._waiting.items():
                    if earlier != number - 1:
                        left.clear()
                batch = self._batches[number]
                loaded = self.loader.load(batch, device)
                self._waiting[number] = dict(zip((member.name for member in batch), loaded, strict=True))
            found = self._waiting[number].pop(tensor.name, None)
            return self.loader.load([tensor], device)[0] if found is None else found

    def clear(self) -> None:
        with self._turn:
            self._waiting.clear()


class _Deferred:
    """As much of a tensor, and of a safetensors slice, as transformers uses before it has the values."""

    def __init__(self, tensor: Tensor, supply: _Supply) -> None:
        self._tensor, self._supply = tensor, supply
        self.dtype, self.shape = DTYPES.get(tensor.dtype, torch.uint8), torch.Size(tensor.shape)

    def get_dtype(self) -> str:
        return self._tensor.dtype

    def get_shape(self) -> list[int]:
        return self._tensor.shape

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> Any:
        if index is Ellipsis:
            return self
        # A rank's share. Only that much should reach its GPU.
        return self._supply.loader.load_part(self._tensor, index, torch.device("cpu"))

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        device = self._supply.loader.device(device, self._tensor.file, self._tensor.name)
        return self._supply.take(self._tensor, device).to(device=device, dtype=dtype)


@contextmanager
def deferred_state_dict(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    # Sorted, since transformers takes a model's dtype from the first weight if the configuration has none.
    tensors = by_name(checkpoint)
    supply = _Supply(tensors)
    try:
        yield {tensor.name: _Deferred(tensor, supply) for tensor in tensors}
    finally:
        supply.clear()
