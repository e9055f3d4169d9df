"""Where a model keeps each published tensor. It may have a part of one, or several in one weight."""

from typing import NamedTuple, Protocol

import torch

from .layout import Batch, Box, Layout


class Encoded(Protocol):
    """A weight whose memory is not its values, as one in tiles."""

    @property
    def memory(self) -> torch.Tensor | None: ...

    def decode(self) -> torch.Tensor:
        """A new vector of its values."""

    def image_of(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """What its memory would hold with these values."""


class Weight:
    """`tensor` has the values, or with `encoded` only their type, shape and device."""

    def __init__(self, name: str, tensor: torch.Tensor, encoded: Encoded | None = None) -> None:
        self.name, self.tensor, self.encoded = name, tensor, encoded

    def values(self) -> torch.Tensor:
        return self.tensor if self.encoded is None else self.encoded.decode().view(self.tensor.shape)


class Slot(NamedTuple):
    """A box of a published tensor, and its place in a weight. The offset and strides count values."""

    box: Box
    weight: Weight
    offset: int
    strides: tuple[int, ...]

    def view_in(self, values: torch.Tensor) -> torch.Tensor:
        """`values` are the weight's."""
        return values.as_strided(self.box.lens, self.strides, int(values.storage_offset()) + self.offset)


class Placement:
    def __init__(self, layout: Layout, slots: dict[str, list[Slot]]) -> None:
        self.layout = layout
        self.slots: dict[str, list[Slot]] = {}
        # Tensors that were published apart and are one in the model: the first is written, and the second
        # must have the same values.
        self.twins: list[tuple[str, str, Box]] = []
        writers: dict[Slot, str] = {}
        for name, named_slots in slots.items():
            source = layout.aliases.get(name, name)
            for slot in named_slots:
                if slot not in writers:
                    writers[slot] = source
                    self.slots.setdefault(source, []).append(slot)
                elif writers[slot] != source:
                    self.twins.append((writers[slot], source, slot.box))
        devices = [slot.weight.tensor.device for slot in writers]
        self.device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    def wants(self, batch: Batch) -> bool:
        return any(
            piece.box.common_part(slot.box) for piece in batch for slot in self.slots.get(piece.name, [])
        ) or any(piece.name == second for piece in batch for _, second, _ in self.twins)

    def holds(self, batch: Batch) -> bool:
        for piece in batch:
            parts = {piece.box.common_part(slot.box) for slot in self.slots.get(piece.name, [])}
            if piece.box not in parts and not _tile(piece.box, [part for part in parts if part]):
                return False
        return True


def _tile(box: Box, parts: list[Box]) -> bool:
    """Whether the parts fill the box, with none overlapping."""
    if sum(part.volume for part in parts) != box.volume:
        return False
    return not any(part.common_part(other) for n, part in enumerate(parts) for other in parts[:n])
