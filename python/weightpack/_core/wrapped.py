"""Reading a file object that has no descriptor of its own to read by position, such as a tar member."""

import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any

_IMPORTED_BY = os.getpid()


class SeekingReader:
    """Reads a file object at any position, for many threads of the process that made it.

    Forked processes share the position of any descriptor that the object reads, so that one's seek would
    give another the wrong bytes.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._process = os.getpid()
        if _may_be_forked():
            _stop_sharing_positions(file)

    def size(self) -> int:
        self._file.seek(0, os.SEEK_END)
        return self._file.tell()

    def read(self, offset: int, length: int) -> bytes:
        if os.getpid() != self._process:
            # Another thread may have been half-way through a read at the fork.
            if not isinstance(self._file, io.BytesIO | mmap.mmap):
                raise OSError("a forked process must open the file again, and not use its parent's object")
            self._lock = threading.Lock()
            self._process = os.getpid()
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


def _may_be_forked() -> bool:
    # A worker may be the first to import this package.
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    return os.name == "posix" and (is_worker or os.getpid() != _IMPORTED_BY)


def _layers(file: Any, seen: set[int]) -> Iterator[Any]:
    """A file object and those that it wraps, the innermost first."""
    seen.add(id(file))
    is_buffered = isinstance(file, io.BufferedReader | io.BufferedRandom)
    for inner in [file.raw if is_buffered else None, *getattr(file, "__dict__", {}).values()]:
        if hasattr(type(inner), "read") and id(inner) not in seen:
            yield from _layers(inner, seen)
    yield file


def _stop_sharing_positions(file: IO[bytes]) -> None:
    """Opens each file under the object anew, as the same descriptor, in case that was inherited."""
    reopened = set()
    for layer in _layers(file, set()):
        if isinstance(layer, io.FileIO) and not layer.closed and layer.readable() and _reopen(layer):
            reopened.add(id(layer))
        elif isinstance(layer, io.BufferedReader | io.BufferedRandom) and id(layer.raw) in reopened:
            # Its buffer goes by where it left the descriptor, which another process may have moved since.
            position = layer.tell()
            layer.seek(0, os.SEEK_END)
            layer.seek(position)


def _reopen(file: io.FileIO) -> bool:
    import fcntl

    descriptor = file.fileno()
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return False
    path = f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else os.fspath(file.name)
    own = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
    try:
        if not os.path.sameopenfile(own, descriptor):
            raise OSError(f"{path} is no longer the file that a forked process was given")
        os.lseek(own, file.tell(), os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
    finally:
        os.close(own)
    return True
