"""Writing one rank's archives of a version, while it makes the next ones."""

from collections import deque
from concurrent.futures import Executor, Future
from functools import partial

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
        self._writes: deque[Future[None]] = deque()

    def add(self, batch: int, archive: bytes) -> None:
        start = sum(map(len, self._waiting))
        self.extents[batch] = Extent(self._rank, self._files, start, len(archive))
        self._waiting.append(archive)
        if start + len(archive) >= self._file_len:
            self._flush()

    def _flush(self) -> None:
        if len(self._writes) == WRITES_AT_ONCE:
            self._writes.popleft().result()
        data = b"".join(self._waiting)
        self._writes.append(self._writers.submit(self._log.write, self._name(self._files), data))
        self._files += 1
        self._waiting.clear()

    def finish(self) -> None:
        if self._waiting:
            self._flush()
        for write in self._writes:
            write.result()
