"""What a checkpoint's folder holds: an archive for each rank, and the metadata that says what is where.

The metadata is PyTorch's own, pickled and followed by its SHA-256. Its `storage_data` maps each item
to an archive and a tensor in it.
"""

import hashlib
import os
import pickle
import re
import uuid
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import Metadata

from ..._core import FormatError, bad_argument, is_url, name_of, refuse_mistyped_url
from ..._frameworks.torch import NAMES
from .unpickling import load_metadata

# PyTorch's own name for it would make its reader fail obscurely on these folders.
METADATA = "weightpack.metadata"
ARCHIVE = re.compile(r"share-[0-9a-f]{32}\.safetensors\.wpk")


def new_archive_name() -> str:
    """No name is used twice, so a save that fails leaves the one before it whole."""
    return f"share-{uuid.uuid4().hex}.safetensors.wpk"


def is_stored_as_bytes(dtype: torch.dtype) -> bool:
    """Such a tensor is stored as U8, with one more axis for the bytes of each element."""
    return NAMES.get(dtype) in (None, "F4")


def write_metadata(folder: Path, metadata: Metadata) -> None:
    partial = folder / f".{METADATA}.{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "wb") as file:
            pickled = pickle.dumps(metadata)
            file.write(pickled + hashlib.sha256(pickled).digest())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / METADATA)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        # The new names must reach the disk before the old archives are removed.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_metadata(folder: Path, weights_only: bool = True) -> Metadata:
    refuse_mistyped_url(folder)
    path = folder / METADATA
    data = path.read_bytes()
    pickled, digest = data[:-32], data[-32:]
    if hashlib.sha256(pickled).digest() != digest:
        raise FormatError._about(str(path), None, "the file is damaged: it fails its checksum")
    metadata = load_metadata(str(path), pickled) if weights_only else pickle.loads(pickled)
    if not (isinstance(metadata, Metadata) and _names_only_archives(getattr(metadata, "storage_data", None))):
        raise FormatError._about(str(path), None, "it is not the metadata of a distributed checkpoint")
    return metadata


def _names_only_archives(storage_data: object) -> bool:
    """Any other name could lead out of the folder."""
    return isinstance(storage_data, dict) and all(
        isinstance(place, tuple) and len(place) == 2 and ARCHIVE.fullmatch(str(place[0]))
        for place in storage_data.values()
    )


def archives_of(metadata: Metadata) -> set[str]:
    return {file for file, _ in metadata.storage_data.values()}


def published_archives(folder: Path) -> set[str] | None:
    """Those of the checkpoint that the folder holds, if its metadata is there and whole. Nothing is
    unpickled, since the metadata may have classes of the user's. A pickle holds each string as it is."""
    try:
        data = (folder / METADATA).read_bytes()
    except FileNotFoundError:
        return None
    if hashlib.sha256(data[:-32]).digest() != data[-32:]:
        return None
    return set(ARCHIVE.findall(data.decode("latin-1")))


class InFolder:
    """What PyTorch asks alike of a reader and a writer."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if is_url(path):
            raise bad_argument(
                name_of(path), None, "a folder that every rank can reach is needed, and not a URL"
            )
        self.path = Path(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            InFolder.__init__(self, checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return not is_url(checkpoint_id)
