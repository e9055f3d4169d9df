"""Writing tensors as several shares at once. One file takes only a fraction of what storage can."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch

from ..threads import cores, in_parallel
from . import claims
from .bases import BASE_SHARE, Bases, open_chain
from .nesting import is_dense
from .shares import Shares

_MAX_SHARES = 16
_MIN_SHARE_LEN = 32 << 20


class _Share(NamedTuple):
    name: str
    tensors: dict[str, torch.Tensor]
    base_share: str | None


def write_shares(
    folder: Shares, tensors: Mapping[str, torch.Tensor], bases: Bases, threads: int
) -> dict[str, str]:
    """Returns each tensor's share. If it fails, it leaves none."""
    shares = _divide(folder, tensors, bases.shares_by_tensor())
    threads = threads or cores()
    # A store's connections wait more than they work.
    at_once = min(len(shares), threads if folder.is_local else max(threads, _MAX_SHARES))
    # The shares' own threads cannot see the caller's stream.
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    jobs: list[Callable[[], None]] = [
        partial(_write, folder, share, bases, max(1, threads // at_once)) for share in shares
    ]
    try:
        in_parallel(jobs, at_once)
    except BaseException:
        for share in shares:
            with suppress(OSError):
                folder.delete(share.name)
        raise
    return {name: share.name for share in shares for name in share.tensors}


def _divide(folder: Shares, tensors: Mapping[str, torch.Tensor], in_base: dict[str, str]) -> list[_Share]:
    """Tensors that a base has stay together as they are there, so that each share has one base."""
    groups: dict[str | None, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(in_base.get(name), {})[name] = tensor
    rest = _spread(groups.pop(None, {}))
    shares = [_Share(folder.new_name(), group, base_share) for base_share, group in groups.items()]
    return shares + [_Share(folder.new_name(), group, None) for group in rest]


def _spread(tensors: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Groups of about equal size. Tensors that are one memory go together, and so are stored once."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    count = max(1, min(_MAX_SHARES, total // _MIN_SHARE_LEN))
    groups: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    sizes = [0] * count
    places: dict[tuple[torch.device, int], int] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
        memory = tensor.device, tensor.data_ptr() if is_dense(tensor) else id(tensor)
        place = places.setdefault(memory, sizes.index(min(sizes)))
        groups[place][name] = tensor
        sizes[place] += tensor.nbytes
    return [group for group in groups if group]


def _write(folder: Shares, share: _Share, bases: Bases, threads: int) -> None:
    # That module imports this one.
    from ...torch import save_file

    with ExitStack() as stack:
        metadata = None
        chain = [] if bases.checkpoints else bases.models
        if share.base_share is not None:
            nearest = bases.checkpoints[0]
            stack.enter_context(claims.claiming(nearest, share.base_share, folder, share.name))
            metadata = {BASE_SHARE: share.base_share}
            chain = [nearest.address_of(share.base_share), *bases.chain_below(nearest, share.base_share)]
        save_file(
            share.tensors, folder.address(share.name), metadata, base=open_chain(chain), threads=threads
        )
