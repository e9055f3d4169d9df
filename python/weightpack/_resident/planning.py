"""Choosing which weights are decoded together, and where each group lives."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch.nn import Module

from .stored import Stored
from .weight import CompressedWeight

Group: TypeAlias = list[Stored]
Home: TypeAlias = Literal["raw", "gpu", "host"]

# Two buffers of this share cost 4% of the model.
_SHARE, _LARGEST_GROUP = 48, 512 << 20
# What the driver rounds an allocation up to.
_PAGE = 2 << 20


def size_of(group: Group) -> int:
    return sum(stored.nbytes for stored in group)


def usual_group_size(weights: Group) -> int:
    """An embedding and a head can dwarf all other weights, so those two do not size the buffers."""
    third_largest = sorted(stored.nbytes for stored in weights)[-3:][0]
    return max(third_largest, min(size_of(weights) // _SHARE, _LARGEST_GROUP))


def groups_of(model: Module, weights: Group, limit: int) -> list[Group]:
    """Whole modules where they fit, joined with their neighbours. A weight over the limit is alone."""
    left = set(weights)

    def parts(module: Module) -> list[Group]:
        found: list[Group] = []
        for weight in module._parameters.values():
            if isinstance(weight, CompressedWeight) and weight.stored and weight.stored in left:
                left.remove(weight.stored)
                found.append([weight.stored])
        found += [part for child in module.children() for part in parts(child)]
        whole = [stored for part in found for stored in part]
        return [whole] if 0 < size_of(whole) <= limit else found

    groups: list[Group] = []
    for part in parts(model):
        if groups and size_of(groups[-1]) + size_of(part) <= limit:
            groups[-1] += part
        else:
            groups.append(part)
    return groups


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class Costs(NamedTuple):
    """Each group's bytes when raw and when compressed, and the bytes of the rest of the model."""

    raw: Sequence[int]
    packed: Sequence[int]
    rest: int
    limit: int

    def on_gpu(self, homes: Sequence[Home]) -> int:
        """The most that weights and buffers take at once."""
        groups = list(zip(homes, map(_pages, self.raw), map(_pages, self.packed), strict=True))
        in_ring = [group for group, size in zip(groups, self.raw, strict=True) if size <= self.limit]
        alone = [group for group, size in zip(groups, self.raw, strict=True) if size > self.limit]
        return (
            self.rest
            + sum({"raw": raw, "gpu": packed, "host": 0}[home] for home, raw, packed in groups)
            + 2 * max((raw for home, raw, _ in in_ring if home != "raw"), default=0)
            + 2 * max((packed for home, _, packed in in_ring if home == "host"), default=0)
            + max((raw for home, raw, _ in alone if home != "raw"), default=0)
        )

    def best_homes(self, budget: int, may_stream: bool) -> list[Home]:
        """The fastest choice within the budget or, if there is none, the smallest."""
        count = len(self.raw)
        # In this order, the groups that stay are spread among those that stream, so the bus never idles.
        order = sorted(range(count), key=lambda group: f"{group:032b}"[::-1])
        homes: list[Home] = ["raw"] * count
        if self.on_gpu(homes) <= budget:
            return homes
        better: Home = "raw"
        homes = ["gpu"] * count
        if may_stream and self.on_gpu(homes) > budget:
            better, homes = "gpu", ["host"] * count
        for group in order:
            trial = [*homes[:group], better, *homes[group + 1 :]]
            if self.on_gpu(trial) <= budget:
                homes = trial
        return homes
