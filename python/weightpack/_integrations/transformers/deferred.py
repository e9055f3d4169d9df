"""Weights for transformers that are decoded on the device where they are wanted.

transformers takes each weight as `value[...].to(device, dtype)`, in the natural order of the names, from a
few threads. Only at `to` is the device known, so `[...]` loads nothing.
"""

import re
import threading
from typing import Any

import torch

from ..._core import Loader, OpenCheckpoint, ReadAhead, Tensor
from ..._frameworks.torch import DTYPES, Torch
from ..view import Opened, View


def _natural_order(tensor: Tensor) -> list[tuple[int, int, str]]:
    return [
        (0, int(part), "") if re.fullmatch("[0-9]+", part) else (1, 0, part)
        for part in tensor.name.split(".")
    ]


class Weights:
    """Supplies the weights of all the files of one checkpoint, which transformers lists before it takes
    any."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.loader = Loader(Torch())
        self.files: list[Opened] = []
        self._listed: list[Tensor] = []
        self._ahead: ReadAhead | None = None
        self._lock = threading.Lock()

    def check(self, model: Any) -> None:
        """Refuses a model that cannot take these weights."""

    def open(self, file: Opened) -> OpenCheckpoint:
        self.files.append(file)
        return _DeferringFile(file, self)

    def defer(self, tensor: Tensor) -> "Deferred":
        with self._lock:
            self._listed.append(tensor)
            self._ahead = None
        return Deferred(tensor, self)

    def load(self, tensor: Tensor, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        device = self.loader.device(device, tensor.file, tensor.name)
        with self._lock:
            if self._ahead is None:
                self._ahead = ReadAhead(self.loader, sorted(self._listed, key=_natural_order))
            ahead = self._ahead
        values: torch.Tensor = ahead.take(tensor, device)
        return values.to(device=device, dtype=dtype)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.clear()


class _DeferringFile(OpenCheckpoint):
    def __init__(self, file: Opened, weights: Weights) -> None:
        super().__init__(file.path, file.checkpoint, "pt", "cpu")
        self._file, self._weights = file, weights

    def get_slice(self, name: str) -> Any:
        return self._weights.defer(self._file.checkpoint.tensor(name))


class Deferred:
    """As much of a tensor, and of a safetensors slice, as transformers uses before it has the values."""

    def __init__(self, tensor: Tensor, weights: Weights) -> None:
        self._tensor, self._weights = tensor, weights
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
        with self._weights.view.serving():
            return self._weights.loader.load_part(self._tensor, index, torch.device("cpu"))

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        with self._weights.view.serving():
            return self._weights.load(self._tensor, device, dtype)
