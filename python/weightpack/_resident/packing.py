"""Replacing a model's weights with compressed ones, one at a time."""

import threading
from contextlib import suppress

import torch
from torch.nn import Module, Parameter

from .._core.errors import bad_argument
from .._frameworks.torch import NAMES
from .._native import GpuPacker, Packed, ResidentTensor
from . import state
from .internals import buffers_of, current_stream, parameters_of
from .linear import Linear
from .optimisers import note_replaced
from .stored import Stored
from .tiles import Tiles
from .weight import OWN_ATTRIBUTES, CompressedWeight

# A smaller weight saves too little to be worth a decoding.
_SMALLEST = 32 << 10
# The GPU memory that weights leave free while they wait there to be placed.
_HEADROOM = 512 << 20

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
    note_replaced(parameter_of(holders), *holders[0])
    for module, name in holders:
        if isinstance(module, torch.nn.RNNBase):
            setattr(module, name, new)
        else:
            parameters_of(module)[name] = new
        if type(module) is Linear and name == "weight" and not isinstance(new, CompressedWeight):
            module.__class__ = torch.nn.Linear  # type: ignore[assignment]


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _adapters_in(model: Module) -> set[Module]:
    """The modules of PEFT's adapters, which are trained and swapped in place."""
    found: set[Module] = set()
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), Module):
                found.update(adapters.modules())
    return found


@torch.inference_mode(False)
def decompress_adapters(model: Module) -> None:
    """Gives ordinary weights to the adapters that began as copies of compressed layers."""
    adapters = _adapters_in(model)
    for holders in holders_of(model):
        weight: torch.Tensor = parameter_of(holders)
        if isinstance(weight, CompressedWeight) and any(module in adapters for module, _ in holders):
            replace(holders, weight.detach().clone())


def _name_weights(model: Module) -> None:
    for name, weight in model.named_parameters():
        if isinstance(weight, CompressedWeight) and weight.stored is not None:
            weight.stored.name = name


class Packer:
    """Makes weights that will be used on one device. Threads may share it."""

    def __init__(self, device: torch.device, stages: bool = False) -> None:
        """If it `stages`, what that GPU compresses waits there to be placed, for as long as there is room."""
        self.device = device
        self._stages = stages
        self._on_gpus: dict[int, GpuPacker] = {}
        self._opening = threading.Lock()

    def wrap(self, packed: Packed, like: torch.Tensor) -> CompressedWeight:
        return CompressedWeight.of(Stored(packed, like, self.device))

    def pack(self, tensor: torch.Tensor) -> CompressedWeight:
        return self.wrap(self.encode(tensor), tensor)

    def has_room_for(self, size: int) -> bool:
        """Whether a weight of this size may be staged."""
        return self._stages and torch.cuda.mem_get_info(self.device)[0] > size + _HEADROOM

    def encode(self, tensor: torch.Tensor) -> Packed:
        values = _in_memory_order(tensor.detach())
        if is_on_gpu(values):
            # A GPU that the model fills may have no room for the encoder.
            with suppress(MemoryError):
                return self._encode_on_gpu(values)
        values = values.cpu()
        return Packed.from_host((values.data_ptr(), values.nbytes, None), NAMES[values.dtype], values.shape)

    def _encode_on_gpu(self, values: torch.Tensor) -> Packed:
        index = values.device.index or 0
        with self._opening:
            if index not in self._on_gpus:
                self._on_gpus[index] = GpuPacker(index)
        region = (values.data_ptr(), values.nbytes, (index, current_stream(values.device)))
        stays = values.device == self.device and self.has_room_for(values.nbytes)
        return self._on_gpus[index].pack(region, NAMES[values.dtype], values.shape, stays)

    def fetch(self, stored: Stored) -> Packed:
        """A weight's bytes in ordinary memory, from wherever they are."""
        source = stored.source
        if isinstance(source, Tiles):
            source = self.encode(stored.arrange(stored.decode()))
        elif isinstance(source, ResidentTensor):
            return source.to_packed()
        return source.to_host() if source.len_on_gpu else source

    def close(self) -> None:
        """Frees the encoders' memory."""
        self._on_gpus.clear()

    @torch.inference_mode(False)
    def adopt(self, model: Module) -> None:
        """Compresses all that is worthwhile. The model works at each point on the way."""
        for name, parameter in model.named_parameters():
            if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise bad_argument(None, name, "it has no values yet, so it cannot be compressed")
            if isinstance(parameter, CompressedWeight) and parameter.device != self.device:
                raise bad_argument(None, name, f"it is already compressed for {parameter.device}")
        try:
            self.compress_loaded(model)
        finally:
            _name_weights(model)
            state.add_hooks(model)
            self.close()
        for module in model.modules():
            for name, buffer in buffers_of(module).items():
                if isinstance(buffer, CompressedWeight):
                    buffers_of(module)[name] = buffer.clone()

    @torch.inference_mode(False)
    def compress_loaded(self, model: Module) -> None:
        """Compresses the worthwhile weights that have their values so far."""
        adapters = _adapters_in(model)
        for holders in holders_of(model):
            if not parameter_of(holders).is_meta:
                # Recurrent layers hand cuDNN the addresses of their weights.
                needs_memory = any(
                    module in adapters or isinstance(module, torch.nn.RNNBase) for module, _ in holders
                )
                self._adopt(holders, needs_memory)

    def _adopt(self, holders: Holders, needs_memory: bool) -> None:
        weight: torch.Tensor = parameter_of(holders)
        if isinstance(weight, CompressedWeight) and (needs_memory or not weight.is_whole):
            replace(holders, weight.detach().clone())
        was_on_gpu = weight.is_cuda
        del weight
        if not needs_memory and is_worthwhile(parameter_of(holders)):
            replace(holders, self.pack(parameter_of(holders)))
            if was_on_gpu and self._stages:
                # What is staged is outside PyTorch's allocator, which should give up the raw weight's memory.
                torch.cuda.empty_cache()
        if isinstance(parameter_of(holders), CompressedWeight):
            for module, _ in holders:
                if type(module) is torch.nn.Linear:
                    module.__class__ = Linear
