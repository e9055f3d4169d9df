"""The parts of a model's tensors that this process holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._core import bad_argument
from ..._frameworks.torch import NAMES
from ..checkpoints.nesting import is_dense, is_divided
from .layout import Box, Spec

State = torch.nn.Module | Mapping[str, torch.Tensor]


class Shard(NamedTuple):
    box: Box
    values: torch.Tensor


def tensors_of(state: State, place: str) -> Mapping[str, Any]:
    tensors = state.state_dict() if isinstance(state, torch.nn.Module) else state
    if not isinstance(tensors, Mapping):
        raise bad_argument(place, None, f"a module or a dictionary is needed, not a {type(state).__name__}")
    if isinstance(state, torch.nn.Module):
        # `torch.compile` wraps a module under this name, which the other side may not use.
        return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}
    return tensors


def spec_of(name: Any, tensor: Any, place: str) -> Spec:
    if not isinstance(name, str):
        raise bad_argument(place, None, f"the name {name!r} is not a string")
    if not (is_divided(tensor) or is_dense(tensor)):
        raise bad_argument(place, name, f"this {type(tensor).__name__} is not a dense tensor that has values")
    if tensor.dtype not in NAMES:
        raise bad_argument(place, name, f"the format has no {tensor.dtype}")
    return Spec(NAMES[tensor.dtype], tuple(tensor.size()))


def shards_of(name: str, tensor: Any, place: str) -> list[Shard]:
    """Those that are not empty."""
    if not is_divided(tensor):
        shards = [Shard(Box.whole(tensor.shape), tensor)]
    elif hasattr(type(tensor), "local_shards"):
        shards = [
            Shard(Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)), shard.tensor)
            for shard in tensor.local_shards()
        ]
    elif any(placement.is_partial() for placement in tensor.placements):
        raise bad_argument(place, name, "its ranks hold parts of a sum; redistribute it first")
    elif tensor.device_mesh.get_coordinate() is None:
        shards = []
    else:
        _refuse_interleaved(name, tensor, place)
        # This is how `torch.distributed.checkpoint` asks.
        (chunk,) = tensor.__create_chunk_list__()
        shards = [Shard(Box(tuple(chunk.offsets), tuple(chunk.sizes)), tensor.detach().to_local())]
    shards = [Shard(box, values.detach()) for box, values in shards if box.volume]
    if not all(is_dense(values) and values.shape == box.lens for box, values in shards):
        raise bad_argument(
            place, name, "its shard is not a dense tensor of the shape that its placement gives"
        )
    return shards


def _refuse_interleaved(name: str, tensor: Any, place: str) -> None:
    """FSDP over tensor parallelism has a strided shard whose stride the later placements take up, so each
    rank still has one block. Any other strided shard is several."""
    placements = tensor.placements
    for number, placement in enumerate(placements):
        later_ranks = 1
        for later in range(number + 1, len(placements)):
            if hasattr(placement, "dim") and getattr(placements[later], "dim", None) == placement.dim:
                later_ranks *= tensor.device_mesh.size(later)
        if getattr(placement, "split_factor", 1) not in (1, later_ranks):
            raise bad_argument(place, name, "its shards are interleaved; redistribute it first")
