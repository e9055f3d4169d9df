"""Removing the archives of saves that never finished, but not those of one that is still running."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import folder

_LOCK = ".weightpack.lock"


class SaveInProgress:
    """A shared lock on the folder, which a save's coordinator holds. It ends with the object or its
    process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path / _LOCK, "a+b", buffering=0)  # noqa: SIM115
        self._lock("LOCK_SH")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def finish(self) -> None:
        """If no other save is running, it removes every archive that the metadata does not name. Where the
        file system has no locks, that cannot be known, and they stay."""
        self._lock("LOCK_UN")
        with self._alone() as is_alone:
            if is_alone and (current := folder.published_archives(self._path)) is not None:
                for path in self._path.iterdir():
                    if folder.ARCHIVE.fullmatch(path.name) and path.name not in current:
                        path.unlink(missing_ok=True)

    @contextmanager
    def _alone(self) -> Iterator[bool]:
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
