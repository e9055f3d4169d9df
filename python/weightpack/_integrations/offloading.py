"""Sequential and group offloading, for a model whose weights are compressed.

Both keep weights on the host, and bring each layer to the GPU as it is needed. `resident="host"` does the
same with fewer bytes, so a compressed model is held in that way instead. Model offloading needs only `to`.
"""

import inspect
from typing import Any

from torch.nn import Module

from .._core import bad_argument
from .._resident.compressing import stream
from .._resident.internals import add_input_hook
from .._resident.moving import movable_weights
from . import hooks


def refuse_group_offloaded(model: Module) -> None:
    """Its hooks hold on to the raw weights, and cannot be taken off."""
    for module in model.modules():
        registry = getattr(module, "_diffusers_hook", None)
        if registry is not None and registry.get_hook("group_offloading") is not None:
            raise bad_argument(None, None, "the model is offloaded in groups; compress it before that")


def _cpu_offload(real: Any) -> Any:
    signature = inspect.signature(real)

    def cpu_offload(*arguments: Any, **options: Any) -> Any:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        given = signature.bind(*arguments, **options).arguments
        model, device = given["model"], given.get("execution_device")
        if not movable_weights(model):
            return real(*arguments, **options)
        if given.get("state_dict") is not None:
            raise bad_argument(None, None, "a compressed model cannot be offloaded with another state_dict")
        if device is None:
            device = next(model.parameters()).device
        stream(model, device, by_layer=True)
        # It moves the inputs and outputs, and tells diffusers that the model is offloaded.
        return add_hook_to_module(model, AlignDevicesHook(device, io_same_device=True))

    return cpu_offload


def _apply_group_offloading(real: Any) -> Any:
    signature = inspect.signature(real)

    def apply_group_offloading(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        model = given["module"]
        if not movable_weights(model):
            return real(*arguments, **options)
        if given.get("offload_to_disk_path") is not None:
            raise bad_argument(None, None, "a compressed model cannot be offloaded to the disk")
        stream(model, given["onload_device"], by_layer=given.get("offload_type") == "leaf_level")
        add_input_hook(model, _send_inputs)
        return None

    return apply_group_offloading


def _send_inputs(model: Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    from accelerate.utils import send_to_device

    device = next(model.parameters()).device
    # These name the lists and caches that the model writes into, and so must not be made anew.
    kept = getattr(model, "_skip_keys", None)
    return send_to_device(arguments, device), send_to_device(options, device, skip_keys=kept)


install = hooks.once(
    {
        "accelerate.big_modeling": {"cpu_offload": _cpu_offload},
        "diffusers.hooks.group_offloading": {"apply_group_offloading": _apply_group_offloading},
    }
)
