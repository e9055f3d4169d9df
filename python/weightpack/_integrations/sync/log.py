"""The files of a place: a record for each version, and the data that records point into.

    0000000007.version                   JSON, followed by its SHA-256
    data/0000000007-ID-update-RANK-N     archives, end to end
    takeover-0000000005-PUBLISHER        empty; it stops the publishers that began before that version

A version exists once its record does. That is written last, and only if there is none of its number. Nothing
is ever rewritten.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._core import FormatError, TooNewError
from ..sealed import Folder, sealed

Kind = Literal["anchor", "update"]

_FORMAT = 1
_RECORD = re.compile(r"([0-9]{10})\.version")
_DATA = re.compile(r"([0-9]{10})-[0-9a-f]{32}-(anchor|update)-[0-9]+-[0-9]+")
_TAKEOVER = re.compile(r"takeover-([0-9]{10})-[0-9a-f]{32}")
_ID = re.compile(r"[0-9a-f]{32}")
# The writer of a file that has not grown for this many seconds has been killed.
_LONGEST_STALL = 3600
# In an archive's metadata: its version's id, its kind and its batch. A file in another's place is so noticed.
LABEL = "weightpack.sync"


class Extent(NamedTuple):
    """Where a batch's archive is."""

    rank: int
    file: int
    start: int
    len: int


@dataclass(frozen=True)
class Record:
    version: int
    id: str
    # It is the same for all versions, until the place has been emptied and used again.
    series: str
    publisher: str
    # The id of the version that `update` starts from, which is the one before.
    parent: str | None
    # Each has an extent for each batch. A version has either or both.
    update: list[Extent] | None
    anchor: list[Extent] | None
    # Only an anchor has it. An update has that of its parent.
    layout: dict[str, Any] | None
    # The newest versions that have anchors, oldest first.
    anchors: list[int]

    def extents(self, kind: Kind) -> list[Extent]:
        return (self.anchor if kind == "anchor" else self.update) or []

    def size(self, kind: Kind) -> int:
        return sum(extent.len for extent in self.extents(kind))


def record_name(version: int) -> str:
    return f"{version:010}.version"


def data_name(version: int, id: str, kind: Kind, rank: int, file: int) -> str:
    return f"data/{version:010}-{id}-{kind}-{rank}-{file}"


def label(id: str, kind: Kind, batch: int) -> str:
    return f"{id} {kind} {batch}"


class Log(Folder):
    def versions(self) -> list[int]:
        return sorted(int(found[1]) for name in self.names() if (found := _RECORD.fullmatch(name)))

    def take_over(self, version: int, publisher: str) -> None:
        """An earlier publisher's updates could otherwise win each race with the new one's anchor."""
        self.write(f"takeover-{version:010}-{publisher}", b"")

    def last_takeover(self) -> int:
        return max(
            (int(found[1]) for name in self.names() if (found := _TAKEOVER.fullmatch(name))), default=0
        )

    def record(self, version: int) -> Record:
        name = record_name(version)
        try:
            content = self.read_sealed(name)
        except FileNotFoundError:
            raise FormatError._about(self.describe(name), None, f"version {version} is missing") from None
        try:
            fields = json.loads(content)
            if fields.pop("format") > _FORMAT:
                raise TooNewError._about(self.describe(name), None, "a later version of weightpack wrote it")
            for kind in "update", "anchor":
                if fields[kind] is not None:
                    fields[kind] = [Extent(*map(int, extent)) for extent in fields[kind]]
            record = Record(**fields)
            is_sound = _ID.fullmatch(record.id) and (record.anchor is None) == (record.layout is None)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            is_sound = False
        if not is_sound or record.version != version:
            raise FormatError._about(self.describe(name), None, f"it is not the record of version {version}")
        return record

    def whole_records(self, versions: list[int]) -> Iterator[Record]:
        """Newest first."""
        for version in reversed(versions):
            with suppress(FormatError):
                yield self.record(version)

    def append(self, record: Record) -> bool:
        """It is false if another has taken the version's number."""
        # The other's record may have been removed since, as old.
        if any(version >= record.version for version in self.versions()):
            return False
        name = record_name(record.version)
        data = sealed(json.dumps({"format": _FORMAT, **asdict(record)}, separators=(",", ":")).encode())
        # A request that was sent again may have met its own first try.
        return self.create(name, data) or self.read(name) == data

    def remove_before(self, anchor: int) -> None:
        """No version from an anchor on needs any before it. Records go first, and the newest of them first,
        so that each that is left can still be reached. The data of publishers that were killed goes too."""
        for version in reversed(self.versions()):
            if version < anchor:
                self.delete(record_name(version))
        for name in self.names():
            if (found := _TAKEOVER.fullmatch(name)) and int(found[1]) < anchor:
                self.delete(name)
        for name in self.names("data"):
            if (found := _DATA.fullmatch(name)) and int(found[1]) < anchor:
                self.delete(f"data/{name}")
        if self.is_local:
            # A publisher that has taken over may have removed the anchor.
            with suppress(FileNotFoundError):
                self._remove_unfinished(
                    Path(self.address(record_name(anchor))).stat().st_mtime - _LONGEST_STALL
                )

    def _remove_unfinished(self, before: float) -> None:
        """A local file has a temporary name while it is written, which says nothing of its version."""
        for folder in "", "data":
            for file in Path(self.address(folder)).glob(".weightpack-*.partial"):
                with suppress(FileNotFoundError):
                    if file.is_file() and file.stat().st_mtime < before:
                        file.unlink()
