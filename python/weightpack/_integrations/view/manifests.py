"""Keeping a packed folder's manifests true when archives leave it."""

import os
from contextlib import suppress

from .state import MANIFEST, is_there, stands_for_no_file, with_real_folder


def has_manifest(folder: str) -> bool:
    return is_there(os.path.join(folder, MANIFEST))


def packed_folders_around(folder: str) -> list[str]:
    """From its parent outwards. The path is absolute."""
    outer = os.path.dirname(folder)
    return [outer, *packed_folders_around(outer)] if outer != folder and has_manifest(outer) else []


def unlist(stored: list[str]) -> None:
    """These files are about to be removed, and must not then count as lost. So their folders' manifests go,
    and those around them, which require these."""
    for folder in filter(has_manifest, {os.path.dirname(with_real_folder(file)) for file in stored}):
        # The outermost goes first, so that each that stays is true.
        with suppress(OSError):
            for outer in reversed(packed_folders_around(folder)):
                if _gives_names(outer):
                    break
                _remove(outer)
        _remove(folder)


def _gives_names(folder: str) -> bool:
    """Whether an archive there would go by its own name without the manifest."""
    return any(stands_for_no_file(n, False) and not stands_for_no_file(n, True) for n in os.listdir(folder))


def _remove(folder: str) -> None:
    # Each rank of a job may do the same.
    with suppress(FileNotFoundError):
        os.remove(os.path.join(folder, MANIFEST))
