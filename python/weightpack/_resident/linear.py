"""A short way for linear layers, whose cost in Python decides how fast a model generates."""

import torch
from torch.compiler import is_compiling
from torch.nn.functional import linear

from .internals import is_recording, parameters_of
from .shortcuts import fuses
from .tiles import Tiles
from .weight import CompressedWeight


class Linear(torch.nn.Linear):
    """It goes round PyTorch's dispatch to the compressed weight, unless something must record the call."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_compiling():
            return linear(input, self.weight, self.bias)
        parameters = parameters_of(self)
        weight: torch.Tensor | None = parameters.get("weight")
        if (
            type(weight) is not CompressedWeight
            or type(input) is not torch.Tensor
            or not weight.is_whole
            or "bias" not in parameters
            or is_recording()
        ):
            return linear(input, self.weight, self.bias)
        stored = weight.stored
        assert stored is not None
        bias = parameters["bias"]
        source = stored.source
        if type(source) is Tiles and source.tiling.is_fused:
            if (
                source.tiling.stride == stored.stride
                and (bias is None or type(bias) is torch.nn.Parameter)
                and fuses(source.tiling, stored.device, input, bias)
                and not torch.is_autocast_enabled()
            ):
                return source.multiply(input, bias)
            return linear(input, weight, bias)
        # `matmul` picks `mm` or `bmm` by whether a view of the weight has `requires_grad`, even with
        # gradients off.
        if (ring := stored.ring) is not None:
            with ring.lock:
                if (lane := ring.enter(stored.group)) is not None:
                    return linear(input, stored.views[lane][weight.requires_grad], bias)
        # A view takes that from the first tensor in its chain, and an inference tensor's views never have it.
        with torch.inference_mode(False):
            values = weight.decoded().detach().requires_grad_(weight.requires_grad)
        return linear(input, values, bias)
