"""The compressed bytes of one weight, and decoding them into new memory."""

import weakref
from typing import TYPE_CHECKING

import torch

from .._core.errors import misuse
from .._native import Bundle, Packed

if TYPE_CHECKING:
    from .rings import Ring

_BY_TICKET: "weakref.WeakValueDictionary[int, Stored]" = weakref.WeakValueDictionary()


def current_stream(device: torch.device) -> int:
    """A tenth of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


class Stored:
    """It starts in host memory, which is enough for it to work. Placing it makes it fast."""

    def __init__(self, packed: Packed, like: torch.Tensor, device: torch.device) -> None:
        self.source: Packed | tuple[Bundle, int] = packed
        self.nbytes, self.dtype, self.shape, self.stride = like.nbytes, like.dtype, like.shape, like.stride()
        self.device = device
        self.is_placed = False
        # Its address stands for the weight in compiled graphs. A number would be baked into code that is
        # cached on disk, and reused for other weights of the same shape.
        with torch.inference_mode(False):
            self.ticket = torch.empty(1, dtype=torch.uint8, device=device)
        _BY_TICKET[self.ticket.data_ptr()] = self

        self.ring: Ring | None = None
        self.group = 0
        # For each of the ring's buffers: its bytes there, and itself without and with `requires_grad`.
        self.bytes_in: list[torch.Tensor] = []
        self.views: list[tuple[torch.Tensor, torch.Tensor]] = []
        # What the fused kernel needs for each row of input, if it is to take this weight.
        self.scratch_len: int | None = None

    @staticmethod
    def of(ticket: torch.Tensor) -> "Stored | None":
        return _BY_TICKET.get(ticket.data_ptr()) if type(ticket) is torch.Tensor else None

    @staticmethod
    def held(ticket: torch.Tensor) -> "Stored":
        if (stored := Stored.of(ticket)) is None:
            raise misuse(None, None, "a graph refers to a compressed weight that this process does not hold")
        return stored

    def join(self, ring: "Ring", group: int, offset: int) -> None:
        self.bytes_in = [buffer[offset : offset + self.nbytes] for buffer in ring.buffers]
        views = [self.arrange(found) for found in self.bytes_in]
        self.views = [(view, view.detach().requires_grad_(view.is_floating_point())) for view in views]
        self.ring, self.group = ring, group

    def arrange(self, decoded: torch.Tensor) -> torch.Tensor:
        return decoded.view(self.dtype).as_strided(self.shape, self.stride)

    def decode(self, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """A new vector of its bytes. Nothing is shared or remembered, so a CUDA graph can capture this."""
        source = self.source
        where = torch.device("cpu") if isinstance(source, Packed) else self.device
        decoded = torch.empty(self.nbytes // dtype.itemsize, dtype=dtype, device=where)
        if isinstance(source, Packed):
            Packed.decode([source], [(decoded.data_ptr(), self.nbytes, None)])
            return decoded.to(self.device)
        source[0].decode(source[1], (decoded.data_ptr(), self.nbytes), current_stream(where))
        return decoded


@torch.library.custom_op("weightpack::decode", mutates_args=())
def decode(ticket: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """`Stored.decode`, for compiled graphs."""
    return Stored.held(ticket).decode(dtype).view(count)


@decode.register_fake
def _(ticket: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    return ticket.new_empty(count, dtype=dtype)
