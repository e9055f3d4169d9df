"""A short way for linear layers, whose cost in Python decides how fast a model generates."""

import torch
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling
from torch.nn.functional import linear

from .._core.errors import misuse
from .._native import Kernels
from .stored import Stored, current_stream
from .weight import CompressedWeight


class Linear(torch.nn.Linear):
    """It hands the buffer straight to `linear`, unless something could record that and use it later."""

    # Whether compiled code may use the fused kernel. A compiler cannot see into the weight.
    is_fused = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_compiling():
            if self.is_fused and not (torch.is_grad_enabled() or torch.is_autocast_enabled()):
                held: torch.Tensor = self.weight
                if isinstance(held, CompressedWeight) and held.is_contiguous():
                    return _linear(input, held.ticket, self.bias, list(held.shape))  # type: ignore[no-any-return]
            return linear(input, self.weight, self.bias)
        parameters = self._parameters
        weight: torch.Tensor | None = parameters.get("weight")
        if (
            type(weight) is CompressedWeight
            and type(input) is torch.Tensor
            and weight.is_whole
            and "bias" in parameters
            and not (torch.is_grad_enabled() or _len_torch_dispatch_stack() or _get_tracing_state())
        ):
            stored, bias = weight.stored, parameters["bias"]
            assert stored is not None
            if stored.scratch_len and _can_fuse(stored, input, bias):
                return _fused(stored, input, bias)
            if (ring := stored.ring) is not None:
                with ring.lock:
                    if (lane := ring.enter(stored.group)) is not None:
                        # `matmul` picks its method by `requires_grad`, even when there are no gradients.
                        return linear(input, stored.views[lane][weight.requires_grad], bias)
        return linear(input, self.weight, self.bias)


def _suits(tensor: torch.Tensor, stored: Stored) -> bool:
    return (
        tensor.dtype is torch.bfloat16
        and tensor.device == stored.device
        and tensor.is_contiguous()
        and tensor.storage_offset() % 2 == 0
    )


def _can_fuse(stored: Stored, input: torch.Tensor, bias: torch.Tensor | None) -> bool:
    height, width = stored.shape
    return (
        0 < input.numel() <= Kernels.MAX_VECTORS * width
        and input.shape[-1:] == (width,)
        and _suits(input, stored)
        and (bias is None or (bias.shape == (height,) and _suits(bias, stored)))
        and not (torch.is_autocast_enabled() or torch._C._are_functorch_transforms_active())
    )


def _fused(stored: Stored, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(stored.source, tuple)
    assert stored.scratch_len is not None
    (bundle, member), (height, width) = stored.source, stored.shape
    out = input.new_empty((*input.shape[:-1], height))
    scratch = input.new_empty(input.numel() // width * stored.scratch_len // 2)
    memory = (_span(input), None if bias is None else _span(bias), _span(scratch), _span(out))
    bundle.multiply((member, width), memory, current_stream(stored.device))
    return out


@torch.library.custom_op("weightpack::linear", mutates_args=())
def _linear(
    input: torch.Tensor, ticket: torch.Tensor, bias: torch.Tensor | None, shape: list[int]
) -> torch.Tensor:
    """A fused layer, for compiled graphs."""
    stored = Stored.held(ticket)
    if list(stored.shape) != shape:
        raise misuse(None, None, "a fused layer cannot be compiled with a view in place of its weight")
    if stored.scratch_len and _can_fuse(stored, input, bias):
        return _fused(stored, input, bias)
    return linear(input, stored.arrange(stored.decode()), bias).contiguous()


@_linear.register_fake
def _(input: torch.Tensor, ticket: torch.Tensor, bias: torch.Tensor | None, shape: list[int]) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], shape[0]))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes
