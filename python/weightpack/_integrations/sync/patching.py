"""Updating a model in place. What differs is found while it serves, and the pause only writes that."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..._frameworks.torch import bits_of
from .kept import Kept
from .layout import Batch, Box, Piece, Values
from .placement import Placement, Slot, Weight
from .ties import Part, Ties

# A batch whose patches would take more than this much of it stays compressed, and is decoded in the pause.
_MAX_PATCHES = 0.25


class _Overlap(NamedTuple):
    """The part of a piece that a slot takes."""

    piece: Piece
    slot: Slot
    box: Box

    def in_batch(self, values: Values) -> torch.Tensor:
        return bits_of(self.box.cut_from(values[self.piece.key], self.piece.box))

    def in_weight(self, values: torch.Tensor) -> torch.Tensor:
        return bits_of(self.box.cut_from(self.slot.view_in(values), self.slot.box))


class _Patch(NamedTuple):
    """New values for a vector: at some positions, or with none for all of it."""

    memory: torch.Tensor
    positions: torch.Tensor | None
    values: torch.Tensor

    def write(self) -> None:
        if self.positions is None:
            self.memory.copy_(self.values)
        else:
            device = self.memory.device
            self.memory.index_put_((self.positions.to(device),), self.values.to(device))


def _patch_len(differs: torch.Tensor, itemsize: int) -> int:
    # Counting all at once would first make eight bytes of each value.
    count = sum(part.count_nonzero() for part in differs.view(-1).split(1 << 24))
    return int(count) * (4 + itemsize)


def _differences(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (old != new).contiguous()


def _patch(old: torch.Tensor, new: torch.Tensor, differs: torch.Tensor) -> _Patch:
    """Positions count from the start of `old` in its memory, whatever its strides."""
    reach = 1 + sum((length - 1) * stride for length, stride in zip(old.shape, old.stride(), strict=True))
    positions = differs.view(-1).nonzero().view(-1)
    values = new.reshape(-1)[positions]
    if not old.is_contiguous():
        rest, positions = positions, torch.zeros_like(positions)
        for length, stride in zip(reversed(old.shape), reversed(old.stride()), strict=True):
            positions += rest % length * stride
            rest = rest // length
    return _Patch(old.as_strided((reach,), (1,)), positions.int() if reach < 2**31 else positions, values)


class Patching:
    """A `Change` for a model whose `Placement` is known."""

    def __init__(self, placement: Placement, place: str, overlaps: Sequence[list[Part]] = ()) -> None:
        self.device, self.wants, self.holds = placement.device, placement.wants, placement.holds
        self._placement = placement
        self._patches: list[_Patch] = []
        self._dense: list[tuple[Kept, list[_Overlap]]] = []
        self._ties = Ties(placement.twins, overlaps, place)
        # Encoded weights that are taking their new values, and how many each has still to take.
        self._decoded: dict[Weight, torch.Tensor] = {}
        self._to_come: dict[Weight, int] = {}
        devices = set()
        for slots in placement.slots.values():
            for slot in slots:
                self._to_come[slot.weight] = self._to_come.get(slot.weight, 0) + slot.box.volume
                devices.add(slot.weight.tensor.device)
        # Patches past this much wait in host memory, since the model needs room to serve.
        self._room = {d: torch.cuda.mem_get_info(d)[0] // 4 for d in devices if d.type == "cuda"}

    def _overlaps(self, batch: Batch) -> Iterator[_Overlap]:
        for piece in batch:
            for slot in self._placement.slots.get(piece.name, []):
                if box := piece.box.common_part(slot.box):
                    yield _Overlap(piece, slot, box)

    def _values_of(self, weight: Weight) -> torch.Tensor:
        if weight.encoded is None:
            return weight.tensor
        if weight not in self._decoded:
            self._decoded[weight] = weight.values()
        return self._decoded[weight]

    def read(self, batch: Batch) -> Values:
        values = self._placement.layout.empty(batch, self.device)
        for overlap in self._overlaps(batch):
            overlap.in_batch(values).copy_(overlap.in_weight(self._values_of(overlap.slot.weight)))
        return values

    def is_held(self, batch: Batch, values: Values) -> bool:
        """Whether the model has these values, wherever it has a part of the batch."""
        return all(
            torch.equal(overlap.in_weight(overlap.slot.weight.values()), overlap.in_batch(values))
            for overlap in self._overlaps(batch)
        )

    def add(self, batch: Batch, values: Values, compressed: Callable[[], Kept]) -> None:
        self._ties.add(batch, values)
        raw = []
        for overlap in self._overlaps(batch):
            if overlap.slot.weight.encoded is None:
                raw.append(overlap)
            else:
                self._add_to_encoded(overlap, values)
        room = _MAX_PATCHES * sum(tensor.nbytes for tensor in values.values())
        patches = []
        for overlap in raw:
            old = overlap.in_weight(overlap.slot.weight.tensor)
            new = overlap.in_batch(values).to(old.device)
            differs = _differences(old, new)
            patch_len = _patch_len(differs, old.itemsize)
            room -= patch_len
            if room < 0:
                self._dense.append((compressed(), raw))
                return
            if patch_len:
                patches.append(_patch(old, new, differs))
        for patch in patches:
            self._keep(patch)

    def _add_to_encoded(self, overlap: _Overlap, values: Values) -> None:
        """Once it has all its new values they are encoded, and the patch is for the bytes that differ."""
        weight = overlap.slot.weight
        overlap.in_weight(self._values_of(weight)).copy_(overlap.in_batch(values))
        self._to_come[weight] -= overlap.box.volume
        if self._to_come[weight] > 0:
            return
        assert weight.encoded is not None
        assert weight.encoded.memory is not None
        new = weight.encoded.image_of(self._decoded.pop(weight), weight.name).view(torch.int16)
        old = weight.encoded.memory.view(torch.int16)[: len(new)]
        differs = _differences(old, new)
        if _patch_len(differs, old.itemsize) > new.nbytes:
            self._keep(_Patch(old, None, new))
        else:
            self._keep(_patch(old, new, differs))

    def _keep(self, patch: _Patch) -> None:
        device, positions = patch.memory.device, patch.positions
        if device in self._room:
            size = patch.values.nbytes + (0 if positions is None else positions.nbytes)
            if size <= self._room[device]:
                self._room[device] -= size
            else:
                patch = _Patch(
                    patch.memory, None if positions is None else positions.cpu(), patch.values.cpu()
                )
        self._patches.append(patch)

    def finish(self) -> None:
        self._ties.check()
        self._synchronize()

    def commit(self) -> None:
        with torch.inference_mode():
            for patch in self._patches:
                patch.write()
            for kept, overlaps in self._dense:
                values = kept.decode(self.device)
                for overlap in overlaps:
                    overlap.in_weight(overlap.slot.weight.tensor).copy_(overlap.in_batch(values))
                del values
        self._synchronize()

    def _synchronize(self) -> None:
        """The other of the two phases may run on another stream."""
        for device in self._room:
            torch.cuda.current_stream(device).synchronize()
