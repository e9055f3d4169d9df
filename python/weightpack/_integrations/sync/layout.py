"""Which tensors a version has, and how they are cut into pieces and batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from ..._core import bad_argument
from ..._frameworks.torch import DTYPES

# Only a batch at a time is held raw, so it is a small part of a rank's weights.
_BATCHES = 64
_MIN_BATCH_LEN, _MAX_BATCH_LEN = 2 << 20, 1 << 30
# Pieces start at multiples of this many rows, which keeps them aligned for the GPU.
_ROWS = 16


class Box(NamedTuple):
    """A range on each axis of a tensor."""

    starts: tuple[int, ...]
    lens: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.lens)

    def common_part(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.starts, other.starts))
        ends = map(min, self._ends(), other._ends())
        lens = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, lens) if all(length > 0 for length in lens) else None

    def _ends(self) -> list[int]:
        return [start + length for start, length in zip(self.starts, self.lens, strict=True)]

    def cut_from(self, tensor: torch.Tensor, outer: "Box") -> torch.Tensor:
        """A view of this box, in a tensor that holds the box `outer`."""
        for axis, (start, length) in enumerate(zip(self.starts, self.lens, strict=True)):
            if length != outer.lens[axis]:
                tensor = tensor.narrow(axis, start - outer.starts[axis], length)
        return tensor


class Spec(NamedTuple):
    """A whole tensor's type, as a file names it, and shape."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Piece(NamedTuple):
    name: str
    box: Box

    @property
    def key(self) -> str:
        """Its name in an archive."""
        return f"{self.name}{list(self.box.starts)}"


Batch = list[Piece]
# A tensor for each piece of a batch, by the piece's key.
Values = dict[str, torch.Tensor]


@dataclass
class Layout:
    specs: dict[str, Spec]
    # Names whose tensor is another's, as tied weights are. They have specs, and no pieces.
    aliases: dict[str, str]
    batches: list[Batch]

    def dtype_of(self, name: str) -> torch.dtype:
        return DTYPES[self.specs[name].dtype]

    def len_of(self, piece: Piece) -> int:
        return piece.box.volume * self.dtype_of(piece.name).itemsize

    def empty(self, batch: Batch, device: torch.device) -> Values:
        return {p.key: torch.empty(p.box.lens, dtype=self.dtype_of(p.name), device=device) for p in batch}

    def to_json(self) -> dict[str, Any]:
        batches = [[[piece.name, *piece.box] for piece in batch] for batch in self.batches]
        return {"specs": self.specs, "aliases": self.aliases, "batches": batches}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        specs = {name: Spec(dtype, tuple(shape)) for name, (dtype, shape) in stored["specs"].items()}
        batches = [
            [Piece(name, Box(tuple(starts), tuple(lens))) for name, starts, lens in batch]
            for batch in stored["batches"]
        ]
        return cls(specs, dict(stored["aliases"]), batches)


class Holdings(NamedTuple):
    """What one rank has."""

    specs: dict[str, Spec]
    aliases: dict[str, str]
    pieces: list[Piece]


class Division(NamedTuple):
    layout: Layout
    # The rank that publishes each batch.
    owners: list[int]


def divide(ranks: list[Holdings], place: str) -> Division:
    """Every rank works out the same. What several ranks hold is published by the least busy of them."""
    layout = Layout({}, _joined([holdings.aliases for holdings in ranks]), [])
    holders: dict[Piece, list[int]] = {}
    for rank, holdings in enumerate(ranks):
        for name, spec in holdings.specs.items():
            if layout.specs.setdefault(name, spec) != spec:
                raise bad_argument(
                    place, name, f"it is {spec} on rank {rank}, and {layout.specs[name]} before"
                )
        for piece in holdings.pieces:
            holders.setdefault(piece, []).append(rank)
    order = {name: number for number, name in enumerate(layout.specs)}
    shares: list[list[Piece]] = [[] for _ in ranks]
    share_lens = [0] * len(ranks)
    missing = {
        name: math.prod(spec.shape) for name, spec in layout.specs.items() if name not in layout.aliases
    }
    for piece in sorted(holders, key=lambda piece: order[piece.name]):
        if piece.name not in layout.aliases:
            rank = min(holders[piece], key=share_lens.__getitem__)
            shares[rank].append(piece)
            share_lens[rank] += layout.len_of(piece)
            missing[piece.name] -= piece.box.volume
    for name, count in missing.items():
        if count:
            raise bad_argument(place, name, "the shards of the ranks that publish do not make up this tensor")
    owned = [
        (batch, rank)
        for rank, share in enumerate(shares)
        for batch in _batches(share, share_lens[rank], layout)
    ]
    # The pieces of a tensor then come close together, whichever ranks have them.
    owned.sort(key=lambda pair: order[pair[0][0].name])
    layout.batches = [batch for batch, _ in owned]
    return Division(layout, [rank for _, rank in owned])


def _joined(ranks: list[dict[str, str]]) -> dict[str, str]:
    """Ranks may list tied names in other orders, or have only some. Each alias then still leads straight to
    the one name that has pieces."""
    aliases: dict[str, str] = {}

    def source_of(name: str) -> str:
        while name in aliases:
            name = aliases[name]
        return name

    for rank in ranks:
        for name, first in rank.items():
            if (alias := source_of(name)) != (source := source_of(first)):
                aliases[alias] = source
    return {name: source_of(name) for name in aliases}


def batch_len_for(share_len: int) -> int:
    return min(max(share_len // _BATCHES, _MIN_BATCH_LEN), _MAX_BATCH_LEN)


def _batches(share: list[Piece], share_len: int, layout: Layout) -> Iterator[Batch]:
    limit = batch_len_for(share_len)
    batch: Batch = []
    batch_len = 0
    for whole in share:
        for piece in _cut(whole, -(-layout.len_of(whole) // limit)):
            if batch and batch_len + layout.len_of(piece) > limit:
                yield batch
                batch, batch_len = [], 0
            batch.append(piece)
            batch_len += layout.len_of(piece)
    if batch:
        yield batch


def _cut(piece: Piece, count: int) -> Iterator[Piece]:
    """Into about `count` pieces, along its first axis that is longer than one."""
    if count <= 1:
        yield piece
        return
    starts, lens = list(piece.box.starts), list(piece.box.lens)
    axis = next(axis for axis, length in enumerate(lens) if length > 1)
    first, rows = starts[axis], lens[axis]
    step = -(-rows // count)
    if step > _ROWS:
        step = -(-step // _ROWS) * _ROWS
    for start in range(0, rows, step):
        starts[axis], lens[axis] = first + start, min(step, rows - start)
        yield Piece(piece.name, Box(tuple(starts), tuple(lens)))
