"""Writing one rank's archives of a version, while it makes the next ones."""

import posixpath
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

from ...torch import save, save_file
from .layout import Values
from .log import Extent, Kind, Log, data_name

WRITES_AT_ONCE = 8


class Upload:
    """Archives share a file until it has `file_len` bytes, so a usual update is one request."""

    def __init__(
        self, log: Log, writers: Executor, version: int, id: str, kind: Kind, rank: int, file_len: int
    ) -> None:
        self.extents: dict[int, Extent] = {}
        self._log, self._writers, self._rank, self._file_len = log, writers, rank, file_len
        self._name = partial(data_name, version, id, kind, rank)
        self._files = 0
        self._waiting: list[bytes] = []
        self._waiting_len = 0
        self._writes: deque[Future[None]] = deque()

    def add(self, batch: int, archive: bytes) -> None:
        self.extents[batch] = Extent(self._rank, self._files, self._waiting_len, len(archive))
        self._waiting.append(archive)
        self._waiting_len += len(archive)
        if self._waiting_len >= self._file_len:
            self._flush()

    def save(self, batch: int, values: Values, metadata: dict[str, str], threads: int) -> Callable[[], bytes]:
        """Adds an archive of whole tensors, and returns a way to get its bytes."""
        if not self._log.is_local:
            self.add(batch, archive := save(values, metadata, threads=threads))
            return lambda: archive
        # Making it straight in a file is several times as fast as making it in new memory.
        name = self._name(self._files)
        self._log.make(posixpath.dirname(name))
        report = save_file(values, self._log.address(name), metadata, threads=threads)
        self.extents[batch] = Extent(self._rank, self._files, 0, report.stored_bytes)
        self._files += 1
        return partial(self._log.read, name)

    def _flush(self) -> None:
        if len(self._writes) == WRITES_AT_ONCE:
            self._writes.popleft().result()
        write = partial(self._log.write, self._name(self._files), b"".join(self._waiting))
        self._files += 1
        self._waiting, self._waiting_len = [], 0
        try:
            self._writes.append(self._writers.submit(write))
        except RuntimeError:
            # An executor takes no work once the main thread has ended.
            write()

    def finish(self) -> None:
        if self._waiting:
            self._flush()
        for write in self._writes:
            write.result()
