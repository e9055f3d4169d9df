"""Reading a safetensors file for diffusers, which would read it on the CPU whatever its tensors are for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._core import Loader, ReadAhead, Tensor, WeightpackError, warn
from ..._frameworks.torch import Torch
from ..._resident.stored import Stored
from ..._resident.weight import CompressedWeight
from ..resident_load import ResidentLoad, outline_of
from ..view import View

_CPU = torch.device("cpu")


def _only_gpu(device_map: Any) -> Any:
    """The GPU that a device map gives the whole model to, if there is one."""
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    device = devices.pop() if len(devices) == 1 else None
    return device if type(device) is int or str(device).startswith("cuda") else None


class Weights:
    """Supplies the files of one model."""

    def __init__(self, view: View, options: dict[str, Any], resident: ResidentLoad | None) -> None:
        """`options` are those of the model's `from_pretrained`."""
        self._view, self._resident = view, resident
        self._gpu = _only_gpu(options.get("device_map"))
        # A quantiser wants to be given one weight at a time.
        if options.get("quantization_config") is not None:
            self._gpu = None
        dtype = options.get("dtype") or options.get("torch_dtype")
        self._dtype = dtype if isinstance(dtype, torch.dtype) else torch.get_default_dtype()
        self._loader = Loader(Torch())
        self._model: Any = None
        self._lossy: str | None = None

    @contextmanager
    def filling(self, model: Any) -> Iterator[None]:
        if self._resident is not None:
            self._resident.refuse_quantized(model)
        self._model = model
        yield
        self._compress_cast_weights()
        if self._lossy is not None:
            model.register_to_config(_weightpack_lossy=self._lossy)

    def _compress_cast_weights(self) -> None:
        """Those that diffusers casts arrive raw, a file at a time."""
        if self._resident is not None and self._model is not None:
            self._resident.packer.compress_loaded(self._model)

    def read(self, path: str) -> dict[str, torch.Tensor] | None:
        """There is nothing for a file that diffusers can read as well by itself."""
        is_usual = self._resident is None and self._gpu is None
        with self._view.serving():
            try:
                checkpoint = self._view.checkpoint(path)
            except WeightpackError:
                # A plain file is opened only for its mark, and safetensors reads some that we do not.
                if is_usual and not self._view.is_packed(path):
                    return None
                raise
            self._lossy = self._lossy or (checkpoint.metadata() or {}).get("weightpack.lossy")
            if is_usual:
                return None
            tensors = checkpoint.tensors()
            if self._resident is not None:
                self._compress_cast_weights()
                return self._read_compressed(tensors, self._resident)
            return self._load(tensors, self._device_for(path, tensors))

    def _load(self, tensors: list[Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        arrays = self._loader.load(tensors, device) if tensors else []
        return {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}

    def _device_for(self, path: str, tensors: list[Tensor]) -> torch.device:
        device: torch.device = self._loader.device(self._gpu, path)
        # diffusers may hold the file's tensors beside their casts, and reserves memory of its own.
        if 3 * sum(tensor.nbytes for tensor in tensors) <= _available(device):
            return device
        warn(path, None, "the GPU has too little room to decode it, so the CPU did")
        return _CPU

    def _read_compressed(self, tensors: list[Tensor], resident: ResidentLoad) -> dict[str, torch.Tensor]:
        """diffusers puts each weight on the CPU, so that is their device until the model is placed."""
        outlines = {
            tensor: like for tensor in tensors if (like := outline_of(tensor, self._dtype)) is not None
        }
        state = self._load([tensor for tensor in tensors if tensor not in outlines], _CPU)
        ahead = ReadAhead(self._loader, outlines)
        for tensor, like in outlines.items():
            packed = resident.read(tensor, self._view, ahead.take)
            state[tensor.name] = CompressedWeight.of(Stored(packed, like, _CPU))
        return state


def _available(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
