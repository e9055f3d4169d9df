"""Loading and merging the adapters of PEFT, such as LoRAs, in a model whose weights are compressed.

Unmerged adapters run beside such weights with no help. These hooks do nothing for any other model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.nn import Module

from .._resident.moving import movable_weights, rewriting
from .._resident.packing import decompress_adapters
from .._resident.state import without_copies
from .._resident.weight import CompressedWeight
from . import hooks

# The attribute in which a merged layer keeps the handle of our hook.
_WATCH = "_weightpack_watch"


def _loading(real: Any) -> Any:
    """These ask for the whole model's state, several times, only to learn its names and shapes."""

    def load(*arguments: Any, **options: Any) -> Any:
        with without_copies():
            return real(*arguments, **options)

    return load


def _adding(real: Any) -> Any:
    """Wraps a method that may copy layers to be trained in full, as for `modules_to_save`."""
    load = _loading(real)

    def add(owner: Module, *arguments: Any, **options: Any) -> Any:
        result = load(owner, *arguments, **options)
        decompress_adapters(owner)
        return result

    return add


def _saving(real: Any) -> Any:
    def get_state(*arguments: Any, **options: Any) -> Any:
        with without_copies():
            state = real(*arguments, **options)
        # An adapter may be saved with the model's embeddings.
        for name, value in state.items():
            if isinstance(value, CompressedWeight):
                state[name] = value.decoded().cpu()
        return state

    return get_state


def _adapted_layers(model: Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(type(layer), "adapter_layer_names")]


def _rewriting(real: Any, may_change: Callable[[Any], bool]) -> Any:
    """Wraps a method of a model or a pipeline that writes to the layers for which `may_change` is true."""

    def rewrite(owner: Any, *arguments: Any, **options: Any) -> Any:
        parts = [owner] if isinstance(owner, Module) else owner.components.values()
        models = [part for part in parts if isinstance(part, Module) and movable_weights(part)]
        with ExitStack() as stack:
            for model in models:
                if any(map(may_change, _adapted_layers(model))):
                    stack.callback(_watch_merged_layers, model)
                    stack.enter_context(rewriting(model))
            return real(owner, *arguments, **options)

    return rewrite


def _merging(real: Any) -> Any:
    return _rewriting(real, may_change=lambda _: True)


def _unmerging(real: Any) -> Any:
    return _rewriting(real, may_change=lambda layer: layer.merged)


def _watch_merged_layers(model: Module) -> None:
    """PEFT unmerges a layer whose adapters are disabled as it runs, when the weights cannot be written to."""
    for layer in _adapted_layers(model):
        if (handle := vars(layer).pop(_WATCH, None)) is not None:
            handle.remove()
        if layer.merged:
            setattr(layer, _WATCH, layer.register_forward_pre_hook(partial(_unmerge_if_disabled, model)))


def _unmerge_if_disabled(model: Module, running: Any, _inputs: Any) -> None:
    if running.disable_adapters and running.merged:
        with rewriting(model):
            for layer in _adapted_layers(model):
                if layer.disable_adapters and layer.merged:
                    layer.unmerge()


install = hooks.once(
    {
        "peft.tuners.tuners_utils": {
            "BaseTuner.inject_adapter": _adding,
            "BaseTuner.merge_adapter": _merging,
            "BaseTuner.merge_and_unload": _merging,
            "BaseTuner.set_adapter": _unmerging,
            "BaseTuner.unmerge_adapter": _unmerging,
        },
        "peft.utils.hotswap": {"hotswap_adapter_from_state_dict": _loading},
        "peft.utils.other": {"ModulesToSaveWrapper.update": _adding},
        "peft.utils.save_and_load": {
            "get_peft_model_state_dict": _saving,
            "set_peft_model_state_dict": _loading,
        },
        "transformers.integrations.peft": {"PeftAdapterMixin.load_adapter": _loading},
        "diffusers.loaders.lora_base": {
            "LoraBaseMixin.fuse_lora": _merging,
            "LoraBaseMixin.unfuse_lora": _unmerging,
        },
        "diffusers.loaders.lora_pipeline": {"FluxLoraLoaderMixin.load_lora_weights": _loading},
        "diffusers.loaders.peft": {
            "PeftAdapterMixin.fuse_lora": _merging,
            "PeftAdapterMixin.load_lora_adapter": _loading,
            "PeftAdapterMixin.unfuse_lora": _unmerging,
        },
    }
)
