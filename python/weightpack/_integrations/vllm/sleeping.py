"""Sleep mode for a model in tiles."""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..._resident.rewritable import tiles_in
from .. import hooks
from .mapping import Mapping, map_again, mapping_of

_WORKER, _ALLOCATOR = "vllm.v1.worker.gpu_worker", "vllm.device_allocator.cumem"


class _Backup(NamedTuple):
    """A piece of an allocation, and its copy."""

    memory: torch.Tensor
    pinned: torch.Tensor


class _Sleeper(NamedTuple):
    """A sleeping allocation. It has no backups if its contents have been discarded."""

    mapping: Mapping
    backups: list[_Backup]


# By their addresses on the GPU.
_sleepers: dict[int, _Sleeper] = {}


@cache
def prepare_for_sleep() -> None:
    if hasattr(getattr(sys.modules.get(_WORKER), "Worker", None), "_get_sleep_parameters"):
        hooks.install({_WORKER: {"Worker._get_sleep_parameters": _with_memory_of_tiles}})
    allocator = getattr(sys.modules.get(_ALLOCATOR), "CuMemAllocator", None)
    # Older vLLM pins a power of two for each allocation, so tiles could take more than raw weights.
    if allocator is not None and not hasattr(allocator, "_create_cpu_backup"):
        wrappers = {"CuMemAllocator.sleep": _with_exact_backups, "CuMemAllocator.wake_up": _from_backups}
        hooks.install({_ALLOCATOR: dict(wrappers)})
    # Newer vLLM asks the driver what has been consumed, which is right as it is.
    if allocator is not None and _WORKER in sys.modules:
        from vllm.utils.mem_utils import MemoryProfilingResult

        if not hasattr(MemoryProfilingResult, "total_consumed"):
            hooks.install({_WORKER: {"Worker.determine_available_memory": _without_freed_blocks}})


def _with_memory_of_tiles(real: Any) -> Any:
    """Before a deep sleep, newer vLLM asks each parameter for the memory that it may discard."""

    def find(*arguments: Any) -> dict[str, Any]:
        found = real(*arguments).items()
        return {name: tiles.memory if (tiles := tiles_in(weight)) else weight for name, weight in found}

    return find


def _without_freed_blocks(real: Any) -> Any:
    """vLLM unmaps the blocks of its pool that held raw weights, but PyTorch goes on counting them. vLLM's
    profile then takes them for spare memory, and would give the KV cache more than the user allows."""

    def determine(worker: Any) -> Any:
        available = real(worker)
        allocator = sys.modules[_ALLOCATOR].CuMemAllocator.instance
        if allocator is None or worker.cache_config.kv_cache_memory_bytes:
            return available
        pools = allocator.allocator_and_pools.get("weights", [])
        # Some versions keep one pool for a tag, and others a list.
        for pool, _ in [pools] if isinstance(pools, tuple) else pools:
            freed = (block for block in pool.snapshot() if block["address"] not in allocator.pointer_to_data)
            available -= sum(block["total_size"] for block in freed)
        return available

    return determine


def _memory_of(handle: Any) -> torch.Tensor:
    _, size, address, _ = handle
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def _powers_of_two(size: int) -> list[int]:
    """They add up to `size`. PyTorch pins just as much as is asked for only in such sizes."""
    return [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]


def _back_up(memory: torch.Tensor) -> _Backup:
    pinned = torch.empty_like(memory, device="cpu", pin_memory=True)
    return _Backup(memory, pinned.copy_(memory, non_blocking=True))


def _with_exact_backups(real: Any) -> Any:
    def sleep(allocator: Any, offload_tags: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(offload_tags, tuple):
            return real(allocator, offload_tags, *arguments, **options)
        others = tuple(tag for tag in offload_tags if tag != "weights")
        for address, allocation in allocator.pointer_to_data.items():
            if allocation.is_asleep or allocation.tag in others:
                continue
            backups: list[_Backup] = []
            if allocation.tag in offload_tags:
                memory = _memory_of(allocation.handle)
                backups += map(_back_up, memory.split(_powers_of_two(len(memory))))
            _sleepers[address] = _Sleeper(mapping_of(allocation.handle), backups)
        torch.cuda.synchronize()
        if "weights" in offload_tags:
            size = sum(len(backup.pinned) for sleeper in _sleepers.values() for backup in sleeper.backups)
            message = (
                "weightpack: the weights wait in %.2f GiB of host memory. vLLM counts them as discarded."
            )
            sys.modules[_ALLOCATOR].logger.info(message, size / 2**30)
        return real(allocator, others, *arguments, **options)

    return sleep


def _from_backups(real: Any) -> Any:
    def wake_up(allocator: Any, tags: list[str] | None = None) -> Any:
        """The copies run while the later allocations, and then the KV cache, are being mapped."""
        allocations = allocator.pointer_to_data
        try:
            for address, sleeper in sorted(_sleepers.items(), key=lambda item: not item[1].backups):
                allocation = allocations.get(address)
                if allocation is not None and allocation.is_asleep:
                    if tags is not None and allocation.tag not in tags:
                        continue
                    map_again(sleeper.mapping)
                    allocation.is_asleep = False
                    for backup in sleeper.backups:
                        backup.memory.copy_(backup.pinned, non_blocking=True)
                del _sleepers[address]
            # vLLM would map these again.
            awake = {address: kept for address, kept in allocations.items() if not kept.is_asleep}
            for address in awake:
                del allocations[address]
            try:
                return real(allocator, tags)
            finally:
                allocations.update(awake)
        finally:
            torch.cuda.synchronize()

    return wake_up
