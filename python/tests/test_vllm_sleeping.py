"""The size of the KV cache in sleep mode, with stand-ins for vLLM's worker and allocator."""

import sys
from types import SimpleNamespace

import pytest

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
