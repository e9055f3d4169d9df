"""Removing, renaming and writing over an original, as a program does that saves where it has loaded.

Its archive then goes, as the plain file would have, and what is written is plain. The folder's manifest goes
too, since it no longer holds.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..._core import WeightpackError, check_removable, warn
from . import state
from .state import ARCHIVE, MANIFEST, View, as_path, current, hidden, is_there, stands_for_no_file


def _original(view: View | None, argument: Any, descriptor: int | None = None) -> str | None:
    """The path, if the file that it names has an archive. Only the program's own calls change one: not those
    during a load, nor those of the Hub's client in its cache."""
    path = as_path(argument)
    if view is None or view is not state.everywhere or not path or descriptor is not None:
        return None
    if not is_there(path + ARCHIVE):
        return None
    folder, archive = os.path.split(path + ARCHIVE)
    has_manifest = is_there(os.path.join(folder, MANIFEST))
    return path if not stands_for_no_file(archive, has_manifest) and view.is_packed(path) else None


def _check_may_go(path: str) -> None:
    if is_there(path):
        # The archive may be a backup, and yet it would pass for the file once that had gone.
        cause = f"it is there both plain and as {os.path.basename(path)}{ARCHIVE}; remove one of them"
        raise OSError(errno.EPERM, cause, path)
    check_removable([path + ARCHIVE])


def _remove_archive(path: str) -> None:
    with hidden():
        for file in os.path.join(os.path.dirname(path), MANIFEST), path + ARCHIVE:
            # Each rank of a job may do the same.
            with suppress(FileNotFoundError):
                os.remove(file)


@contextmanager
def writing(file: Any, descriptor: int | None = None) -> Iterator[None]:
    """The block makes this file anew. An archive that lay beside a plain file is a backup, and stays."""
    path = _original(current(), file, descriptor)
    is_replaced = path is not None and not is_there(path)
    yield
    if path is not None and is_replaced:
        try:
            check_removable([path + ARCHIVE])
        except WeightpackError as refusal:
            warn(path, None, f"it has been written, and will not load until its archive has gone: {refusal}")
        else:
            _remove_archive(path)


def _move_out(path: str, target: str) -> None:
    """An archive might not find its base from another folder, so it is the original that is written there."""
    _check_may_go(path)
    partial = os.path.join(os.path.dirname(target), f".weightpack-{uuid.uuid4().hex}.partial")
    try:
        # Until it has the original's mode, it is private.
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copy2(path, partial)
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)
    _remove_archive(path)


def open_to_write(view: View, real: Any, file: Any, mode: str, options: dict[str, Any]) -> Any:
    if "w" in mode:
        with writing(file):
            return real(file, mode, **options)
    if (path := _original(view, file)) is not None and not is_there(path):
        if "x" in mode:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        _move_out(path, path)
    return real(file, mode, **options)


def remove(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    if (original := _original(view, path, options.get("dir_fd"))) is None:
        return real(path, **options)
    _check_may_go(original)
    return _remove_archive(original)


def rename(view: View, real: Any, /, src: Any, dst: Any, **options: Any) -> Any:
    original = _original(view, src, options.get("src_dir_fd"))
    if original is not None and options.get("dst_dir_fd") is None:
        return _move_out(original, os.fsdecode(dst))
    with writing(dst, options.get("dst_dir_fd")):
        return real(src, dst, **options)
