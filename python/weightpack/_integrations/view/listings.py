"""`os.listdir` and `os.scandir`, answering for original files."""

import os
from collections.abc import Iterator
from typing import Any, Self

from ..hooks import setting
from .state import View, chain, in_this_thread


def _directory(argument: Any) -> str | None:
    """Listings by descriptor, as `shutil.rmtree` makes, and by a path in bytes show what is on the disk."""
    directory = os.fspath(argument) if isinstance(argument, os.PathLike) else argument
    return os.curdir if directory is None else directory if isinstance(directory, str) else None


def listdir(view: View, real: Any, /, path: Any = None) -> Any:
    entries, directory = real(path), _directory(path)
    return entries if directory is None else view.listing(directory, entries)


class _OriginalEntry:
    """What `os.scandir` gives for an original, or for a link to one."""

    def __init__(self, view: View, directory: str, name: str) -> None:
        self._view, self.name, self.path = view, name, os.path.join(directory, name)
        self._is_link = len(chain(self.path)) > 1

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._is_link or (follow_symlinks and self._view.is_packed(self.path))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_junction = is_dir

    def is_symlink(self) -> bool:
        return self._is_link

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        with setting(in_this_thread, self._view):
            return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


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


def scandir(view: View, real: Any, /, path: Any = None) -> Any:
    if (directory := _directory(path)) is None:
        return real(path)
    with real(path) as found:
        entries = {entry.name: entry for entry in found}
    names = view.listing(directory, list(entries))

    def shown(name: str) -> Any:
        entry = entries.get(name)
        if entry is None or (entry.is_symlink() and view.is_packed(entry.path)):
            return _OriginalEntry(view, directory, name)
        return entry

    return _Entries([shown(name) for name in names])
