"""Moving compressed weights to where they will live, and giving them buffers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
from torch.nn import Module

from .._core.errors import warn
from .._native import Bundle, Kernels, Packed
from .linear import Linear
from .packing import holders_of, parameter_of, replace
from .planning import Costs, Group, Home, groups_of, size_of, usual_group_size
from .rings import CpuRing, GpuRing, offsets
from .settings import Settings
from .stored import Stored
from .weight import CompressedWeight

# Copying and pinning are bound by one core each.
_THREADS = 8


@torch.inference_mode(False)
def place(model: Module, settings: Settings) -> None:
    found = (weight.stored for weight in model.parameters() if isinstance(weight, CompressedWeight))
    weights = [stored for stored in dict.fromkeys(found) if stored and not stored.is_placed]
    if not weights:
        warn(None, None, "the model has no weight that is large enough and not yet compressed")
        _move_the_rest(model, settings.device)
        return
    limit = settings.group_size or usual_group_size(weights)
    groups = groups_of(model, weights, limit)
    if settings.mode == "cpu":
        _move_the_rest(model, settings.device)
        _place_on_cpu([group for group in groups if size_of(group) <= limit])
    else:
        _place_for_gpu(model, groups, limit, settings)
    for stored in weights:
        stored.is_placed = True


def _packed(group: Group) -> list[Packed]:
    return [stored.source for stored in group if isinstance(stored.source, Packed)]


def _the_rest(model: Module) -> list[torch.Tensor]:
    tensors = chain(model.parameters(), model.buffers())
    return [tensor for tensor in tensors if not isinstance(tensor, CompressedWeight)]


def _move_the_rest(model: Module, device: torch.device) -> None:
    if any(tensor.device != device for tensor in _the_rest(model)):
        model.to(device)


def _place_on_cpu(groups: list[Group]) -> None:
    if groups:
        ring = CpuRing(groups, [_packed(group) for group in groups])
        for number, group in enumerate(groups):
            for stored, offset in zip(group, offsets(group), strict=False):
                stored.join(ring, number, offset)


def _place_for_gpu(model: Module, groups: list[Group], limit: int, settings: Settings) -> None:
    def costs() -> Costs:
        packed = [Bundle.measure(_packed(group)) for group in groups]
        rest = sum(tensor.nbytes for tensor in _the_rest(model))
        return Costs([size_of(group) for group in groups], packed, rest, limit)

    def shortage(needed: int, there_is: str) -> MemoryError:
        way_out = "; resident='host' needs less" if settings.mode == "gpu" else ""
        return MemoryError(
            f"the weights and their buffers need {needed} bytes of GPU memory, and {there_is}{way_out}"
        )

    homes: list[Home] = ["gpu" if settings.mode == "gpu" else "host"] * len(groups)
    if settings.gpu_budget is not None:
        known = costs()
        homes = known.best_homes(settings.gpu_budget, may_stream=settings.mode == "host")
        if known.on_gpu(homes) > settings.gpu_budget:
            raise shortage(known.on_gpu(homes), f"gpu_budget is {settings.gpu_budget}")
    # The raw weights' memory is in PyTorch's cache, where the driver cannot reach it.
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(settings.device)[0]
    try:
        _move_the_rest(model, settings.device)
        return _settle(model, list(zip(groups, homes, strict=True)), limit, settings)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        # Leaving this block drops the traceback, and with it all that was allocated.
        pass
    torch.cuda.empty_cache()
    raise shortage(costs().on_gpu(homes), f"{free} are free")


def _settle(model: Module, plan: Sequence[tuple[Group, Home]], limit: int, settings: Settings) -> None:
    """Changes nothing until all is allocated."""
    raw = {
        stored: stored.arrange(stored.decode()) for group, home in plan if home == "raw" for stored in group
    }
    kept = [(group, home) for group, home in plan if home != "raw"]
    kernels = Kernels(settings.device.index, settings.fused)
    with ThreadPoolExecutor(_THREADS) as pool:
        # Unlike `map`, this leaves no cycle through an exception, which would hold the memory.
        jobs = [pool.submit(kernels.bundle, _packed(group), home == "host") for group, home in kept]
    try:
        bundles = [job.result() for job in jobs]
    finally:
        jobs.clear()
    shared = [
        pair for pair in zip((group for group, _ in kept), bundles, strict=True) if size_of(pair[0]) <= limit
    ]
    if shared:
        size = max(offsets(group)[-1] for group, _ in shared)
        ring = GpuRing([bundle for _, bundle in shared], size, settings.device)
        for number, (group, bundle) in enumerate(shared):
            for stored, offset in zip(group, bundle.offsets(), strict=True):
                stored.join(ring, number, offset)
    for (group, home), bundle in zip(kept, bundles, strict=True):
        for member, stored in enumerate(group):
            stored.source = bundle, member
            if home == "gpu" and _is_bf16_matrix(stored):
                stored.scratch_len = bundle.scratch_len(member, stored.shape[1])
    for holders in holders_of(model):
        weight: torch.Tensor = parameter_of(holders)
        if isinstance(weight, CompressedWeight) and weight.stored and weight.stored in raw:
            replace(holders, raw[weight.stored])
        elif isinstance(weight, CompressedWeight) and weight.stored and weight.stored.scratch_len:
            for module, _ in holders:
                if isinstance(module, Linear):
                    module.is_fused = True
    if settings.fused and not any(stored.scratch_len for group, _ in kept for stored in group):
        warn(None, None, "the fused kernel can take none of the weights, so they are decoded first")


def _is_bf16_matrix(stored: Stored) -> bool:
    return stored.dtype is torch.bfloat16 and len(stored.shape) == 2 and stored.stride == (stored.shape[1], 1)
