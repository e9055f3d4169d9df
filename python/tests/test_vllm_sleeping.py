"""Sleep mode, with stand-ins for vLLM's worker and allocator."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from weightpack._integrations.vllm import sleeping


@pytest.mark.parametrize(
    ("has_pool", "named_size", "expected"), [(True, None, 700), (True, 1000, 1000), (False, None, 1000)]
)
def test_unmapped_blocks_do_not_go_to_the_cache(monkeypatch, has_pool, named_size, expected):
    blocks = [{"address": address, "total_size": size} for address, size in [(1, 100), (2, 50), (3, 200)]]
    pools = {"weights": (SimpleNamespace(snapshot=lambda: blocks), None)}
    allocator = SimpleNamespace(allocator_and_pools=pools, pointer_to_data={2: None}) if has_pool else None
    module = SimpleNamespace(CuMemAllocator=SimpleNamespace(instance=allocator))
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", module)
    worker = SimpleNamespace(cache_config=SimpleNamespace(kv_cache_memory_bytes=named_size))
    assert sleeping._without_freed_blocks(lambda _: 1000)(worker) == expected


def test_each_allocation_is_mapped_once_and_the_weights_come_back(monkeypatch):
    weights = torch.arange(80).byte()
    memories, mapped = {1: torch.ones(32).byte(), 2: weights.clone()}, []
    tags = {1: "kv_cache", 2: "weights"}
    allocations = {at: SimpleNamespace(handle=at, tag=tag, is_asleep=False) for at, tag in tags.items()}
    allocator = SimpleNamespace(pointer_to_data=allocations)

    def discard(allocator, offload_tags):
        assert offload_tags == ()
        for address, allocation in allocations.items():
            allocation.is_asleep = True
            memories[address].fill_(255)

    def map_all(allocator, tags):
        mapped.extend(at for at, allocation in allocations.items() if tags is None or allocation.tag in tags)

    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", Mock())
    monkeypatch.setattr(sleeping, "_memory_of", memories.get)
    monkeypatch.setattr(sleeping, "mapping_of", lambda handle: handle)
    monkeypatch.setattr(sleeping, "map_again", mapped.append)
    monkeypatch.setattr(torch, "empty_like", lambda like, **_: torch.empty(like.shape, dtype=like.dtype))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    sleep, wake_up = sleeping._with_exact_backups(discard), sleeping._from_backups(map_all)
    for steps in [None], [["weights"], ["kv_cache"]], [["weights"], None]:
        sleep(allocator, ("weights",))
        assert [len(pinned) for _, pinned in sleeping._sleepers[2].backups] == [64, 16]
        mapped.clear()
        for step in steps:
            wake_up(allocator, step)
        assert mapped == [2, 1]
        assert torch.equal(memories[2], weights)
        assert (allocations.keys(), sleeping._sleepers) == (tags.keys(), {})
