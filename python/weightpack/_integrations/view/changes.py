"""Removing, renaming and writing over an original, as a program does that saves where it has loaded.

Its archive then goes, as the plain file would have, and what is written is plain.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import state
from .state import ARCHIVE, View, as_path, chain, current, has_archive, is_there, packed_link
from .unpacking import check_may_retire, made_plain, plain_copy, retire, work_file


def _path(argument: Any, descriptor: int | None = None) -> str | None:
    """Only the program's own calls change an archive: not those during a load, nor those of the Hub's client
    in its cache."""
    view = current()
    return as_path(argument) if view is not None and view is state.everywhere and descriptor is None else None


def _is_stored(path: str) -> bool:
    """Whether it has an archive or a packed link."""
    view = current()
    return view is not None and has_archive(path) and (packed_link(path) is not None or view.is_packed(path))


def _is_only_stored(path: str) -> bool:
    """An archive that lies beside a plain file is a backup, and outlasts a write."""
    return not is_there(path) and _is_stored(path)


def _only_stored_on_the_way(path: str | None) -> list[str]:
    return list(filter(_is_only_stored, dict.fromkeys(chain(path)))) if path else []


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _check_is_new(path: str | None) -> None:
    if path and _is_only_stored(path):
        raise _error(errno.EEXIST, path)


def _check_may_go(path: str) -> None:
    if is_there(path):
        # The archive may be a backup, and yet it would pass for the file once that had gone.
        cause = f"it is there both plain and as {os.path.basename(path)}{ARCHIVE}; remove one of them"
        raise OSError(errno.EPERM, cause, path)
    check_may_retire([path])


@contextmanager
def opening_to_write(file: Any, descriptor: int | None = None, *, keeps_content: bool) -> Iterator[None]:
    """The block opens the file where it is, through any links."""
    path = _path(file, descriptor)
    names = _only_stored_on_the_way(path)
    if path and names:
        effective = os.access in os.supports_effective_ids
        if os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=effective):
            raise _error(errno.EACCES, path)
        if keeps_content:
            check_may_retire(names)
    with made_plain(names, keeps_content):
        yield


@contextmanager
def _replacing(file: Any, descriptor: int | None) -> Iterator[None]:
    """The block gives this name to another file, and so follows no link."""
    path = _path(file, descriptor)
    is_replaced = path and _is_only_stored(path)
    yield
    if path and is_replaced:
        retire([path])


@contextmanager
def saving(file: Any) -> Iterator[Any]:
    """Gives the name to write to, for native code that replaces a file once the new one is complete. In place
    of an original, that code finds a file of the same mode."""
    path = _path(file)
    if not path or not _only_stored_on_the_way(path) or not os.path.exists(path):
        with _replacing(file, None):
            yield file
        return
    with work_file(path, os.stat(path)) as work:
        yield work
        os.replace(work, path)


def open_to_write(view: View, real: Any, file: Any, mode: str, options: dict[str, Any]) -> Any:
    if "x" in mode:
        _check_is_new(_path(file))
        return real(file, mode, **options)
    with opening_to_write(file, keeps_content="w" not in mode):
        return real(file, mode, **options)


def open_descriptor(view: View, real: Any, /, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
    if flags & os.O_CREAT and flags & os.O_EXCL:
        _check_is_new(_path(path, options.get("dir_fd")))
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        with opening_to_write(path, options.get("dir_fd"), keeps_content=not flags & os.O_TRUNC):
            return real(path, flags, *arguments, **options)
    return real(path, flags, *arguments, **options)


def truncate(view: View, real: Any, /, path: Any, length: int) -> Any:
    with opening_to_write(path, keeps_content=length != 0):
        return real(path, length)


def set_attribute(view: View, real: Any, /, path: Any, *arguments: Any, **options: Any) -> Any:
    """An original has its archive's mode, owner and dates, so it stays packed."""
    try:
        return real(path, *arguments, **options)
    except FileNotFoundError:
        if not (given := _path(path, options.get("dir_fd"))):
            raise
        file = chain(given)[-1] if options.get("follow_symlinks", True) else given
        if not (is_there(file) or _is_stored(file)):
            raise
    return real(file if is_there(file) else file + ARCHIVE, *arguments, **options)


def symlink(view: View, real: Any, /, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
    _check_is_new(_path(dst, options.get("dir_fd")))
    return real(src, dst, *arguments, **options)


def link(view: View, real: Any, /, src: Any, dst: Any, **options: Any) -> Any:
    """The two names must be one file, so an original becomes plain."""
    _check_is_new(_path(dst, options.get("dst_dir_fd")))
    if names := _only_stored_on_the_way(_path(src, options.get("src_dir_fd"))):
        check_may_retire(names)
    with made_plain(names, keeps_content=True):
        return real(src, dst, **options)


def remove(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    if not (original := _path(path, options.get("dir_fd"))) or not _is_stored(original):
        return real(path, **options)
    _check_may_go(original)
    return retire([original])


def rename(view: View, real: Any, /, src: Any, dst: Any, **options: Any) -> Any:
    original = _path(src, options.get("src_dir_fd"))
    if not original or not _is_stored(original):
        with _replacing(dst, options.get("dst_dir_fd")):
            return real(src, dst, **options)
    _check_may_go(original)
    if packed_link(original) is not None or options.get("dst_dir_fd") is not None:
        with made_plain([original], keeps_content=True), _replacing(dst, options.get("dst_dir_fd")):
            return real(src, dst, **options)
    # An archive might not find its base from another folder, so it is the original that is written there.
    with plain_copy(original, os.fsdecode(dst)) as work, _replacing(dst, None):
        real(work, dst)
    return retire([original])
