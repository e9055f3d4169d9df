"""Moving compressed weights to where they will live, and giving them buffers."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch.nn import Module

from .._core.errors import warn
from .._native import Packed, Placer, ResidentGroup, ResidentTensor
from . import planning
from .memory import allocate, free_memory
from .packing import holders_of, parameter_of, replace
from .planning import Cost, Costs, Group, Home, Kind, groups_of, size_of, usual_group_size
from .rings import CpuRing, GpuRing, offsets
from .settings import Settings
from .stored import Stored
from .tiles import Tiles
from .tiling import Candidate, candidates_of, make_tiles
from .weight import CompressedWeight

# Copying and pinning are bound by one core each.
_THREADS = 8
# The most free memory that is kept for activations rather than spent on tiles.
_MAX_RESERVE = 2 << 30
_TILED_HOMES: tuple[Home, ...] = ("tiles", "host tiles")


@torch.inference_mode(False)
def place(model: Module, settings: Settings) -> None:
    found = (weight.stored for weight in model.parameters() if isinstance(weight, CompressedWeight))
    weights = [stored for stored in dict.fromkeys(found) if stored and not stored.is_placed]
    if not weights:
        warn(None, None, "the model has no weight that is large enough and not yet compressed")
        _move_the_rest(model, settings.device)
        return
    if settings.mode == "cpu":
        _move_the_rest(model, settings.device)
        _place_on_cpu(model, weights, settings.group_size or usual_group_size(weights, stacks=[]))
    else:
        _GpuPlacement(model, weights, settings).run()
    for stored in weights:
        stored.is_placed = True
    if settings.fused and not any(isinstance(s.source, Tiles) and s.source.tiling.is_fused for s in weights):
        warn(
            None, None, "no product is fused: that needs lossless bf16 matrices, and room for them on the GPU"
        )


def _the_rest(model: Module) -> list[torch.Tensor]:
    tensors = chain(model.parameters(), model.buffers())
    return [tensor for tensor in tensors if not isinstance(tensor, CompressedWeight)]


def _move_the_rest(model: Module, device: torch.device) -> None:
    if any(tensor.device != device for tensor in _the_rest(model)):
        model.to(device)


def _place_on_cpu(model: Module, weights: Group, limit: int) -> None:
    groups = [group for group in groups_of(model, weights, limit) if size_of(group) <= limit]
    if groups:
        ring = CpuRing(groups)
        for number, group in enumerate(groups):
            for stored, offset in zip(group, offsets(group), strict=False):
                stored.join(ring, number, offset)


def _packed(group: Group) -> list[Packed]:
    return [stored.packed for stored in group]


class _Choice(NamedTuple):
    """Each group and its home."""

    groups: list[Group]
    homes: list[Home]

    def weights_in(self, home: Home) -> Group:
        pairs = zip(self.groups, self.homes, strict=True)
        return [stored for group, found in pairs if found == home for stored in group]


class _GpuPlacement:
    """It changes no weight until all the memory is allocated, so the model still works after a failure."""

    def __init__(self, model: Module, weights: Group, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._device = settings.device
        self._plans = planning.plans_for(settings.mode, settings.fused, settings.gpu_budget is not None)
        self._rans_lens: dict[tuple[Stored, ...], int] = {}
        self._all_weights = weights
        self._set_apart(planning.tiny_weights(weights))

    def _set_apart(self, tiny: Group) -> None:
        """Sets apart the weights that are to stay raw, and sizes the buffers for the others."""
        self._tiny = tiny
        stay_raw = set(tiny)
        self._weights = [stored for stored in self._all_weights if stored not in stay_raw]
        self._candidates = candidates_of(self._model, self._weights, self._settings.fused)
        stacks = [stored for stored in self._candidates if len(stored.shape) == 3]
        self._limit = self._settings.group_size or usual_group_size(self._weights, stacks)
        self._slice_len = self._settings.group_size or planning.usual_slice_len(self._weights)

    def run(self) -> None:
        gpu_budget = self._settings.gpu_budget
        free = free_memory(self._device)
        room = free + sum(tensor.nbytes for tensor in _the_rest(self._model) if tensor.device == self._device)
        if self._least_needed() > min(room, gpu_budget or room):
            self._set_apart(tiny=[])
        needed = self._least_needed()
        budget = room - min(_MAX_RESERVE, max(0, room - needed) // 2)
        if gpu_budget is not None:
            budget = min(room, gpu_budget)

        # Making tiles takes memory of its own, and PyTorch may be limited to less than is free.
        failure = self._attempt(budget)
        if failure is not None and self._choose(0) != self._choose(budget):
            failure = self._attempt(0)
        if failure is not None and self._candidates:
            self._candidates = {}
            if gpu_budget is None or self._least_needed() <= gpu_budget:
                failure = self._attempt(0)
        if isinstance(failure, MemoryError) and needed <= room:
            # What ran out may be the host's memory.
            raise failure
        if failure is not None:
            raise self._shortage(needed, f"{free} are free")

    def _shortage(self, needed: int, there_is: str) -> MemoryError:
        way_out = "; resident='host' needs less" if self._settings.mode == "gpu" else ""
        return MemoryError(
            f"the weights and their buffers need {needed} bytes of GPU memory, and {there_is}{way_out}"
        )

    def _attempt(self, budget: int) -> Exception | None:
        """Places the weights, or returns the error that says that memory ran out."""
        gpu_budget = self._settings.gpu_budget
        while True:
            if gpu_budget is not None and (needed := self._least_needed()) > gpu_budget:
                raise self._shortage(needed, f"gpu_budget is {gpu_budget}")
            try:
                if self._place_within(budget):
                    return None
                failure = None
            except (MemoryError, torch.cuda.OutOfMemoryError) as error:
                # The error's own traceback would keep alive all that was allocated.
                failure = type(error)(str(error))
            torch.cuda.empty_cache()
            if failure is not None:
                return failure

    def _place_within(self, budget: int) -> bool:
        """Returns false if the tiles' real sizes call for another choice."""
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
        return True

    def _least_needed(self) -> int:
        _, costs = self._costs()
        return costs.on_gpu(costs.smallest(self._plans))

    def _choose(self, budget: int) -> _Choice:
        groups, costs = self._costs()
        return _Choice(groups, costs.best_homes(self._plans, budget))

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
        key = tuple(group)
        if key not in self._rans_lens:
            self._rans_lens[key] = Placer.rans_len(_packed(group))
        cost = Cost(self._kind_of(group[0]), size_of(group), self._rans_lens[key])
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

        for group, placed in in_rans:
            for stored, tensor in zip(group, placed.tensors(), strict=True):
                stored.source = tensor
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


def _place_in_rans(
    placer: Placer, choice: _Choice, device: torch.device
) -> list[tuple[Group, ResidentGroup]]:
    def place_group(group: Group, home: Home) -> tuple[Group, ResidentGroup]:
        return group, placer.place(_packed(group), home == "host rans", partial(allocate, device))

    pairs = zip(choice.groups, choice.homes, strict=True)
    with ThreadPoolExecutor(_THREADS) as pool:
        jobs = [
            pool.submit(place_group, group, home) for group, home in pairs if home in ("rans", "host rans")
        ]
    try:
        # A loop's variable would make a cycle through a job's exception, which would hold the memory.
        return list(map(Future.result, jobs))
    finally:
        jobs.clear()
