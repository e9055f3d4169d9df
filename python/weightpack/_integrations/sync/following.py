"""Working out a version's values beside a model that is still serving."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import torch

from ..._core import FormatError, WrongBaseError, bad_argument, signals_deferred
from ..._frameworks.torch import DTYPES
from ...torch import apply_file
from .kept import Kept, on_host
from .layout import Batch, Layout, Values
from .log import Log, Record, record_name
from .routes import Download, Route, blaming, routes


class Change(Protocol):
    """One update of one model. Nothing but `commit` writes to the model."""

    @property
    def device(self) -> torch.device:
        """Where new values are worked out."""

    def wants(self, batch: Batch) -> bool:
        """Whether the model has any of it."""

    def holds(self, batch: Batch) -> bool:
        """Whether the model has all of it as it was published, so that `read` can give it back."""

    def read(self, batch: Batch) -> Values:
        """A copy of the model's present values."""

    def add(self, batch: Batch, values: Values, compressed: Callable[[], Kept]) -> None:
        """Takes the new values, which last only for this call. `compressed` gives a form of them to keep."""

    def finish(self) -> None:
        """It follows the last `add`, and is the last chance to refuse."""

    def commit(self) -> None: ...


@dataclass(frozen=True)
class Held:
    record: Record
    layout: Layout
    # An update can be decoded only beside all of a batch's old values. These are the batches, by their
    # numbers, that the model cannot give back.
    mirror: dict[int, Kept]


@dataclass(frozen=True)
class Ready:
    result: Held
    change: Change


class Cancelled(Exception):
    """`is_cancelled` has said so."""


class Follower:
    """One model's way through a place's versions. One thread may use it at a time."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.held: Held | None = None
        self.ready: Ready | None = None

    def forget(self) -> None:
        """The model's weights are no longer known to be any version."""
        self.held = self.ready = None

    def fetch(
        self,
        change_for: Callable[[Layout], Change],
        version: int | None,
        is_cancelled: Callable[[], bool] = lambda: False,
        tidy: Callable[[], None] = lambda: None,
    ) -> None:
        """Makes a version ready, or the newest, unless it is held. A failure changes nothing. `tidy` is the
        last work before it counts as ready."""
        while True:
            versions = self.log.versions()
            try:
                ready = self._ready_for(self._goal(version, versions), change_for, is_cancelled)
                break
            except FormatError:
                # A publisher removes old versions only after it has added an anchor, which is then a way.
                if set(versions) <= set(self.log.versions()):
                    raise
        tidy()
        self.ready = ready

    def newest(self) -> Record | None:
        """There is none if it is older than what is held. Any thread may ask, at any time."""
        return self._goal(None, self.log.versions())

    def is_news(self, record: Record) -> bool:
        known = [self.held, self.ready.result if self.ready else None]
        return all(held is None or held.record.id != record.id for held in known)

    def _goal(self, version: int | None, versions: list[int]) -> Record | None:
        if version is not None:
            if version not in versions:
                there = f"versions {versions[0]} to {versions[-1]}" if versions else "no versions"
                raise bad_argument(self.log.name, None, f"version {version} is not there; it has {there}")
            return self.log.record(version)
        newest = self.log.record(versions[-1]) if versions else None
        held = self.held
        if newest is None or held is None or newest.series != held.record.series:
            return newest
        # A listing may lag, or a record be lost. Neither is a reason to go back.
        return newest if newest.version >= held.record.version else None

    def _ready_for(
        self, goal: Record | None, change_for: Callable[[Layout], Change], is_cancelled: Callable[[], bool]
    ) -> Ready | None:
        held = self.held.record if self.held else None
        if goal is None or (self.ready is not None and self.ready.result.record.id == goal.id):
            return self.ready
        if held is not None and held.id == goal.id:
            return None
        failures: list[Exception] = []
        try:
            for route in routes(self.log, goal, held):
                try:
                    return self._follow(route, goal, change_for, is_cancelled)
                except (FormatError, WrongBaseError) as failure:
                    failures.append(failure.with_traceback(None))
        except FormatError as failure:
            failures.append(failure)
        file = self.log.describe(record_name(goal.version))
        first = failures[0] if failures else FormatError._about(file, None, "no anchor leads to it")
        first.add_note(f"So version {goal.version} cannot be reached, and the model is as it was.")
        raise first

    def _follow(
        self,
        route: Route,
        goal: Record,
        change_for: Callable[[Layout], Change],
        is_cancelled: Callable[[], bool],
    ) -> Ready:
        start = Held(route.anchor, self._layout_of(route.anchor), {}) if route.anchor else self.held
        assert start is not None
        layout = start.layout
        change = change_for(layout)
        wanted = [number for number, batch in enumerate(layout.batches) if change.wants(batch)]
        download = Download(self.log, route, wanted, len(layout.batches))
        mirror = {}
        for number in wanted:
            if is_cancelled():
                raise Cancelled
            batch, updates = layout.batches[number], download.take(number)
            if route.anchor:
                anchor = updates.pop(0)
                kept: Kept | None = Kept(anchor.data)
                with blaming(anchor):
                    values = Kept(anchor.data).decode(change.device)
            elif (kept := start.mirror.get(number)) is not None:
                values = kept.decode(change.device)
            else:
                values = change.read(batch)
            for update in updates:
                with blaming(update):
                    apply_file(values, update.data)
            compressed = cache(partial(_compressed, kept, [update.data for update in updates], values))
            change.add(batch, values, compressed)
            if not change.holds(batch):
                mirror[number] = compressed()
            del values, compressed
        change.finish()
        return Ready(Held(goal, layout, mirror), change)

    def _layout_of(self, anchor: Record) -> Layout:
        try:
            layout = Layout.from_json(anchor.layout or {})
        except (ValueError, LookupError, TypeError, AttributeError):
            file = self.log.describe(record_name(anchor.version))
            raise FormatError._about(file, None, "it does not describe a model's tensors") from None
        for name, spec in layout.specs.items():
            if spec.dtype not in DTYPES:
                raise bad_argument(self.log.name, name, f"PyTorch {torch.__version__} has no {spec.dtype}")
        return layout

    def apply(self) -> None:
        """Writes what is ready to the model. Should that fail, nothing is known to be held."""
        if (ready := self.ready) is not None:
            with signals_deferred():
                self.forget()
                ready.change.commit()
                self.held = ready.result


def _compressed(earlier: Kept | None, updates: list[bytes], values: Values) -> Kept:
    return (earlier and earlier.followed_by(updates, values)) or on_host(values)
