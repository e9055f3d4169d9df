"""Reading weights that are to stay compressed."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .._core import Packed, Tensor, bad_argument
from .._frameworks.torch import DTYPES
from .._resident.packing import Packer, is_worthwhile
from .._resident.settings import Settings
from .view import View

_OPTIONS = ("device", "gpu_budget", "group_size", "fused")
# These put weights on devices, or change them, in ways of their own.
_UNSUPPORTED = (
    "distributed_config",
    "max_memory",
    "offload_folder",
    "parallel_config",
    "quantization_config",
    "tp_plan",
)
# The bytes that may have been read ahead of a weight.
_READ_AHEAD = 512 << 20


def outline_of(tensor: Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
    """Its form, if it is worth compressing and `dtype` does not ask for a cast."""
    stored = DTYPES.get(tensor.dtype)
    if stored is None or dtype not in (None, stored):
        return None
    like = torch.empty(tensor.shape, dtype=stored, device="meta")
    return like if is_worthwhile(like) else None


class ResidentLoad:
    """One `from_pretrained` with `resident`."""

    def __init__(self, name: str, mode: str, kwargs: dict[str, Any]) -> None:
        """Removes our arguments from those for the library. Given a device map, that would reserve memory
        for all the raw weights."""
        options = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
        if (device_map := kwargs.pop("device_map", None)) is not None:
            if isinstance(device_map, dict) or device_map in (
                "auto",
                "balanced",
                "balanced_low_0",
                "sequential",
            ):
                raise bad_argument(
                    name, None, f"a resident model runs on one device, and device_map is {device_map!r}"
                )
            options.setdefault("device", device_map)
        for key in _UNSUPPORTED:
            if kwargs.get(key) is not None:
                raise bad_argument(name, None, f"{key} cannot be used with resident")
        self._name = name
        self.settings = Settings.checked(mode, **options)
        self.packer = Packer(self.settings.device, stages=mode == "gpu")

    def refuse_quantized(self, model: Any) -> None:
        if getattr(model.config, "quantization_config", None) is not None:
            raise bad_argument(self._name, None, "a quantized model cannot be loaded with resident")

    def read(
        self, tensor: Tensor, view: View, load: Callable[[Tensor, torch.device], torch.Tensor]
    ) -> Packed:
        """A weight that will live on the GPU is loaded there, and compressed there. Any other keeps the
        chunks of its archive, as does a rounded one, whose chunks are far smaller."""
        if view.lossy is None and self.packer.has_room_for(2 * tensor.nbytes + _READ_AHEAD):
            # PyTorch may be limited to less than is free.
            with suppress(torch.cuda.OutOfMemoryError):
                return self.packer.encode(load(tensor, self.settings.device))
        return Packed.from_tensor(tensor)
