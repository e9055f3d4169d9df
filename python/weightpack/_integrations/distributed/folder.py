"""What a distributed checkpoint's folder holds: each rank's shares, and the metadata that says what is where.

The metadata is PyTorch's own, pickled and followed by its SHA-256. Its `storage_data` maps each item
to a share and a tensor in it. One whose type is not archivable is stored as U8, with one more axis for the
bytes of each element.
"""

import os
import pickle
from contextlib import suppress
from pathlib import Path

from torch.distributed.checkpoint.metadata import Metadata

from ..._core import FormatError, is_url, refuse_mistyped_url
from ..checkpoints.bases import Base, Bases, paths_of
from ..checkpoints.shares import DISTRIBUTED, Shares
from .unpickling import load_metadata


def read_metadata(folder: Shares, weights_only: bool = True) -> Metadata:
    if folder.is_local:
        refuse_mistyped_url(folder.address(""))
    file = folder.describe(DISTRIBUTED.index_name)
    pickled = folder.read_sealed(DISTRIBUTED.index_name)
    metadata = load_metadata(file, pickled) if weights_only else pickle.loads(pickled)
    if not (isinstance(metadata, Metadata) and _names_only_shares(getattr(metadata, "storage_data", None))):
        raise FormatError._about(file, None, "it is not the metadata of a distributed checkpoint")
    return metadata


def _names_only_shares(storage_data: object) -> bool:
    """Any other name could lead out of the folder."""
    share = DISTRIBUTED.share
    return isinstance(storage_data, dict) and all(
        isinstance(place, tuple) and len(place) == 2 and share.fullmatch(str(place[0]))
        for place in storage_data.values()
    )


class ListedBases(Bases):
    """The metadata says where a base has each tensor, so each rank need not open the shares of all ranks."""

    def shares_by_tensor(self) -> dict[str, str]:
        # It is refused if it has classes of the user's.
        with suppress(FormatError):
            if self.checkpoints:
                return {
                    name: share for share, name in read_metadata(self.checkpoints[0]).storage_data.values()
                }
        return super().shares_by_tensor()


class InFolder:
    """What PyTorch asks alike of a reader and a writer."""

    path: Path | str

    def __init__(self, path: str | os.PathLike[str], base: Base) -> None:
        self._move_to(path)
        self._base = paths_of(base)

    def _move_to(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fsdecode(path) if is_url(path) else Path(path)

    @property
    def _folder(self) -> Shares:
        return Shares(self.path, DISTRIBUTED)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._move_to(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True
