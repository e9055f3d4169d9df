"""Replacing a model's weights with compressed ones, one at a time."""

import threading
from contextlib import suppress

import torch
from torch.nn import Module, Parameter

from .._core.errors import bad_argument
from .._frameworks.torch import NAMES
from .._native import GpuPacker, Packed
from . import state
from .internals import buffers_of, current_stream, parameters_of
from .linear import Linear
from .stored import Stored
from .weight import OWN_ATTRIBUTES, CompressedWeight

# A smaller weight saves too little to be worth a decoding.
_SMALLEST = 32 << 10

Holders = list[tuple[Module, str]]


def is_worthwhile(tensor: torch.Tensor) -> bool:
    """Whether it is a large matrix of real numbers that fills its memory, in whatever order."""
    if type(tensor) not in (torch.Tensor, Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return (
        tensor.ndim >= 2
        and tensor.nbytes >= _SMALLEST
        and NAMES.get(tensor.dtype, "C64") not in ("C64", "F4")
        and _in_memory_order(tensor).is_contiguous()
    )


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def holders_of(model: Module) -> list[Holders]:
    """For each parameter, the modules that have it and their names for it. They do not keep it alive."""
    found: dict[int, Holders] = {}
    for module in model.modules():
        for name, parameter in parameters_of(module).items():
            if parameter is not None:
                found.setdefault(id(parameter), []).append((module, name))
    return list(found.values())


def parameter_of(holders: Holders) -> Parameter:
    module, name = holders[0]
    parameter = parameters_of(module)[name]
    assert parameter is not None
    return parameter


def replacement_parameter(old: torch.Tensor, values: torch.Tensor) -> Parameter:
    """A parameter with new values, and the attributes that libraries have put on the old one."""
    new = Parameter(values, old.requires_grad)
    new.__dict__.update({key: value for key, value in old.__dict__.items() if key not in OWN_ATTRIBUTES})
    return new


def replace(holders: Holders, values: torch.Tensor) -> None:
    new = replacement_parameter(parameter_of(holders), values)
    for module, name in holders:
        if isinstance(module, torch.nn.RNNBase):
            setattr(module, name, new)
        else:
            parameters_of(module)[name] = new


class Packer:
    """Makes weights that will be used on one device. Threads may share it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpus: dict[int, GpuPacker] = {}
        self._opening = threading.Lock()

    def wrap(self, packed: Packed, like: torch.Tensor) -> CompressedWeight:
        return CompressedWeight.of(Stored(packed, like, self.device))

    def pack(self, tensor: torch.Tensor) -> CompressedWeight:
        return self.wrap(self.encode(_in_memory_order(tensor.detach())), tensor)

    def encode(self, values: torch.Tensor) -> Packed:
        if values.is_cuda:
            # A GPU that the model fills may have no room for the encoder.
            with suppress(MemoryError):
                return self._encode_on_gpu(values)
        values = values.cpu()
        return Packed.from_host((values.data_ptr(), values.nbytes, None), NAMES[values.dtype], values.shape)

    def _encode_on_gpu(self, values: torch.Tensor) -> Packed:
        index = values.device.index
        with self._opening:
            if index not in self._on_gpus:
                self._on_gpus[index] = GpuPacker(index)
        region = (values.data_ptr(), values.nbytes, (index, current_stream(values.device)))
        return self._on_gpus[index].pack(region, NAMES[values.dtype], values.shape)

    @torch.inference_mode(False)
    def adopt(self, model: Module) -> None:
        """Compresses all that is worthwhile. The model works at each point on the way."""
        for name, parameter in model.named_parameters():
            if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise bad_argument(None, name, "it has no values yet, so it cannot be compressed")
            if isinstance(parameter, CompressedWeight) and parameter.device != self.device:
                raise bad_argument(None, name, f"it is already compressed for {parameter.device}")
        try:
            for holders in holders_of(model):
                self._adopt(holders)
        finally:
            state.add_hooks(model)
        for module in model.modules():
            for name, buffer in buffers_of(module).items():
                if isinstance(buffer, CompressedWeight):
                    buffers_of(module)[name] = buffer.clone()
        self._on_gpus.clear()

    def _adopt(self, holders: Holders) -> None:
        # These hand cuDNN the addresses of their weights.
        needs_memory = any(isinstance(module, torch.nn.RNNBase) for module, _ in holders)
        weight: torch.Tensor = parameter_of(holders)
        if isinstance(weight, CompressedWeight) and (needs_memory or not weight.is_whole):
            replace(holders, weight.detach().clone())
        if not needs_memory and is_worthwhile(parameter_of(holders)):
            replace(holders, self.pack(parameter_of(holders)))
        if isinstance(parameter_of(holders), CompressedWeight):
            for module, _ in holders:
                if type(module) is torch.nn.Linear:
                    module.__class__ = Linear
