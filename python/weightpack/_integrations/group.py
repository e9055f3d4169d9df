"""`load_file(..., group=)`: each rank reads an Nth of the stored bytes, and the ranks exchange them.

A rank that left early would leave the others waiting. So all that can fail on one rank alone is done in an
`_agreed` block, and only collectives stand between those.
"""

import ctypes
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .._core import (
    Base,
    Excerpt,
    Loader,
    Source,
    Tensor,
    WeightpackError,
    bad_argument,
    batches,
    name_of,
    open_checkpoint,
)
from .._frameworks.torch import Torch

# A plain file has no checksums, so the ranks compare the starts of this many of its tensors.
_PROBES, _PROBE_LEN = 64, 4096


def load_together(
    source: Source, device: Any, base: Base | None, threads: int, group: dist.ProcessGroup
) -> dict[str, torch.Tensor]:
    name = name_of(source)
    if not isinstance(group, dist.ProcessGroup):
        raise bad_argument(
            name, None, f"the group is {group!r}, and not a process group with this rank in it"
        )
    loader = Loader(Torch())
    choose: Callable[[str], Any] = device if callable(device) else lambda _: device
    with _agreed(name, group):
        tensors = open_checkpoint(source, base, threads).tensors()
        devices = {tensor.name: loader.device(choose(tensor.name), name, tensor.name) for tensor in tensors}
        sizes = {tensor.name: Excerpt([tensor]).nbytes for tensor in tensors}
        shared = [tensor for tensor in tensors if sizes[tensor.name]]
        digest = _digest(tensors, sizes, shared)
    if (digests := _gather(digest, group)) != [digest] * len(digests):
        raise bad_argument(name, None, "the ranks have not all opened the same checkpoint, stored alike")

    loaded: dict[str, torch.Tensor] = {}

    def load(some: list[Tensor]) -> None:
        for place in {devices[tensor.name] for tensor in some}:
            wanted = [tensor for tensor in some if devices[tensor.name] == place]
            loaded.update(zip((tensor.name for tensor in wanted), loader.load(wanted, place), strict=True))

    for batch in batches(shared):
        with _agreed(name, group):
            exchange = _Exchange(Excerpt(batch), group)
        exchange.gather()
        with _agreed(name, group):
            load(exchange.tensors())
        del exchange
    with _agreed(name, group):
        load([tensor for tensor in tensors if not sizes[tensor.name]])
    return {tensor.name: loaded[tensor.name] for tensor in tensors}


class _Exchange:
    """One excerpt, in as many equal parts as there are ranks. Making it reads this rank's part."""

    def __init__(self, excerpt: Excerpt, group: dist.ProcessGroup) -> None:
        self._excerpt, self._group = excerpt, group
        uses_nccl = "nccl" in dist.get_backend(group)
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        part_len = -(-excerpt.nbytes // ranks)
        self._on_host = torch.empty(ranks, part_len, dtype=torch.uint8, device="cpu", pin_memory=uses_nccl)
        start = min(rank * part_len, excerpt.nbytes)
        own = self._on_host[rank, : excerpt.nbytes - start]
        excerpt.read(start, (own.data_ptr(), own.nbytes, None))
        self._parts = torch.empty_like(self._on_host, device="cuda") if uses_nccl else self._on_host
        self._own = self._on_host[rank].to(self._parts.device, copy=True)

    def gather(self) -> None:
        dist.all_gather(list(self._parts), self._own, self._group)

    def tensors(self) -> list[Tensor]:
        """They load from this object's memory, and so only while it lives."""
        if self._parts is not self._on_host:
            self._on_host.copy_(self._parts)
        memory = (ctypes.c_uint8 * self._excerpt.nbytes).from_address(self._on_host.data_ptr())
        return self._excerpt.tensors_in(memoryview(memory).cast("B"))


def _gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextmanager
def _agreed(name: str, group: dist.ProcessGroup) -> Iterator[None]:
    """Fails on every rank if the block fails on any."""
    try:
        yield
    except Exception as error:
        _gather(f"{type(error).__name__}: {error}", group)
        raise
    for rank, failure in enumerate(_gather(None, group)):
        if failure is not None:
            raise WeightpackError._about(name, None, f"rank {rank} could not load it: {failure}")


def _digest(tensors: list[Tensor], sizes: dict[str, int], shared: list[Tensor]) -> bytes:
    listing = [(tensor.name, tensor.dtype, tensor.shape, sizes[tensor.name]) for tensor in tensors]
    digest = hashlib.sha256(repr(listing).encode())
    count = min(_PROBES, len(shared))
    with ThreadPoolExecutor(16) as pool:
        for start in pool.map(_start_of, (shared[n * len(shared) // count] for n in range(count))):
            digest.update(start)
    return digest.digest()


def _start_of(tensor: Tensor) -> bytes:
    excerpt = Excerpt([tensor])
    start = ctypes.create_string_buffer(min(_PROBE_LEN, excerpt.nbytes))
    excerpt.read(0, (ctypes.addressof(start), len(start), None))
    return start.raw
