"""Tiled weights that can take new values at the same addresses, which captured CUDA graphs have kept."""

from functools import partial

import torch

from .._core.errors import bad_argument
from .._native import Placer, ResidentTensor
from .internals import current_stream
from .memory import allocate, free_memory
from .planning import MAX_SLAB
from .stored import Stored
from .tiles import Tiles, Tiling, divide_up, span
from .weight import CompressedWeight

_ALIGNMENT = 256
# A smaller matrix saves too little to be worth it.
_MIN_VALUES = 1 << 16


def shape_suits_tiles(weight: torch.Tensor) -> bool:
    """Whether it is a bf16 matrix or stack that is large enough, and that needs little padding."""
    if weight.dtype is not torch.bfloat16 or weight.numel() < _MIN_VALUES:
        return False
    least_len = Placer.least_tiled_len(weight.shape)
    return least_len is not None and least_len <= 0.84 * weight.nbytes


class RewritableTiles(Tiles):
    def __init__(self, tensor: ResidentTensor, like: torch.Tensor, placer: Placer) -> None:
        numbers = torch.arange(len(like), device=like.device)
        super().__init__(tensor, Tiling(tuple(like.shape), like.stride(), is_fused=True), numbers, MAX_SLAB)
        # Captured graphs also point to this placer's kernels, which are unloaded with their last user.
        self._placer = placer
        # Its part of a slab. Until it has one, its bytes are in memory that PyTorch does not know of.
        self.memory: torch.Tensor | None = None
        least_len = Placer.least_tiled_len(like.shape) or 0
        outliers_len = (tensor.tiled_len or 0) - least_len
        # Other values have other outliers. Those of trained weights usually take 0.2% of the raw bytes.
        room = least_len + max(outliers_len * 5 // 4, like.nbytes // 160)
        self.room = divide_up(room, _ALIGNMENT) * _ALIGNMENT

    def move_to(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self._take(self._tensor)

    def _take(self, tensor: ResidentTensor) -> None:
        memory = self.memory
        assert memory is not None
        [self._tensor] = self._placer.join_tiles([tensor], False, lambda size: memory[:size])

    def rewrite(self, values: torch.Tensor, name: str) -> None:
        """Replaces the values, and waits. It reads none of its old memory, which may have been discarded."""
        self._take(self._tiled(values, name))
        torch.arange(len(self._numbers), out=self._numbers)

    def image_of(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """What `rewrite` would leave at the start of its memory. Putting that there does the same."""
        tensor = self._tiled(values, name)
        # If the caller has let go of them too, the image takes their memory.
        del values
        image = allocate(self._device, divide_up(tensor.tiled_len or 0, _ALIGNMENT) * _ALIGNMENT)
        self._placer.join_tiles([tensor], False, lambda size: image[:size])
        return image

    def _tiled(self, values: torch.Tensor, name: str) -> ResidentTensor:
        if values.dtype is not torch.bfloat16 or values.shape != self.tiling.shape:
            raise bad_argument(None, name, f"its new values must be bf16, of shape {self.tiling.shape}")
        values = values.contiguous()
        tile = partial(self._placer.tile, span(values), values.shape, current_stream(self._device))
        try:
            tensor = tile()
        except MemoryError:
            # New tiles come from the driver, and in a server PyTorch's cache may hold all that is spare.
            free_memory(self._device)
            tensor = tile()
        if tensor is None or (tensor.tiled_len or 0) > self.room:
            cause = "its new values have too many outliers for its tiles' memory; start again with them"
            raise bad_argument(None, name, cause)
        return tensor

    def fuses(self, input: torch.Tensor, tokens: int) -> bool:
        """Whether a product with this many tokens would come straight from the tiles."""
        return self._tensor.fused_scratch_len(span(input), tokens) is not None

    def decode_picked(self, picks: torch.Tensor) -> torch.Tensor:
        """The stack, in which only the picked matrices are filled in. A pick of -1 stands for none."""
        is_picked = self._numbers.new_zeros(len(self._numbers) + 1).index_fill_(0, picks + 1, 1)
        return self._decode_routed(is_picked[1:].cumsum(0, dtype=torch.int32))


def tiles_in(weight: torch.Tensor) -> RewritableTiles | None:
    if type(weight) is CompressedWeight and weight.is_whole and weight.stored is not None:
        source = weight.stored.source
        return source if isinstance(source, RewritableTiles) else None
    return None


class TileMaker:
    """Tiles weights one at a time, and gathers them into slabs. An allocation for each would waste 1%."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._placer = Placer(device.index)
        self._waiting: list[RewritableTiles] = []

    def tile(self, values: torch.Tensor) -> CompressedWeight | None:
        """It is `None` if they have too many outliers."""
        tensor = self._placer.tile(span(values), values.shape, current_stream(self._device))
        if tensor is None:
            return None
        tiles = RewritableTiles(tensor, values, self._placer)
        self._waiting.append(tiles)
        weight = CompressedWeight.of(Stored(tiles, values, self._device))
        weight.use_tiles(tiles.tiling)
        return weight

    def fill_slab(self, min_len: int = MAX_SLAB) -> None:
        """Moves the newest tiles into PyTorch's memory, if they come to `min_len` bytes. Call it once their
        raw values have been freed."""
        rooms = [tiles.room for tiles in self._waiting]
        if not rooms or sum(rooms) < min_len:
            return
        # A slab that was cut from a cached block would hold on to the rest of that block.
        free_memory(self._device)
        for tiles, memory in zip(self._waiting, allocate(self._device, sum(rooms)).split(rooms), strict=True):
            tiles.move_to(memory)
        self._waiting.clear()
