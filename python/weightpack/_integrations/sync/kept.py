"""One batch of one version, compressed in memory."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Self

import torch

from ..._core import release_loaders, release_save_buffers
from ..._resident.held import HeldOnGpu, release_packers
from ...torch import apply_file, load_file, save
from .layout import Values

# Applying a few updates takes far less time than compressing again. They may come to this much of the batch.
_MAX_SHARE = 0.015
_MAX_UPDATES = 8


@dataclass(frozen=True)
class Kept:
    """An earlier version, as an archive or on a GPU, and the updates since."""

    start: bytes | HeldOnGpu
    updates: tuple[bytes, ...] = ()

    @property
    def updates_len(self) -> int:
        return sum(map(len, self.updates))

    def decode(self, device: torch.device, threads: int = 0) -> Values:
        if isinstance(self.start, bytes):
            values = load_file(self.start, device, threads=threads)
        else:
            values = self.start.decode(device)
        for update in self.updates:
            apply_file(values, update, threads=threads)
        return values

    def followed_by(self, updates: list[bytes], values: Values) -> Self | None:
        """`values` are the result of the updates. It is `None` if compressing those is the better way."""
        all_updates = (*self.updates, *updates)
        raw_len = sum(tensor.nbytes for tensor in values.values())
        if len(all_updates) > _MAX_UPDATES or sum(map(len, all_updates)) > _MAX_SHARE * raw_len:
            return None
        return type(self)(self.start, all_updates)


def on_host(values: Values, threads: int = 0) -> Kept:
    return Kept(save(values, threads=threads))


def release_buffers() -> None:
    """Frees the buffers of the encoders and decoders. glibc would hold on to the pages of those that lie
    between the archives kept."""
    release_loaders()
    release_save_buffers()
    release_packers()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
