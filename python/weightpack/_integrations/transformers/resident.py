"""Having transformers build a model from weights that arrive compressed."""

import threading
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from ..._core import Packed, Tensor, bad_argument
from ..._frameworks.torch import DTYPES
from ..._resident.packing import Packer, is_worthwhile, replacement_parameter
from ..._resident.placing import place
from ..._resident.settings import Settings
from ..view import View
from .deferred import Weights

_OPTIONS = ("device", "gpu_budget", "group_size", "fused")
# These put weights on devices, or change them, in ways of their own.
_UNSUPPORTED = ("quantization_config", "tp_plan", "distributed_config", "max_memory", "offload_folder")


class _CompressedWeights(Weights):
    def __init__(self, view: View, name: str, packer: Packer) -> None:
        super().__init__(view)
        self._name, self._packer = name, packer

    def check(self, model: Any) -> None:
        if getattr(model.config, "quantization_config", None) is not None:
            raise bad_argument(self._name, None, "a quantized model cannot be loaded with resident")

    def load(self, tensor: Tensor, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        if (stored := DTYPES.get(tensor.dtype)) is not None and dtype in (None, stored):
            like = torch.empty(tensor.shape, dtype=stored, device="meta")
            if is_worthwhile(like):
                return self._packer.wrap(Packed.from_tensor(tensor), like)
        values: torch.Tensor = self.loader.load([tensor], torch.device("cpu"))[0].to(dtype=dtype)
        return self._packer.pack(values) if is_worthwhile(values) else values.to(self._packer.device)


class ResidentLoad:
    """One `from_pretrained` with `resident`."""

    def __init__(self, name: str, mode: str, kwargs: dict[str, Any]) -> None:
        """Removes our arguments from those for transformers. Given a device map, that would reserve memory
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
        self._settings = Settings.checked(mode, **options)
        self._packer = Packer(self._settings.device)
        self._thread = threading.get_ident()
        # Weights that the checkpoint lacks stay raw until they have been initialised and tied.
        self._missing: set[int] = set()

    def weights(self, view: View) -> Weights:
        return _CompressedWeights(view, self._name, self._packer)

    def watching(self) -> RemovableHandle:
        """Until it exits, weights that transformers computes, as when it stacks experts, are compressed
        too."""
        return register_module_parameter_registration_hook(self._on_arrival)  # type: ignore[arg-type]

    def finish(self, model: Module) -> None:
        self._packer.adopt(model)
        place(model, self._settings)

    def _on_arrival(self, _module: Module, _name: str, weight: Parameter) -> Parameter | None:
        if threading.get_ident() != self._thread or weight.is_meta or not is_worthwhile(weight):
            return None
        if getattr(weight, "_is_hf_initialized", False) and id(weight) not in self._missing:
            return replacement_parameter(weight, self._packer.pack(weight))
        self._missing.add(id(weight))
        return None
