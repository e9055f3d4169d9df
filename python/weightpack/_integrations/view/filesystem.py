"""Python's own file functions, answering for original files. They only read: writes go to the disk as
ever."""

import builtins
import glob
import io
import os
import pkgutil
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from ..._core import OriginalFile, WeightpackError, bad_argument, is_url
from .state import ARCHIVE, View, as_path, current

# A read decodes whole chunks, so a smaller buffer would decode each many times.
_BUFFER_LEN = 1 << 20

# The fields of a `stat_result` that are not among its items.
_BY_NAME = ["st_atime", "st_mtime", "st_ctime", "st_atime_ns", "st_mtime_ns", "st_ctime_ns"]
_BY_NAME += ["st_blksize", "st_blocks", "st_rdev"]

_real_stat = os.stat


class _ServedFile(OriginalFile):
    def __init__(self, view: View, stored: str, name: str) -> None:
        super().__init__(stored, name, view.base)
        self._view = view

    def decode(self, start: int, target: memoryview) -> None:
        with self._view.serving():
            super().decode(start, target)


def _open(view: View, real: Any, /, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    options |= zip(
        ("buffering", "encoding", "errors", "newline", "closefd", "opener"), arguments, strict=False
    )
    path = as_path(file)
    if path is None or not set(mode) <= set("rbt") or options.get("opener") is not None:
        return real(file, mode, **options)
    if not view.is_packed(path):
        if path.endswith(".json"):
            view.note_configuration(path)
        return real(file, mode, **options)
    with view.serving():
        stored = view.stored_weights(path)
        is_plain = os.path.basename(stored) == os.path.basename(path)
        if is_plain and not is_url(stored):
            return real(file, mode, **options)
        if not is_plain and not stored.endswith(ARCHIVE):
            raise bad_argument(
                stored, None, "its tensors can be loaded, but only an archive can be read as a file"
            )
        binary = io.BufferedReader(_ServedFile(view, stored, path), _BUFFER_LEN)
    if "b" in mode:
        return binary
    return io.TextIOWrapper(binary, options.get("encoding"), options.get("errors"), options.get("newline"))


def _original_stat(path: str) -> os.stat_result:
    """That of the archive, with the original's size. For a file that cannot be served, which will say why
    when it is opened, it is that of an empty file."""
    found, size = _real_stat(os.path.dirname(path) or os.curdir), 0
    with suppress(OSError, WeightpackError):
        found = _real_stat(path + ARCHIVE)
        size = OriginalFile(path + ARCHIVE, path).size
    fields = [stat.S_IFREG | stat.S_IMODE(found.st_mode), *found[1:6], size, *found[7:]]
    return os.stat_result(fields, {name: getattr(found, name) for name in _BY_NAME if hasattr(found, name)})


def _packed_path(view: View, argument: Any, options: dict[str, Any]) -> str | None:
    path = as_path(argument)
    return path if path and options.get("dir_fd") is None and view.is_packed(path) else None


def _stat(view: View, real: Any, /, path: Any, **options: Any) -> Any:
    try:
        return real(path, **options)
    except FileNotFoundError:
        if (packed := _packed_path(view, path, options)) is None:
            raise
    return _original_stat(packed)


def _access(view: View, real: Any, /, path: Any, mode: int, **options: Any) -> bool:
    if real(path, mode, **options):
        return True
    packed = _packed_path(view, path, options) if mode in (os.F_OK, os.R_OK) else None
    return packed is not None and bool(real(packed + ARCHIVE, mode, **options))


def _listxattr(view: View, real: Any, /, path: Any = None, **options: Any) -> Any:
    """`shutil.copy2` asks for these."""
    return [] if _packed_path(view, path, options) else real(path, **options)


def _exists(view: View, real: Any, /, path: Any) -> bool:
    return bool(real(path)) or _packed_path(view, path, {}) is not None


def _directory(argument: Any) -> str | None:
    """Listings by descriptor, as `shutil.rmtree` makes, and by a path in bytes show what is on the disk."""
    directory = os.fspath(argument) if isinstance(argument, os.PathLike) else argument
    return os.curdir if directory is None else directory if isinstance(directory, str) else None


def _listdir(view: View, real: Any, /, path: Any = None) -> Any:
    entries, directory = real(path), _directory(path)
    return entries if directory is None else view.listing(directory, entries)


class _OriginalEntry:
    """What `os.scandir` gives for a file."""

    def __init__(self, directory: str, name: str) -> None:
        self.name, self.path = name, os.path.join(directory, name)

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_symlink = is_junction = is_dir

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return _original_stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries: Iterator[Any] = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _scandir(view: View, real: Any, /, path: Any = None) -> Any:
    if (directory := _directory(path)) is None:
        return real(path)
    with real(path) as found:
        entries = {entry.name: entry for entry in found}
    names = view.listing(directory, list(entries))
    return _Entries([entries.get(name) or _OriginalEntry(directory, name) for name in names])


class _Hook:
    """Stands for a built-in function. Unlike a Python function it does not become a method in a class, and it
    equals the real one, for tests such as `os.stat in os.supports_fd`."""

    def __init__(self, real: Any, address: str, serve: Callable[..., Any]) -> None:
        self.__wrapped__, self._address, self._serve = real, address, serve
        self.__doc__, self.__module__ = real.__doc__, real.__module__

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if (view := current()) is None:
            return self.__wrapped__(*arguments, **options)
        return self._serve(view, self.__wrapped__, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._address,)


def _places() -> Iterator[tuple[Any, str, str, Callable[..., Any]]]:
    """Where each function is kept, its name there, its usual address, and what serves it."""
    yield builtins, "open", "io:open", _open
    yield io, "open", "io:open", _open
    in_os: dict[str, Callable[..., Any]] = {
        "stat": _stat,
        "lstat": _stat,
        "access": _access,
        "listdir": _listdir,
        "scandir": _scandir,
    }
    if hasattr(os, "listxattr"):
        in_os["listxattr"] = _listxattr
    for name, serve in in_os.items():
        yield os, name, f"os:{name}", serve
        # `Path.glob` of Python 3.13 has its own references to these.
        for kind in vars(glob).values():
            if isinstance(kind, type) and getattr(kind, name, None) == getattr(os, name):
                yield kind, name, f"os:{name}", serve
    if os.name == "nt":
        # Elsewhere these call `os.stat`.
        for name in ("exists", "isfile", "lexists"):
            yield os.path, name, f"os.path:{name}", _exists


_lock = threading.Lock()
_holders = 0
_installed: list[tuple[Any, str, _Hook]] = []


def hold() -> None:
    """The hooks are in place from the first `hold` to the last `release`."""
    global _holders
    with _lock:
        _holders += 1
        if _holders == 1:
            for owner, name, address, serve in list(_places()):
                if not isinstance(real := getattr(owner, name), _Hook):
                    _installed.append((owner, name, _Hook(real, address, serve)))
                    setattr(owner, name, _installed[-1][2])


def release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        while _holders == 0 and _installed:
            owner, name, hook = _installed.pop()
            # Someone else may have put a function of their own over ours.
            if getattr(owner, name) is hook:
                setattr(owner, name, hook.__wrapped__)
