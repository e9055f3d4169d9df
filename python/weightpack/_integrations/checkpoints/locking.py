"""Telling the files of a save that crashed from those of one that is still running."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK = ".weightpack.lock"


class SaveInProgress:
    """A shared lock on a local folder. It ends with the object or its process."""

    def __init__(self, path: Path) -> None:
        self._file = open(path / LOCK, "a+b", buffering=0)  # noqa: SIM115
        self._lock("LOCK_SH")

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    @contextmanager
    def finish(self) -> Iterator[bool]:
        """Gives whether no other save is running, in which case none starts during the block. Where the file
        system has no locks, that cannot be known."""
        self._lock("LOCK_UN")
        try:
            yield self._lock("LOCK_EX", "LOCK_NB")
        finally:
            # Closing would not be enough, since a forked worker shares the lock.
            self._lock("LOCK_UN")

    def _lock(self, *flags: str) -> bool:
        if sys.platform == "win32":
            return False
        import fcntl

        try:
            fcntl.flock(self._file, sum(getattr(fcntl, flag) for flag in flags))
        except OSError:
            return False
        return True
