"""Moving compressed weights to where they will live, and giving them buffers."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch.nn import Module

from .._core.errors import warn
from .._native import Packed, Placer, ResidentGroup, ResidentTensor
from . import planning
from .memory import allocate, free_memory
from .packing import Packer, holders_of, parameter_of, replace
from .planning import MAX_SLAB, Cost, Costs, Group, Home, Kind, groups_of, size_of, usual_group_size
from .rings import CpuRing, GpuRing, offsets
from .settings import Settings
from .stored import Stored
from .tiles import Tiles
from .tiling import Candidate, candidates_of, make_tiles
from .weight import CompressedWeight

# Copying and pinning are bound by one core each.
THREADS = 8
# The most free memory that is kept for activations rather than spent on tiles.
_MAX_RESERVE = 2 << 30
_TILED_HOMES: tuple[Home, ...] = ("tiles", "host tiles")


@torch.inference_mode(False)
def place(models: Sequence[Module], settings: Settings) -> None:
    """Places the weights that have no home yet, and moves the rest of each model to the device. The models
    share the memory, and the earlier ones have the first call on what is spare."""
    claimed: set[Stored] = set()
    parts = []
    for model in models:
        parts.append((model, [stored for stored in unplaced(model) if stored not in claimed]))
        claimed.update(parts[-1][1])
    if not claimed:
        warn(None, None, "the model has no weight that is large enough and not yet compressed")
    if settings.mode == "cpu" or not claimed:
        for model, weights in parts:
            _move_the_rest(model, settings.device)
            _place_on_cpu(model, weights, settings)
    else:
        _place_on_gpu([_GpuPlacement(model, weights, settings) for model, weights in parts], settings)
    for stored in claimed:
        stored.asked = stored.settings
    is_fused = any(isinstance(s.source, Tiles) and s.source.tiling.is_fused for s in claimed)
    if settings.fused and claimed and not is_fused:
        warn(
            None, None, "no product is fused: that needs lossless bf16 matrices, and room for them on the GPU"
        )


@torch.inference_mode(False)
def place_again(model: Module) -> None:
    """Places the weights that were lifted, each as its `settings` say. It moves no other tensor."""
    by_settings: dict[Settings, Group] = {}
    for stored in unplaced(model):
        if stored.settings is not None:
            by_settings.setdefault(stored.settings, []).append(stored)
    for settings, weights in by_settings.items():
        if settings.mode == "cpu":
            _place_on_cpu(model, weights, settings)
        else:
            _place_on_gpu([_GpuPlacement(model, weights, settings, is_first=False)], settings)


def unplaced(model: Module) -> Group:
    found = (weight.stored for weight in model.parameters() if isinstance(weight, CompressedWeight))
    return [stored for stored in dict.fromkeys(found) if stored and not stored.is_placed]


def _place_on_gpu(placements: list["_GpuPlacement"], settings: Settings) -> None:
    left = settings.gpu_budget
    try:
        if left is not None and len(placements) > 1:
            needed = sum(placement.least_needed() for placement in placements)
            if needed > left:
                raise _shortage(settings, needed, f"gpu_budget is {left}")
        for number, placement in enumerate(placements):
            later = placements[number + 1 :]
            needed_later = sum(other.least_needed() for other in later)
            reserved = max(0, needed_later - sum(other.held() for other in later))
            used = placement.run(None if left is None else left - needed_later, reserved)
            left = None if left is None else left - used
    except MemoryError:
        for placement in placements:
            placement.retreat()
        raise


def _shortage(settings: Settings, needed: int, there_is: str) -> MemoryError:
    way_out = "; resident='host' needs less" if settings.mode == "gpu" else ""
    return MemoryError(
        f"the weights and their buffers need {needed} bytes of GPU memory, and {there_is}{way_out}"
    )


def _the_rest(model: Module) -> list[torch.Tensor]:
    tensors = chain(model.parameters(), model.buffers())
    return [tensor for tensor in tensors if not isinstance(tensor, CompressedWeight)]


def _move_the_rest(model: Module, device: torch.device) -> None:
    if any(tensor.device != device for tensor in _the_rest(model)):
        model.to(device)


def _place_on_cpu(model: Module, weights: Group, settings: Settings) -> None:
    limit = settings.group_size or usual_group_size(weights, stacks=[])
    groups = [group for group in groups_of(model, weights, limit) if size_of(group) <= limit]
    if groups:
        ring = CpuRing(groups)
        for number, group in enumerate(groups):
            for stored, offset in zip(group, offsets(group), strict=False):
                stored.join(ring, number, offset)
    for stored in weights:
        stored.is_placed, stored.settings = True, settings


class _Choice(NamedTuple):
    """Each group and its home, and the GPU memory that they take."""

    groups: list[Group]
    homes: list[Home]
    on_gpu: int

    def weights_in(self, home: Home) -> Group:
        pairs = zip(self.groups, self.homes, strict=True)
        return [stored for group, found in pairs if found == home for stored in group]


class _GpuPlacement:
    """Each weight works at every point on the way. It lets go of its bytes once they are in their home, and
    after a failure all go back to ordinary memory."""

    def __init__(self, model: Module, weights: Group, settings: Settings, is_first: bool = True) -> None:
        """Only a model's first placement moves its other tensors, and leaves tiny weights raw."""
        self._model = model
        self._settings = settings
        self._device = settings.device
        self._is_first = is_first
        self._plans = planning.plans_for(settings.mode, settings.fused, settings.gpu_budget is not None)
        with ThreadPoolExecutor(THREADS) as pool:
            lens = pool.map(lambda stored: Placer.rans_len([stored.packed]), weights)
            self._rans_lens = dict(zip(weights, lens, strict=True))
        self._all_weights = weights
        self._used = 0
        self._set_apart(planning.tiny_weights(weights) if is_first else [])

    def _set_apart(self, tiny: Group) -> None:
        """Sets apart the weights that are to stay raw, and sizes the buffers for the others."""
        self._tiny = tiny
        stay_raw = set(tiny)
        self._weights = [stored for stored in self._all_weights if stored not in stay_raw]
        self._candidates = candidates_of(self._model, self._weights, self._settings.fused)
        stacks = [stored for stored in self._candidates if len(stored.shape) == 3]
        self._limit = self._settings.group_size or usual_group_size(self._weights, stacks)
        self._slice_len = self._settings.group_size or planning.usual_slice_len(self._weights)

    def held(self) -> int:
        """The GPU memory that the model has already."""
        rest = sum(tensor.nbytes for tensor in _the_rest(self._model) if tensor.device == self._device)
        return rest + self._staged_len()

    def _staged_len(self) -> int:
        return sum(stored.staged_len for stored in self._all_weights)

    def retreat(self) -> None:
        """Moves the bytes of all that are not placed to ordinary memory."""
        packer = Packer(self._device)
        waiting = [stored for stored in self._all_weights if not stored.is_placed]
        # Tiles must be decoded, in the room that the others leave. Without that room they work as they are.
        for stored in sorted(waiting, key=lambda stored: isinstance(stored.source, Tiles)):
            with suppress(torch.cuda.OutOfMemoryError):
                stored.source = packer.fetch(stored)
        torch.cuda.empty_cache()

    def run(self, gpu_budget: int | None, reserved: int) -> int:
        """Leaves `reserved` bytes of the free memory to other models, and returns the bytes that it takes."""
        if gpu_budget is not None and not self._is_first:
            # An adapter or a cast may have made the model larger since it was given its budget.
            gpu_budget = max(gpu_budget, self.least_needed())
        self._settings = self._settings._replace(gpu_budget=gpu_budget)
        free = free_memory(self._device)
        room = free - reserved + self.held()
        if self.least_needed() > min(room, gpu_budget or room):
            self._set_apart(tiny=[])
        needed = self.least_needed()
        budget = room - min(_MAX_RESERVE, max(0, room - needed) // 2)
        if gpu_budget is not None:
            budget = min(room, gpu_budget)
        if self._staged_len():
            if self._has_room_to_tile(budget, room) and self._attempt(budget) is None:
                return self._used
            self.retreat()

        # Making tiles takes memory of its own, and PyTorch may be limited to less than is free.
        failure = self._attempt(budget)
        if failure is not None and self._choose(0) != self._choose(budget):
            failure = self._attempt(0)
        if failure is not None and self._candidates:
            self._candidates = {}
            if gpu_budget is None or self.least_needed() <= gpu_budget:
                failure = self._attempt(0)
        if isinstance(failure, MemoryError) and needed <= room:
            # What ran out may be the host's memory.
            raise failure
        if failure is not None:
            raise _shortage(self._settings, needed + reserved, f"{free} are free")
        return self._used

    def _has_room_to_tile(self, budget: int, room: int) -> bool:
        """Whether tiles can surely be made beside staged weights. A full GPU cannot take them back."""
        choice = self._choose(budget)
        tiled = [stored.nbytes for home in _TILED_HOMES for stored in choice.weights_in(home)]
        return not tiled or max(choice.on_gpu, self.held()) + 4 * max(tiled) + 2 * MAX_SLAB <= room

    def _attempt(self, budget: int) -> Exception | None:
        """Places the weights, or returns the error that says that memory ran out."""
        gpu_budget = self._settings.gpu_budget
        while True:
            if gpu_budget is not None and (needed := self.least_needed()) > gpu_budget:
                raise _shortage(self._settings, needed, f"gpu_budget is {gpu_budget}")
            try:
                if self._place_within(budget):
                    return None
                failure = None
            except (MemoryError, torch.cuda.OutOfMemoryError) as error:
                # The error's own traceback would keep alive all that was allocated.
                failure = type(error)(str(error))
            torch.cuda.empty_cache()
            if failure is not None:
                self.retreat()
                return failure

    def _place_within(self, budget: int) -> bool:
        """Returns false if the tiles' real sizes call for another choice."""
        if self._is_first:
            _move_the_rest(self._model, self._device)
        placer = Placer(self._device.index)
        planned = self._choose(budget)
        tiles: dict[Stored, ResidentTensor] = {}
        for home in _TILED_HOMES:
            candidates = [self._candidates[stored] for stored in planned.weights_in(home)]
            tiles |= make_tiles(placer, candidates, on_host=home == "host tiles")
        choice = self._choose(budget)
        for home in _TILED_HOMES:
            if set(choice.weights_in(home)) != tiles.keys() & planned.weights_in(home):
                return False
        self._settle(placer, choice, tiles)
        self._used = choice.on_gpu
        return True

    def least_needed(self) -> int:
        _, costs = self._costs()
        return costs.on_gpu(costs.smallest(self._plans))

    def _choose(self, budget: int) -> _Choice:
        groups, costs = self._costs()
        homes = costs.best_homes(self._plans, budget)
        return _Choice(groups, homes, costs.on_gpu(homes))

    def _kind_of(self, stored: Stored) -> Kind:
        candidate = self._candidates.get(stored)
        if candidate is None or candidate.tiled_len is None:
            return "dense"
        if candidate.is_sparse:
            return "sparse"
        return "fused" if stored.nbytes <= self._limit else "large"

    def _costs(self) -> tuple[list[Group], Costs]:
        """Groups of weights of one kind, in the model's order."""
        groups = [[stored] for stored in self._weights if self._kind_of(stored) in ("sparse", "large")]
        for kind in "dense", "fused":
            alike = [stored for stored in self._weights if self._kind_of(stored) == kind]
            groups += groups_of(self._model, alike, self._limit)
        positions = {stored: position for position, stored in enumerate(self._weights)}
        groups.sort(key=lambda group: positions[group[0]])
        rest = sum(tensor.nbytes for tensor in _the_rest(self._model)) + size_of(self._tiny)
        return groups, Costs([self._cost(group) for group in groups], rest, self._limit)

    def _cost(self, group: Group) -> Cost:
        cost = Cost(self._kind_of(group[0]), size_of(group), sum(self._rans_lens[stored] for stored in group))
        if cost.kind == "dense":
            return cost
        candidates = [self._candidates[stored] for stored in group]
        return cost._replace(
            tiles=sum(candidate.tiled_len or 0 for candidate in candidates),
            tiles_buffer=max(self._tiles_buffer(candidate) for candidate in candidates),
        )

    def _tiles_buffer(self, candidate: Candidate) -> int:
        stored = candidate.stored
        if not candidate.is_multiplied:
            return 0
        if len(stored.shape) == 3:
            return min(stored.nbytes, self._slice_len + 2 * stored.nbytes // stored.shape[0])
        is_always_fused = self._settings.fused and self._settings.mode == "gpu"
        return min(stored.nbytes, self._slice_len) if is_always_fused else stored.nbytes

    def _settle(self, placer: Placer, choice: _Choice, tiles: dict[Stored, ResidentTensor]) -> None:
        raw = {stored: stored.arrange(stored.decode()) for stored in self._tiny + choice.weights_in("raw")}
        in_rans = _place_in_rans(placer, choice, self._device)
        in_ring = [(group, placed) for group, placed in in_rans if size_of(group) <= self._limit]
        ring = GpuRing([placed for _, placed in in_ring], self._device) if in_ring else None
        tilings = {
            stored: self._candidates[stored].tiling(is_fused=self._settings.fused and not tensor.on_host)
            for stored, tensor in tiles.items()
        }
        numbers = torch.arange(
            max((tiling.shape[0] for tiling in tilings.values()), default=0), device=self._device
        )
        # Any stream may read what was made here.
        torch.cuda.current_stream(self._device).synchronize()

        for number, (group, placed) in enumerate(in_ring):
            assert ring is not None
            for stored, offset in zip(group, placed.offsets(), strict=True):
                stored.join(ring, number, offset)
        for stored, tensor in tiles.items():
            stored.source = Tiles(tensor, tilings[stored], numbers, self._slice_len)
        for holders in holders_of(self._model):
            weight: torch.Tensor = parameter_of(holders)
            if isinstance(weight, CompressedWeight) and weight.stored is not None:
                if weight.stored in raw:
                    replace(holders, raw[weight.stored])
                elif weight.stored in tilings:
                    weight.use_tiles(tilings[weight.stored])
        for stored in self._all_weights:
            stored.is_placed, stored.settings = True, self._settings


def _place_in_rans(
    placer: Placer, choice: _Choice, device: torch.device
) -> list[tuple[Group, ResidentGroup]]:
    def place_group(group: Group, home: Home) -> tuple[Group, ResidentGroup]:
        packed = [s.source if isinstance(s.source, Packed) else Packer(device).fetch(s) for s in group]
        placed = placer.place(packed, home == "host rans", partial(allocate, device))
        for stored, tensor in zip(group, placed.tensors(), strict=True):
            stored.source = tensor
        return group, placed

    pairs = zip(choice.groups, choice.homes, strict=True)
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [
            pool.submit(place_group, group, home) for group, home in pairs if home in ("rans", "host rans")
        ]
    try:
        # A loop's variable would make a cycle through a job's exception, which would hold the memory.
        return list(map(Future.result, jobs))
    finally:
        jobs.clear()
