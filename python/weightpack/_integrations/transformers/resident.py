"""Having transformers build a model from weights that arrive compressed."""

import threading
from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..._core.errors import misuse
from ..._core.loading import by_name
from ..._frameworks.torch import DTYPES
from ..._native import Checkpoint, Packed, Tensor
from ..._resident.packing import Packer, is_worthwhile, succeed
from ..._resident.placing import place
from ..._resident.settings import Settings
from .deferred import _Deferred, _Supply

_OPTIONS = ("device", "gpu_budget", "group_size", "fused")
# These put weights on devices, or change them, in ways of their own.
_UNSUPPORTED = ("quantization_config", "tp_plan", "distributed_config", "max_memory", "offload_folder")


def take_settings(name: str, mode: str, kwargs: dict[str, Any]) -> Settings:
    """Removes our arguments from those for transformers. Given a device map, that would reserve memory for
    all the raw weights."""
    options = {key: kwargs.pop(key) for key in _OPTIONS if key in kwargs}
    if (device_map := kwargs.pop("device_map", None)) is not None:
        if isinstance(device_map, dict) or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
            raise misuse(name, None, f"a resident model runs on one device, and device_map is {device_map!r}")
        options.setdefault("device", device_map)
    for key in _UNSUPPORTED:
        if kwargs.get(key) is not None:
            raise misuse(name, None, f"{key} cannot be used with resident")
    return Settings.checked(mode, **options)


class _Arriving(_Deferred):
    def __init__(self, tensor: Tensor, supply: _Supply, packer: Packer) -> None:
        super().__init__(tensor, supply)
        self._packer = packer

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        if dtype in (None, self.dtype) and self._tensor.dtype in DTYPES and is_worthwhile(like):
            return self._packer.wrap(Packed.from_tensor(self._tensor), like)
        values: torch.Tensor = self._supply.loader.load([self._tensor], torch.device("cpu"))[0].to(
            dtype=dtype
        )
        return self._packer.pack(values) if is_worthwhile(values) else values.to(self._packer.device)


def load_resident(name: str, settings: Settings, checkpoint: Checkpoint, build: "partial[Any]") -> Any:
    """`build` is transformers' `from_pretrained`, which lacks only the state dict."""
    if getattr(build.keywords["config"], "quantization_config", None) is not None:
        raise misuse(name, None, "a quantized model cannot be loaded with resident")
    thread, supply, packer = threading.get_ident(), _Supply([]), Packer(settings.device)
    # Weights that the checkpoint lacks stay raw until they have been initialised and tied.
    missing: set[int] = set()

    def on_arrival(_module: Module, _name: str, weight: Parameter) -> Parameter | None:
        """Compresses a weight that transformers has computed, as when it stacks experts."""
        if threading.get_ident() != thread or weight.is_meta or not is_worthwhile(weight):
            return None
        if getattr(weight, "_is_hf_initialized", False) and id(weight) not in missing:
            return succeed(weight, packer.pack(weight))
        missing.add(id(weight))
        return None

    tensors = by_name(checkpoint)
    with register_module_parameter_registration_hook(on_arrival):  # type: ignore[arg-type]
        loaded = build(state_dict={tensor.name: _Arriving(tensor, supply, packer) for tensor in tensors})
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    packer.adopt(model)
    place(model, settings)
    return loaded
