"""The trainer's side."""

import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._core import GpuError, Path, WeightpackError, bad_argument, name_of, warn
from ..._frameworks.base import NoGpu, Unsuitable
from ..._frameworks.sharing import footprint
from ..._frameworks.torch import NAMES, Torch
from ..._resident.held import HeldOnGpu
from ...torch import save
from ..checkpoints.bases import fixed
from ..checkpoints.nesting import is_divided
from .kept import Kept, on_host, release_buffers
from .layout import Division, Holdings, Layout, Piece, Values, batch_len_for, divide
from .log import LABEL, Extent, Kind, Log, Record, label
from .ranks import Ranks
from .shards import Shard, State, shards_of, spec_of, tensors_of
from .uploading import WRITES_AT_ONCE, Upload

# The updates that are kept in place of compressing a batch again may come to this much of the weights.
_KEPT_UPDATES_SHARE = 0.0075
# A thread that feeds a GPU has about 50 MiB of buffers, so there is one for this much of the weights.
_LEN_FOR_A_GPU_THREAD = 2 << 30


class _Offer(NamedTuple):
    """What a rank tells the others first."""

    # There are none if they are as it last told them.
    holdings: Holdings | None
    # The id of the version that it has kept.
    kept: str | None


class _Plan(NamedTuple):
    version: int
    id: str
    series: str
    parent: str | None
    has_anchor: bool
    anchors: list[int]


class _Written(NamedTuple):
    update: dict[int, Extent]
    anchor: dict[int, Extent]


