"""The compressed bytes of one weight, and decoding them into new memory."""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

import torch

from .._core.errors import bad_argument
from .._native import Packed, Placer, ResidentTensor
from . import internals
from .internals import current_stream
from .memory import allocate
from .tiles import Tiles, span

if TYPE_CHECKING:
    from .rings import Ring
    from .settings import Settings

_BY_HANDLE: "weakref.WeakValueDictionary[int, Stored]" = weakref.WeakValueDictionary()


@cache
def _placer(device: torch.device) -> Placer:
    return Placer(device.index)


class Stored:
    """It starts as a `Packed`, which is enough for it to work. Placing it makes it fast. Once it is placed it
    never changes: a weight that moves or takes new values gets another."""

    def __init__(self, source: Packed | Tiles, like: torch.Tensor, device: torch.device) -> None:
        self.source: Packed | ResidentTensor | Tiles = source
        self.nbytes = like.nbytes
        self.dtype = like.dtype
        self.shape = like.shape
        self.stride = like.stride()
        self.device = device
        # For errors: its name in the model that was compressed.
        self.name: str | None = None
        self.is_placed = False
        # Those that start in tiles belong to a server, which has placed them itself.
        self.is_movable = isinstance(source, Packed)
        # How it is placed or is about to be, and what its user asked for. A move changes only the first.
        self.settings: Settings | None = None
        self.asked: Settings | None = None
        # Whether a copy of its model uses it too.
        self.is_shared = False
        # While it may be written to, this compresses its new values.
        self.encode: Callable[[torch.Tensor], Packed] | None = None
        self._earlier_captures = internals.captures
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

    @property
    def staged_len(self) -> int:
        """The bytes that wait in GPU memory to be placed."""
        return self.source.len_on_gpu if isinstance(self.source, Packed) else 0

    @property
    def may_be_captured(self) -> bool:
        """Whether a CUDA graph may have the addresses of its bytes."""
        return internals.captures != self._earlier_captures

    def like(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def leave_ring(self) -> None:
        if (ring := self.ring) is not None:
            with ring.lock:
                self.ring, self.bytes_in, self.views = None, [], []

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
        if isinstance(source, Packed) and self.device.type == "cuda" and (self.staged_len or self.encode):
            [source] = _placer(self.device).place([source], False, partial(allocate, self.device)).tensors()
        if isinstance(source, Packed):
            decoded = torch.empty(count, dtype=dtype, device="cpu")
            Packed.decode([source], [(*span(decoded), None)])
            return decoded.to(self.device)
        decoded = torch.empty(count, dtype=dtype, device=self.device)
        source.decode(span(decoded), current_stream(self.device))
        return decoded
