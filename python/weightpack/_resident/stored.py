"""The compressed bytes of one weight, and decoding them into new memory."""

import weakref
from typing import TYPE_CHECKING

import torch

from .._core.errors import bad_argument
from .._native import Packed, ResidentTensor
from .internals import current_stream
from .tiles import Tiles, span

if TYPE_CHECKING:
    from .rings import Ring

_BY_HANDLE: "weakref.WeakValueDictionary[int, Stored]" = weakref.WeakValueDictionary()


class Stored:
    """It starts in host memory, which is enough for it to work. Placing it makes it fast."""

    def __init__(self, source: Packed | Tiles, like: torch.Tensor, device: torch.device) -> None:
        self.source: Packed | ResidentTensor | Tiles = source
        self.nbytes = like.nbytes
        self.dtype = like.dtype
        self.shape = like.shape
        self.stride = like.stride()
        self.device = device
        self.is_placed = False
        # Its address stands for the weight in compiled graphs. A number would be baked into code that is
        # cached on disk, and reused for other weights of the same shape.
        with torch.inference_mode(False):
            self.handle = torch.empty(1, dtype=torch.uint8, device=device)
        _BY_HANDLE[self.handle.data_ptr()] = self

        self.ring: Ring | None = None
        self.group = 0
        # For each of the ring's buffers: its bytes there, and itself without and with `requires_grad`.
        self.bytes_in: list[torch.Tensor] = []
        self.views: list[tuple[torch.Tensor, torch.Tensor]] = []

    @staticmethod
    def of(handle: torch.Tensor) -> "Stored | None":
        return _BY_HANDLE.get(handle.data_ptr()) if type(handle) is torch.Tensor else None

    @staticmethod
    def held(handle: torch.Tensor) -> "Stored":
        if (stored := Stored.of(handle)) is None:
            raise bad_argument(
                None, None, "a graph refers to a compressed weight that this process does not hold"
            )
        return stored

    @property
    def packed(self) -> Packed:
        """Its bytes, until it is placed on a GPU."""
        assert isinstance(self.source, Packed)
        return self.source

    def join(self, ring: "Ring", group: int, offset: int) -> None:
        self.bytes_in = [buffer[offset : offset + self.nbytes] for buffer in ring.buffers]
        views = [self.arrange(found) for found in self.bytes_in]
        self.views = [(view, view.detach().requires_grad_(view.is_floating_point())) for view in views]
        self.ring = ring
        self.group = group

    def arrange(self, decoded: torch.Tensor) -> torch.Tensor:
        return decoded.view(self.dtype).as_strided(self.shape, self.stride)

    def decode(self, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """A new vector of its bytes. Nothing is shared or remembered, so a CUDA graph can capture this."""
        source = self.source
        if isinstance(source, Tiles):
            return source.decode().view(dtype)
        count = self.nbytes // dtype.itemsize
        if isinstance(source, Packed):
            decoded = torch.empty(count, dtype=dtype, device="cpu")
            Packed.decode([source], [(*span(decoded), None)])
            return decoded.to(self.device)
        decoded = torch.empty(count, dtype=dtype, device=self.device)
        source.decode(span(decoded), current_stream(self.device))
        return decoded
