"""Choosing the weights that may go into tiles, and making the tiles."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import Module

from .._native import Packed, Placer, ResidentTensor
from .internals import current_stream
from .memory import allocate, free_memory
from .packing import Holders, holders_of, parameter_of
from .planning import MAX_SLAB, Group
from .stored import Stored
from .tiles import Tiles, Tiling, span
from .weight import CompressedWeight

# cuBLAS chooses kernels by alignment up to this, so one expert decoded alone rounds as it does in its stack.
_MATRIX_ALIGNMENT = 256
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)


@dataclass
class Candidate:
    """A weight that may go into tiles."""

    stored: Stored
    # Whether the tiles hold the transposes of its matrices.
    is_transposed: bool
    # Whether it is an embedding or a stack of experts, of which a step needs only a part.
    is_sparse: bool
    # Whether products use it too, as with an embedding that is tied to a head.
    is_multiplied: bool
    # An estimate, until it has been tiled. Then `None` if it has too many outliers for tiles.
    tiled_len: int | None

    def view(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if self.is_transposed else weight

    def tiling(self, is_fused: bool) -> Tiling:
        like = self.view(torch.empty_strided(self.stored.shape, self.stored.stride, device="meta"))
        return Tiling(tuple(like.shape), like.stride(), is_fused)


def candidates_of(model: Module, weights: Group, fused: bool) -> dict[Stored, Candidate]:
    wanted = set(weights)
    found = {}
    for holders in holders_of(model):
        weight: torch.Tensor = parameter_of(holders)
        stored = weight.stored if isinstance(weight, CompressedWeight) else None
        if stored is not None and stored in wanted and (candidate := _candidate(stored, holders, fused)):
            found[stored] = candidate
    return found


def _candidate(stored: Stored, holders: Holders, fused: bool) -> Candidate | None:
    # A lossy weight is far smaller as it is.
    if stored.dtype is not torch.bfloat16 or len(stored.shape) > 3 or stored.packed.is_lossy:
        return None
    modules = [module for module, _ in holders]
    embeds = [isinstance(module, torch.nn.Embedding) for module in modules]
    is_stack = len(stored.shape) == 3
    if is_stack and (not _is_stack_of_experts(stored) or isinstance(modules[0], _CONVOLUTIONS)):
        return None
    is_sparse = is_stack or any(embeds)
    # Looking up parts of a weight gives contiguous ones, which a raw weight with other strides would not.
    if not (fused or (is_sparse and stored.stride[-1] == 1)):
        return None
    is_transposed = fused and all(map(_multiplies_from_the_left, modules))
    *stack, rows, columns = stored.shape
    least_len = Placer.least_tiled_len([*stack, columns, rows] if is_transposed else stored.shape)
    if least_len is None or least_len >= stored.nbytes:
        return None
    # Trained weights have outliers that add about 0.2%.
    return Candidate(stored, is_transposed, is_sparse, not all(embeds), least_len + stored.nbytes // 400)


def _is_stack_of_experts(stored: Stored) -> bool:
    matrices, rows, columns = stored.shape
    return matrices > 1 and stored.stride[0] == rows * columns and 2 * rows * columns % _MATRIX_ALIGNMENT == 0


def _multiplies_from_the_left(module: Module) -> bool:
    """Whether it computes `input @ weight`, as transformers' `Conv1D` and some of its experts do."""
    is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return is_conv1d or getattr(module, "is_transposed", None) is True


def make_tiles(placer: Placer, candidates: list[Candidate], on_host: bool) -> dict[Stored, ResidentTensor]:
    """Tiles weights one at a time, and notes their sizes. Those with too many outliers are left out."""
    made: dict[Stored, ResidentTensor] = {}
    waiting: dict[Stored, ResidentTensor] = {}
    # The largest need the most room while they are made, so they go first.
    queue = sorted(candidates, key=lambda candidate: candidate.stored.nbytes, reverse=True)
    for candidate in queue:
        device = candidate.stored.device
        tiles = _tile(placer, candidate)
        candidate.tiled_len = None if tiles is None else tiles.tiled_len
        if tiles is not None:
            waiting[candidate.stored] = tiles
        slab_len = min(MAX_SLAB, torch.cuda.mem_get_info(device)[0] // 4)
        if waiting and (
            candidate is queue[-1] or sum(t.tiled_len or 0 for t in waiting.values()) >= slab_len
        ):
            # A slab that was cut from a cached block would hold on to the rest of that block.
            free_memory(device)
            joined = placer.join_tiles(list(waiting.values()), on_host, partial(allocate, device))
            made.update(zip(waiting, joined, strict=True))
            for done in queue:
                if done.stored in waiting and done.stored.staged_len:
                    _unstage(done, made[done.stored])
            waiting.clear()
        del tiles
    return made


def _unstage(candidate: Candidate, tiles: ResidentTensor) -> None:
    """Frees the GPU memory of a weight's rANS. Until the model is placed, it decodes from these tiles."""
    tiling = candidate.tiling(is_fused=False)
    numbers = torch.arange(tiling.shape[0], device=candidate.stored.device)
    candidate.stored.source = Tiles(tiles, tiling, numbers, MAX_SLAB)


def _tile(placer: Placer, candidate: Candidate) -> ResidentTensor | None:
    values = candidate.view(decode_on_gpu(placer, candidate.stored)).contiguous()
    return placer.tile(span(values), values.shape, current_stream(values.device))


def decode_on_gpu(placer: Placer, stored: Stored) -> torch.Tensor:
    """The values of a weight that is not yet placed. At most its compressed bytes cross the bus."""
    if not isinstance(stored.source, Packed):
        return stored.arrange(stored.decode())
    values = torch.empty(stored.nbytes, dtype=torch.uint8, device=stored.device)
    [uploaded] = placer.place([stored.packed], False, partial(allocate, stored.device)).tensors()
    uploaded.decode(span(values), current_stream(stored.device))
    return stored.arrange(values)
