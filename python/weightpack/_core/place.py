"""Small files in a folder or under an object store's prefix, which are treated alike."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from .._native import Prefix
from .sources import Data, Path, is_url, name_of

# The library's own listings pass over files with such names.
_WORK_PREFIX, _WORK_SUFFIX = ".weightpack-", ".partial"


class Entry(NamedTuple):
    name: str
    size: int
    modified: float
    """Seconds since the epoch, by the clock of the file system or the store."""


class Place:
    """A folder, or a prefix in an object store. Names are relative to it, with `/` between their parts.

    Making one contacts nothing. It may be pickled, and used after a fork.
    """

    def __init__(self, path: Path) -> None:
        self._path = os.fsdecode(path)
        self.name = name_of(self._path)
        self.is_local = not is_url(self._path)
        # A connection serves only the process that made it.
        self._connections: dict[int, Prefix] = {}

    def __reduce__(self) -> tuple[type["Place"], tuple[str]]:
        return Place, (self._path,)

    def __repr__(self) -> str:
        return f"Place({self.name!r})"

    def address(self, name: str) -> str:
        """What `save_file` and `load_file` take for a file here."""
        return os.path.join(self._path, name) if self.is_local else f"{self._path.rstrip('/')}/{name}"

    def make(self, folder: str = "") -> None:
        """Makes the folder, and those above it. A store needs none."""
        if self.is_local:
            _LocalFiles(self._path).make(folder)

    def write(self, name: str, data: Data) -> None:
        """The file appears whole or not at all, in place of any earlier one."""
        self._files().write(name, bytes(data), True)

    def create(self, name: str, data: Data) -> bool:
        """As `write`, but only if there is no such file. Of several who try at once, one gets `True`."""
        try:
            self._files().write(name, bytes(data), False)
        except FileExistsError:
            return False
        return True

    def read(self, name: str) -> bytes:
        return self._files().read(name)

    def exists(self, name: str) -> bool:
        return self._files().exists(name)

    def delete(self, name: str) -> None:
        """It is no error if there is no such file."""
        self._files().delete(name)

    def list(self, folder: str = "") -> "_Entries":
        """The finished files directly in a folder, by name. One that does not exist has none."""
        return sorted(Entry(*entry) for entry in self._files().list(folder))

    def _files(self) -> "_LocalFiles | Prefix":
        if self.is_local:
            return _LocalFiles(self._path)
        if (process := os.getpid()) not in self._connections:
            self._connections[process] = Prefix(self._path)
        return self._connections[process]


_Entries = list[Entry]


class _LocalFiles:
    def __init__(self, root: str) -> None:
        self._root = root or os.curdir

    def make(self, folder: str) -> None:
        try:
            os.makedirs(os.path.join(self._root, folder), exist_ok=True)
        except FileExistsError as error:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None

    def write(self, name: str, data: bytes, replace: bool) -> None:
        self.make(os.path.dirname(name))
        path = os.path.join(self._root, name)
        folder = os.path.dirname(path)
        partial = os.path.join(folder, f"{_WORK_PREFIX}{uuid.uuid4().hex}{_WORK_SUFFIX}")
        try:
            with open(partial, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                os.replace(partial, path)
            else:
                os.link(partial, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
        sync_folder(folder)

    def read(self, name: str) -> bytes:
        with open(os.path.join(self._root, name), "rb") as file:
            return file.read()

    def exists(self, name: str) -> bool:
        # Opening asks the server, where a network file system might remember an older listing.
        try:
            os.close(os.open(os.path.join(self._root, name), os.O_RDONLY))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._root, name))

    def list(self, folder: str) -> Iterator[tuple[str, int, float]]:
        try:
            entries = os.scandir(os.path.join(self._root, folder))
        except FileNotFoundError:
            return
        with entries:
            for entry in entries:
                if entry.name.startswith(_WORK_PREFIX) and entry.name.endswith(_WORK_SUFFIX):
                    continue
                try:
                    status = entry.stat()
                except FileNotFoundError:
                    continue
                if entry.is_file():
                    yield entry.name, status.st_size, status.st_mtime


def sync_folder(folder: Path) -> None:
    """Waits for a folder's names to reach the disk. Not every system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
