"""Python's own file functions, answering for original files."""

import errno
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ..._core import OriginalFile, WeightpackError, bad_argument, is_url
from ..hooks import Wrap, setting
from . import changes, listings
from .state import ARCHIVE, View, as_path, followed, is_there, packed_link

# A read decodes whole chunks, so a smaller buffer would decode each many times.
_BUFFER_LEN = 1 << 20

# The fields of a `stat_result` that are not among its items.
_BY_NAME = ["st_atime", "st_mtime", "st_ctime", "st_atime_ns", "st_mtime_ns", "st_ctime_ns"]
_BY_NAME += ["st_blksize", "st_blocks", "st_rdev"]

_real_stat = os.stat
_is_copying = ContextVar("weightpack.is_copying", default=False)


class _ServedFile(OriginalFile):
    def __init__(self, view: View, stored: str, name: str) -> None:
        super().__init__(stored, name, view.base)
        self._view = view

    def fileno(self) -> int:
        if _is_copying.get():
            # `shutil` then reads it in pieces. A descriptor would need the whole file in memory.
            raise io.UnsupportedOperation("fileno")
        return super().fileno()

    def decode(self, start: int, target: memoryview) -> None:
        with self._view.serving():
            super().decode(start, target)


def open_file(view: View, real: Any, /, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    options |= zip(
        ("buffering", "encoding", "errors", "newline", "closefd", "opener"), arguments, strict=False
    )
    path = as_path(file)
    if path is None or options.get("opener") is not None:
        return real(file, mode, **options)
    if not set(mode) <= set("rbt"):
        return changes.open_to_write(view, real, file, mode, options)
    if not view.is_packed(path):
        if path.endswith(".json"):
            view.note_configuration(path)
        return real(file, mode, **options)
    with view.serving():
        stored = view.stored_weights(path)
        is_plain = os.path.basename(stored) == os.path.basename(followed(path))
        if is_plain and not is_url(stored):
            return real(file if followed(path) == path else stored, mode, **options)
        if not is_plain and not stored.endswith(ARCHIVE):
            raise bad_argument(
                stored, None, "its tensors can be loaded, but only an archive can be read as a file"
            )
        binary = io.BufferedReader(_ServedFile(view, stored, path), _BUFFER_LEN)
    if "b" in mode:
        return binary
    return io.TextIOWrapper(binary, options.get("encoding"), options.get("errors"), options.get("newline"))


def _copy_file(real: Any) -> Any:
    def copyfile(*arguments: Any, **options: Any) -> Any:
        with setting(_is_copying, True):
            return real(*arguments, **options)

    return copyfile


def _altered(found: os.stat_result, mode: int, size: int) -> os.stat_result:
    fields = [mode, *found[1:6], size, *found[7:]]
    return os.stat_result(fields, {name: getattr(found, name) for name in _BY_NAME if hasattr(found, name)})


def _original_stat(path: str) -> os.stat_result:
    """That of the archive, with the original's size. For a file that cannot be served, which will say why
    when it is opened, it is that of an empty file."""
    found, size = _real_stat(os.path.dirname(path) or os.curdir), 0
    with suppress(OSError, WeightpackError):
        found = _real_stat(path + ARCHIVE)
        size = OriginalFile(path + ARCHIVE, path).size
    return _altered(found, stat.S_IFREG | stat.S_IMODE(found.st_mode), size)


def _packed_path(view: View, argument: Any, options: dict[str, Any]) -> str | None:
    path = as_path(argument)
    return followed(path) if path and options.get("dir_fd") is None and view.is_packed(path) else None


def _link_text(argument: Any, options: dict[str, Any]) -> str | None:
    path = as_path(argument)
    return packed_link(path) if path and options.get("dir_fd") is None else None


def _link_stat(path: str, text: str) -> os.stat_result:
    found = _real_stat(path + ARCHIVE, follow_symlinks=False)
    return _altered(found, found.st_mode, len(os.fsencode(text)))


def _stat(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    try:
        return real(path, **options)
    except FileNotFoundError:
        if not options.get("follow_symlinks", True) and (text := _link_text(path, options)) is not None:
            return _link_stat(os.fsdecode(path), text)
        if (packed := _packed_path(view, path, options)) is None:
            raise
    return _real_stat(packed) if is_there(packed) else _original_stat(packed)


def _lstat(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    try:
        return real(path, **options)
    except FileNotFoundError:
        return _stat(view, _real_stat, path, follow_symlinks=False, **options)


def _readlink(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    try:
        return real(path, **options)
    except FileNotFoundError:
        if (text := _link_text(path, options)) is not None:
            return os.fsencode(text) if isinstance(os.fspath(path), bytes) else text
        if _packed_path(view, path, options) is None:
            raise
    raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), os.fspath(path))


def _access(view: View, real: Any, /, path: Any, mode: int, **options: Any) -> bool:
    if real(path, mode, **options):
        return True
    packed = _packed_path(view, path, options)
    return packed is not None and bool(
        real(packed if is_there(packed) else packed + ARCHIVE, mode, **options)
    )


def _listxattr(view: View, real: Any, /, path: Any = None, **options: Any) -> Any:
    """`shutil.copy2` asks for these."""
    return [] if _link_text(path, options) or _packed_path(view, path, options) else real(path, **options)


def exists(view: View, real: Any, /, path: Any) -> bool:
    return bool(real(path)) or _packed_path(view, path, {}) is not None


# What serves each function of `os`.
IN_OS: dict[str, Callable[..., Any]] = {
    "access": _access,
    "chmod": changes.set_attribute,
    "link": changes.link,
    "listdir": listings.listdir,
    "lstat": _lstat,
    "open": changes.open_descriptor,
    "readlink": _readlink,
    "remove": changes.remove,
    "rename": changes.rename,
    "replace": changes.rename,
    "scandir": listings.scandir,
    "stat": _stat,
    "symlink": changes.symlink,
    "truncate": changes.truncate,
    "unlink": changes.remove,
    "utime": changes.set_attribute,
}
if hasattr(os, "chown"):
    IN_OS["chown"] = changes.set_attribute
if hasattr(os, "listxattr"):
    IN_OS["listxattr"] = _listxattr

HOOKS: dict[str, dict[str, Wrap]] = {"shutil": {"copyfile": _copy_file}}