class Publisher:
    """Publishes versions of a model's weights to a folder, or to a prefix in an object store.

    It keeps the last version compressed on the device `keep_on`, and writes what has changed since. Every
    `anchor_every` versions it also writes the whole model, for subscribers that join late. It then removes
    the versions before the last `keep_anchors` anchors, unless that is `None`. With `dtype`, floating-point
    tensors are published in that type.

    If the state has `DTensor`s or `ShardedTensor`s, or if `group` is given, every rank of the group makes a
    publisher with the same options and calls it. Each writes its own shards.

    A new publisher takes over a place, with an anchor. An earlier one then fails.
    """

    def __init__(
        self,
        place: Path,
        *,
        keep_on: str | torch.device = "cpu",
        dtype: torch.dtype | None = None,
        anchor_every: int = 50,
        keep_anchors: int | None = 2,
        group: Any = None,
    ) -> None:
        name = name_of(place)
        if anchor_every < 1 or (keep_anchors is not None and keep_anchors < 1):
            raise bad_argument(name, None, "anchor_every and keep_anchors must be at least 1")
        if dtype is not None and not (dtype in NAMES and dtype.is_floating_point):
            raise bad_argument(name, None, f"{dtype} is not a floating-point type that can be published")
        try:
            device = Torch().device(keep_on)
        except NoGpu as cause:
            raise GpuError._about(name, None, cause) from None
        except Unsuitable as cause:
            raise bad_argument(name, None, cause) from None
        if device.type not in ("cpu", "cuda"):
            raise bad_argument(name, None, f"a version can be kept on the CPU or a GPU, and not on {keep_on}")
        self._log = Log(fixed(place))
        self._keeping_gpu = device if device.type == "cuda" else None
        self._dtype, self._group = dtype, group
        self._anchor_every, self._keep_anchors = anchor_every, keep_anchors
        self._id = uuid.uuid4().hex
        self._first_version: int | None = None
        self._version: int | None = None
        self._holdings: dict[int, Holdings] = {}
        self._division: Division | None = None
        self._kept: dict[int, Kept] = {}
        self._kept_id: str | None = None

    @property
    def version(self) -> int | None:
        """The last version that this publisher has published."""
        return self._version

    def publish(self, state: State, *, anchor: bool = False) -> int:
        """Publishes a module's `state_dict()` or a dictionary of tensors, and returns the version's number.
        Subscribers see all of a version or none. `anchor` asks for an anchor now."""
        tensors = tensors_of(state, self._log.name)
        group = self._group
        if group is None and any(map(is_divided, tensors.values())):
            group = torch.distributed.group.WORLD
        ranks = Ranks(group, self._log.name)
        shards: dict[str, list[Shard]] = {}
        try:
            offers = ranks.together(partial(self._offer, tensors, shards, ranks.rank))
            division = self._divide(offers)
        except BaseException:
            # The ranks may no longer agree on what each has told.
            self._holdings.clear()
            raise
        kept = {offer.kept for offer in offers}
        if division != self._division:
            self._division, self._kept_id = division, None
        parent = self._kept_id if len(kept) == 1 else None
        while True:
            plan = ranks.on_first(partial(self._plan, parent, anchor))
            # From here until the record has been written, the batches that are kept are of two versions.
            self._kept_id = parent = None
            try:
                written = ranks.together(partial(self._write, plan, division, shards, ranks.rank))
            finally:
                release_buffers()
            if ranks.on_first(partial(self._commit, plan, division.layout, written)):
                self._version, self._kept_id = plan.version, plan.id
                self._first_version = self._first_version or plan.version
                return plan.version

    def _offer(self, tensors: Mapping[str, Any], shards: dict[str, list[Shard]], rank: int) -> _Offer:
        """It fills in `shards`."""
        holdings = Holdings({}, {}, [])
        names_by_memory: dict[object, str] = {}
        for name, tensor in tensors.items():
            spec = spec_of(name, tensor, self._log.name)
            if self._dtype is not None and tensor.dtype.is_floating_point:
                spec = spec._replace(dtype=NAMES[self._dtype])
            holdings.specs[name] = spec
            shards[name] = shards_of(name, tensor, self._log.name)
            memory = spec, tuple((box, footprint(values)) for box, values in shards[name])
            if shards[name] and (first := names_by_memory.setdefault(memory, name)) != name:
                holdings.aliases[name] = first
            else:
                holdings.pieces.extend(Piece(name, shard.box) for shard in shards[name])
        return _Offer(None if holdings == self._holdings.get(rank) else holdings, self._kept_id)

    def _divide(self, offers: list[_Offer]) -> Division:
        changed = {rank: offer.holdings for rank, offer in enumerate(offers) if offer.holdings is not None}
        if self._division is not None and not changed and len(offers) == len(self._holdings):
            return self._division
        self._holdings = {rank: changed.get(rank) or self._holdings[rank] for rank in range(len(offers))}
        division = divide(list(self._holdings.values()), self._log.name)
        if not division.layout.specs:
            raise bad_argument(self._log.name, None, "there are no tensors to publish")
        return division

    def _plan(self, kept: str | None, wants_anchor: bool) -> _Plan:
        versions = self._log.versions()
        version = max([*versions, self._version or 0]) + 1
        last = next(self._log.whole_records(versions), None)
        if self._first_version is None:
            if versions:
                self._log.take_over(version, self._id)
        elif self._log.last_takeover() > self._first_version or (
            last is not None and last.publisher != self._id and last.version >= self._first_version
        ):
            raise WeightpackError._about(self._log.name, None, "another publisher has taken over")
        if last is None:
            return _Plan(version, uuid.uuid4().hex, uuid.uuid4().hex, None, True, [version])
        parent = kept if (last.id, last.version) == (kept, version - 1) else None
        since_anchor = range(last.anchors[-1], version)
        is_due = len(since_anchor) >= self._anchor_every or not set(since_anchor) <= set(versions)
        has_anchor = wants_anchor or parent is None or is_due
        anchors = [*last.anchors, version][-(self._keep_anchors or 1) :] if has_anchor else last.anchors
        return _Plan(version, uuid.uuid4().hex, last.series, parent, has_anchor, anchors)

    def _write(self, plan: _Plan, division: Division, shards: dict[str, list[Shard]], rank: int) -> _Written:
        layout = division.layout
        own = [number for number, owner in enumerate(division.owners) if owner == rank]
        share_len = sum(layout.len_of(piece) for number in own for piece in layout.batches[number])
        if plan.parent is None:
            self._kept.clear()
        room = int(_KEPT_UPDATES_SHARE * share_len) - sum(kept.updates_len for kept in self._kept.values())
        with ThreadPoolExecutor(WRITES_AT_ONCE) as writers, torch.no_grad():
            kinds: tuple[Kind, Kind] = ("update", "anchor")
            updates, anchors = (
                Upload(self._log, writers, plan.version, plan.id, kind, rank, batch_len_for(share_len) // 2)
                for kind in kinds
            )
            for number in own:
                values = _values_of(layout.batches[number], layout, shards)
                room += self._kept[number].updates_len if number in self._kept else 0
                self._write_batch(plan, number, values, share_len, room, updates, anchors)
                room -= self._kept[number].updates_len
            updates.finish()
            anchors.finish()
        return _Written(updates.extents, anchors.extents)

    def _write_batch(
        self,
        plan: _Plan,
        number: int,
        values: Values,
        share_len: int,
        room: int,
        updates: Upload,
        anchors: Upload,
    ) -> None:
        """The updates that are kept for this batch may come to `room` bytes."""
        device = next(iter(values.values())).device
        threads = max(1, share_len // _LEN_FOR_A_GPU_THREAD) if device.type == "cuda" else 0
        kept = self._kept.pop(number, None)
        if kept is not None:
            metadata = {LABEL: label(plan.id, "update", number)}
            update = save(values, metadata, base=kept.decode(device, threads), threads=threads)
            updates.add(number, update)
            kept = kept.followed_by([update], values) if kept.updates_len + len(update) <= room else None
        if plan.has_anchor:
            read_archive = anchors.save(number, values, {LABEL: label(plan.id, "anchor", number)}, threads)
            if self._keeping_gpu is None:
                kept = Kept(read_archive())
        if kept is None:
            gpu = self._keeping_gpu
            kept = on_host(values, threads) if gpu is None else Kept(HeldOnGpu(values, gpu))
        self._kept[number] = kept

    def _commit(self, plan: _Plan, layout: Layout, written: list[_Written]) -> bool:
        """It is false if another publisher was quicker."""
        updates = {number: extent for rank in written for number, extent in rank.update.items()}
        anchors = {number: extent for rank in written for number, extent in rank.anchor.items()}
        numbers = range(len(layout.batches))
        record = Record(
            version=plan.version,
            id=plan.id,
            series=plan.series,
            publisher=self._id,
            parent=plan.parent,
            update=None if plan.parent is None else [updates[number] for number in numbers],
            anchor=[anchors[number] for number in numbers] if plan.has_anchor else None,
            layout=layout.to_json() if plan.has_anchor else None,
            anchors=plan.anchors,
        )
        if not self._log.append(record):
            return False
        if plan.has_anchor and len(plan.anchors) == self._keep_anchors:
            try:
                self._log.remove_before(plan.anchors[0])
            except OSError as cause:
                warn(self._log.name, None, f"older versions stay, since they could not be removed: {cause}")
        return True


def _values_of(batch: list[Piece], layout: Layout, shards: dict[str, list[Shard]]) -> Values:
    """Views where that is possible. They are all on one device, which is a GPU if any of them is."""
    views = {}
    for piece in batch:
        shard = next(shard for shard in shards[piece.name] if shard.box.common_part(piece.box) == piece.box)
        views[piece] = piece.box.cut_from(shard.values, shard.box)
    device = next((view.device for view in views.values() if view.is_cuda), torch.device("cpu"))
    return {
        piece.key: view.to(device, layout.dtype_of(piece.name)).contiguous() for piece, view in views.items()
    }
