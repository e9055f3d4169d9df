"""Opening, loading and saving checkpoints, for any array library.

The names below are all that an integration may use of the core.
"""

from .._native import (
    Checkpoint,
    Excerpt,
    Folder,
    Options,
    Packed,
    Prefix,
    Tensor,
    prepare_loader,
    release_loaders,
    unlist,
)
from .errors import (
    FormatError,
    GpuError,
    MissingTensorError,
    TooNewError,
    WeightpackError,
    WrongBaseError,
    bad_argument,
    warn,
)
from .loading import Loader, batches, target_memory
from .open import OpenCheckpoint
from .original import OriginalFile
from .place import Entry, Place, sync_folder
from .read_ahead import ReadAhead
from .redirects import redirects
from .saving import check_removable, release_save_buffers
from .signals import signals_deferred
from .sources import Base, Path, Source, is_url, name_of, open_base, open_checkpoint, refuse_mistyped_url

__all__ = [
    "Base",
    "Checkpoint",
    "Entry",
    "Excerpt",
    "Folder",
    "FormatError",
    "GpuError",
    "Loader",
    "MissingTensorError",
    "OpenCheckpoint",
    "Options",
    "OriginalFile",
    "Packed",
    "Path",
    "Place",
    "Prefix",
    "ReadAhead",
    "Source",
    "Tensor",
    "TooNewError",
    "WeightpackError",
    "WrongBaseError",
    "bad_argument",
    "batches",
    "check_removable",
    "is_url",
    "name_of",
    "open_base",
    "open_checkpoint",
    "prepare_loader",
    "redirects",
    "refuse_mistyped_url",
    "release_loaders",
    "release_save_buffers",
    "signals_deferred",
    "sync_folder",
    "target_memory",
    "unlist",
    "warn",
]
