"""Checking that tensors which share a model's memory have been published with values that agree."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._core import bad_argument
from ..._frameworks.sharing import Footprint
from ..._frameworks.torch import bits_of
from .layout import Batch, Box, Values


class Part(NamedTuple):
    """A box of a published tensor, and where the model has it."""

    name: str
    box: Box
    memory: Footprint


class Ties:
    """Gathers the new values of such tensors in host memory, as their batches come.

    Twins are the same values in the model. The parts of an overlap reach into each other's memory.
    """

    def __init__(self, twins: list[tuple[str, str, Box]], overlaps: Sequence[list[Part]], place: str) -> None:
        self._twins, self._overlaps, self._place = twins, overlaps, place
        self._boxes: dict[str, set[Box]] = {}
        for *names, box in twins:
            for name in names:
                self._boxes.setdefault(name, set()).add(box)
        for parts in overlaps:
            for name, box, _ in parts:
                self._boxes.setdefault(name, set()).add(box)
        self._values: dict[tuple[str, Box], torch.Tensor] = {}

    def add(self, batch: Batch, values: Values) -> None:
        for piece in batch:
            for box in self._boxes.get(piece.name, ()):
                if common := piece.box.common_part(box):
                    new = bits_of(common.cut_from(values[piece.key], piece.box))
                    if (piece.name, box) not in self._values:
                        self._values[piece.name, box] = torch.empty(box.lens, dtype=new.dtype, device="cpu")
                    common.cut_from(self._values[piece.name, box], box).copy_(new)

    def check(self) -> None:
        for first, second, box in self._twins:
            if not torch.equal(self._bytes_of(first, box), self._bytes_of(second, box)):
                cause = f'the model ties it to "{first}", and they were published with different values'
                raise bad_argument(self._place, second, cause)
        for parts in self._overlaps:
            self._check_overlap(parts)
        self._values.clear()

    def _check_overlap(self, parts: list[Part]) -> None:
        """They agree if each still has its values once all are written to a stand-in for the memory."""
        start = min(part.memory.start for part in parts)
        stand_in = torch.empty(
            max(part.memory.end for part in parts) - start, dtype=torch.uint8, device="cpu"
        )
        views = [
            stand_in.as_strided((*found.shape, found.itemsize), (*found.strides, 1), found.address - start)
            for _, _, found in parts
        ]
        for part, view in zip(parts, views, strict=True):
            view.copy_(self._bytes_of(part.name, part.box))
        for part, view in zip(parts, views, strict=True):
            if not torch.equal(view, self._bytes_of(part.name, part.box)):
                other = next(p for p in parts if p is not part and p.memory.overlaps(part.memory))
                cause = (
                    f'it overlaps "{other.name}" in the model, and they were published with different values'
                )
                raise bad_argument(self._place, part.name, cause)

    def _bytes_of(self, name: str, box: Box) -> torch.Tensor:
        """With a last axis for the bytes of each value."""
        values = self._values[name, box]
        return values.view(-1).view(torch.uint8).view(*box.lens, values.itemsize)
