"""Choosing which weights are decoded together, and where each group lives."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

from torch.nn import Module

from .internals import parameters_of
from .stored import Stored
from .tiles import divide_up
from .weight import CompressedWeight

Group: TypeAlias = list[Stored]
Home: TypeAlias = Literal["raw", "tiles", "rans", "host tiles", "host rans"]
# What tiles would do for a group. "fused": they would make its products faster. "large": they would also
# spare it a buffer of its own size. "sparse": they would let a step read only some of its rows or experts.
# "dense": nothing.
Kind: TypeAlias = Literal["dense", "fused", "large", "sparse"]
Plan: TypeAlias = dict[Kind, Home]

_ROOMY: Plan = {"dense": "raw", "fused": "tiles", "large": "tiles", "sparse": "raw"}
_USUAL: Plan = {"dense": "rans", "fused": "tiles", "large": "tiles", "sparse": "tiles"}
_SHORT: Plan = {"dense": "rans", "fused": "rans", "large": "tiles", "sparse": "tiles"}
_NO_TILES: Plan = {"dense": "rans", "fused": "rans", "large": "rans", "sparse": "rans"}
_SPARSE_ON_HOST: Plan = {"dense": "rans", "fused": "rans", "large": "tiles", "sparse": "host tiles"}
_ON_HOST: Plan = {"dense": "host rans", "fused": "host rans", "large": "host rans", "sparse": "host tiles"}
_ON_HOST_WITHOUT_TILES: Plan = {**_ON_HOST, "sparse": "host rans"}

_TINY_SHARE = 1024
# Two buffers of this share cost 4% of the model.
_GROUP_SHARE = 48
_MAX_GROUP = 512 << 20
# What the driver rounds an allocation up to.
_PAGE = 2 << 20
# Tiled weights share allocations of up to this size, so that the rounding costs little.
MAX_SLAB = 256 << 20


def plans_for(mode: str, fused: bool, has_budget: bool) -> list[Plan]:
    """The plans to choose from, the fastest first. Only a budget lets weights leave the home that the mode
    names."""
    roomy: Plan = {**_ROOMY, "sparse": "tiles"} if fused else _ROOMY
    if mode == "host":
        on_host = [_ON_HOST, _ON_HOST_WITHOUT_TILES]
        return [roomy, _USUAL, _SHORT, _SPARSE_ON_HOST, *on_host] if has_budget else on_host
    return [roomy, _USUAL, _SHORT, _NO_TILES] if has_budget else [_USUAL, _SHORT, _NO_TILES]


def size_of(group: Group) -> int:
    return sum(stored.nbytes for stored in group)


def tiny_weights(weights: Group) -> Group:
    """The smallest weights, such as routers, while they add up to a thousandth of all. Decoding them would
    cost more time than their memory is worth. Weights of one size go together."""
    room = size_of(weights) // _TINY_SHARE
    tiny: Group = []
    for _, equals in groupby(sorted(weights, key=lambda stored: stored.nbytes), lambda stored: stored.nbytes):
        more = [*tiny, *equals]
        if size_of(more) > room:
            break
        tiny = more
    return tiny


def least_group_size(weights: Group) -> int:
    """An embedding and a head can dwarf all other weights, so those two do not size the buffers."""
    return min(sorted(stored.nbytes for stored in weights)[-3:], default=0)


def usual_group_size(weights: Group, stacks: Group) -> int:
    """Stacked experts need no buffer and save less than other weights, so they count a quarter."""
    stacked = set(stacks)
    others = [stored for stored in weights if stored not in stacked]
    share = (size_of(others) + size_of(stacks) // 4) // _GROUP_SHARE
    return max(least_group_size(others), min(share, _MAX_GROUP))


def usual_slice_len(weights: Group) -> int:
    """The most bytes of a tiled weight to decode for one product."""
    return max(8 << 20, min(size_of(weights) // _GROUP_SHARE, 256 << 20))


def groups_of(model: Module, weights: Group, limit: int) -> list[Group]:
    """Whole modules where they fit, joined with their neighbours. A weight over the limit is alone."""
    left = set(weights)

    def parts(module: Module) -> list[Group]:
        found: list[Group] = []
        for weight in parameters_of(module).values():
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
    return divide_up(size, _PAGE) * _PAGE


class Cost(NamedTuple):
    """A group's bytes in each form."""

    kind: Kind
    raw: int
    rans: int
    tiles: int = 0
    # The most that is decoded at once when it is in tiles.
    tiles_buffer: int = 0


class Costs(NamedTuple):
    groups: Sequence[Cost]
    # The bytes of the model's other tensors.
    rest: int
    # The largest group that is decoded into a ring. A larger one gets memory of its own for each use.
    limit: int

    def on_gpu(self, homes: Sequence[Home]) -> int:
        """The most that weights and buffers take at once."""
        held = tiles = ring = staging = passing = 0
        for cost, home in zip(self.groups, homes, strict=True):
            if home == "raw":
                held += _pages(cost.raw)
            elif home in ("tiles", "host tiles"):
                tiles += cost.tiles if home == "tiles" else 0
                passing = max(passing, cost.tiles_buffer)
            else:
                held += _pages(cost.rans) if home == "rans" else 0
                if cost.raw > self.limit:
                    passing = max(passing, cost.raw)
                else:
                    ring = max(ring, cost.raw)
                    staging = max(staging, cost.rans if home == "host rans" else 0)
        slabs = tiles + divide_up(tiles, MAX_SLAB) * _PAGE
        return self.rest + held + slabs + 2 * _pages(ring + staging) + _pages(passing)

    def homes_in(self, plan: Plan) -> list[Home]:
        return [plan[cost.kind] for cost in self.groups]

    def smallest(self, plans: Sequence[Plan]) -> list[Home]:
        return min(map(self.homes_in, plans), key=self.on_gpu)

    def best_homes(self, plans: Sequence[Plan], budget: int) -> list[Home]:
        """The first plan that fits, with as many groups as fit taken from the plan before. If none fits, the
        smallest."""
        faster = self.homes_in(plans[0])
        for homes in map(self.homes_in, plans):
            if self.on_gpu(homes) <= budget:
                break
            faster = homes
        else:
            return self.smallest(plans)
        # In this order, the groups that stay are spread among those that stream, so the bus never idles.
        for group in sorted(range(len(homes)), key=lambda group: f"{group:032b}"[::-1]):
            trial = [*homes[:group], faster[group], *homes[group + 1 :]]
            if self.on_gpu(trial) <= budget:
                homes = trial
        return self._with_few_dense_weights_raw(homes, budget)

    def _with_few_dense_weights_raw(self, homes: list[Home], budget: int) -> list[Home]:
        """In a mixture of experts, the other weights' buffers take back most of what compressing them saves,
        and decoding them slows every step. So they stay raw if that costs under a hundredth of the model."""
        size = sum(cost.raw for cost in self.groups)
        if sum(cost.raw for cost in self.groups if cost.kind == "sparse") < 0.9 * size:
            return homes
        trial: list[Home] = ["raw" if home == "rans" else home for home in homes]
        return trial if self.on_gpu(trial) <= min(budget, self.on_gpu(homes) + size // 100) else homes
