"""The ways to a version, and fetching the archives along one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ..._core import FormatError, MissingTensorError, TooNewError, WrongBaseError, open_checkpoint
from ..threads import in_parallel
from .log import LABEL, Kind, Log, Record, data_name, label, record_name

_READS_AT_ONCE = 16


class Route(NamedTuple):
    # With none, it starts from the version that is held.
    anchor: Record | None
    updates: list[Record]

    @property
    def size(self) -> int:
        updates_len = sum(record.size("update") for record in self.updates)
        return updates_len + (self.anchor.size("anchor") if self.anchor else 0)


def routes(log: Log, goal: Record, held: Record | None) -> Iterator[Route]:
    """The shortest comes first. Records are read only as more routes are asked for, and one that is missing
    or does not fit is an error once the routes that need none of it have been given."""
    updates: list[Record] = []
    from_anchors: list[Route] = []
    record = goal
    while True:
        if record.anchor is not None:
            from_anchors.append(Route(record, updates))
        if record.update is None:
            break
        updates = [record, *updates]
        from_held = Route(None, updates)
        may_reach_held = held is not None and held.version < record.version
        if from_anchors and not (may_reach_held and from_held.size <= from_anchors[0].size):
            yield from from_anchors
            from_anchors.clear()
        if held is not None and record.parent == held.id:
            yield from_held
            yield from from_anchors
            from_anchors.clear()
        try:
            record = _parent_of(record, log)
        except FormatError:
            yield from from_anchors
            raise
    yield from from_anchors


def _parent_of(record: Record, log: Log) -> Record:
    parent = log.record(record.version - 1)
    if parent.id != record.parent:
        cause = f"it is not the version that version {record.version} is an update from"
        raise FormatError._about(log.describe(record_name(parent.version)), None, cause)
    return parent


class Archive(NamedTuple):
    file: str
    data: bytes


class Download:
    """The files that a route has for some of the batches, in host memory."""

    def __init__(self, log: Log, route: Route, batches: Iterable[int], batch_count: int) -> None:
        self._log = log
        steps: list[tuple[Record, Kind]] = [(route.anchor, "anchor")] if route.anchor else []
        steps += [(record, "update") for record in route.updates]
        for record, kind in steps:
            if len(record.extents(kind)) != batch_count:
                file = log.describe(record_name(record.version))
                raise FormatError._about(file, None, "it does not have the batches of its anchor")
        self._steps = steps
        # Each file, and the last batch that needs it.
        self._last_uses = {self._file(*step, batch): batch for batch in sorted(batches) for step in steps}
        reads = [partial(self._read, name) for name in self._last_uses]
        self._files = dict(zip(self._last_uses, in_parallel(reads, _READS_AT_ONCE), strict=True))

    def take(self, batch: int) -> list[Archive]:
        """A batch's archives, oldest first. Batches are taken in order, and once."""
        archives = []
        for record, kind in self._steps:
            name, extent = self._file(record, kind, batch), record.extents(kind)[batch]
            content = self._files.pop(name) if self._last_uses[name] == batch else self._files[name]
            archive = Archive(self._log.describe(name), content[extent.start : extent.start + extent.len])
            with blaming(archive):
                found = (open_checkpoint(archive.data).metadata() or {}).get(LABEL)
            if found != label(record.id, kind, batch):
                raise FormatError._about(
                    archive.file, None, f"it is not the data of version {record.version}"
                )
            archives.append(archive)
        return archives

    @staticmethod
    def _file(record: Record, kind: Kind, batch: int) -> str:
        extent = record.extents(kind)[batch]
        return data_name(record.version, record.id, kind, extent.rank, extent.file)

    def _read(self, name: str) -> bytes:
        try:
            return self._log.read(name)
        except FileNotFoundError:
            raise FormatError._about(self._log.describe(name), None, "the file is missing") from None


@contextmanager
def blaming(archive: Archive) -> Iterator[None]:
    """An error about bytes in memory then names the file that they came from."""
    try:
        yield
    except (FormatError, WrongBaseError, MissingTensorError, TooNewError) as error:
        cause = str(error).removeprefix(f"{error.file}: ")
        kind = WrongBaseError if isinstance(error, WrongBaseError) else FormatError
        raise kind._about(archive.file, None, cause) from None
