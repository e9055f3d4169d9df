"""Sleep mode for a model in tiles."""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..._resident.rewritable import tiles_in
from .. import hooks

_WORKER, _ALLOCATOR = "vllm.v1.worker.gpu_worker", "vllm.device_allocator.cumem"


class _Backup(NamedTuple):
    """A piece of an allocation. Some of vLLM's own buffers are large and all zeros, and need no copy."""

    memory: torch.Tensor
    pinned: torch.Tensor | None


# The pieces of each sleeping allocation, by its address on the GPU.
_backups: dict[int, list[_Backup]] = {}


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
    if not memory.view(torch.int64).any():
        return _Backup(memory, None)
    return _Backup(
        memory, torch.empty_like(memory, device="cpu", pin_memory=True).copy_(memory, non_blocking=True)
    )


def _restore(backup: _Backup) -> None:
    if backup.pinned is None:
        backup.memory.zero_()
    else:
        backup.memory.copy_(backup.pinned, non_blocking=True)


def _with_exact_backups(real: Any) -> Any:
    def sleep(allocator: Any, offload_tags: Any = None, *arguments: Any, **options: Any) -> Any:
        if isinstance(offload_tags, tuple) and "weights" in offload_tags:
            offload_tags = tuple(tag for tag in offload_tags if tag != "weights")
            for address, allocation in allocator.pointer_to_data.items():
                if allocation.tag == "weights" and not allocation.is_asleep:
                    memory = _memory_of(allocation.handle)
                    _backups[address] = list(map(_back_up, memory.split(_powers_of_two(len(memory)))))
            torch.cuda.synchronize()
            size = sum(
                len(pinned) for pieces in _backups.values() for _, pinned in pieces if pinned is not None
            )
            message = (
                "weightpack: the weights wait in %.2f GiB of host memory. vLLM counts them as discarded."
            )
            sys.modules[_ALLOCATOR].logger.info(message, size / 2**30)
        return real(allocator, offload_tags, *arguments, **options)

    return sleep


def _from_backups(real: Any) -> Any:
    def wake_up(allocator: Any, tags: list[str] | None = None) -> Any:
        """The copies run while the later allocations, and then the KV cache, are being mapped."""
        allocations, woken = allocator.pointer_to_data, {}
        try:
            for address in list(_backups) if tags is None or "weights" in tags else []:
                if (allocation := allocations.get(address)) is not None and allocation.is_asleep:
                    sys.modules[_ALLOCATOR].create_and_map(allocation.handle)
                    allocation.is_asleep = False
                    # vLLM would map it again.
                    woken[address] = allocations.pop(address)
                    for backup in _backups[address]:
                        _restore(backup)
                del _backups[address]
            return real(allocator, tags)
        finally:
            allocations.update(woken)
            torch.cuda.synchronize()

    return wake_up
