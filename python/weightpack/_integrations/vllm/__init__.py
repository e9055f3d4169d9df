"""The vLLM plugin. Importing it imports nothing of vLLM; `register` does."""

import os
import sys
from functools import cache
from typing import Any

from .. import hooks
from ..enable import enable
from ..view import is_in_store, mirror_of
from .refusals import is_too_old, refusal, refusing_old_vllm

# An engine's other processes also look for files, before they have been told the load format.
_IN_USE = "WEIGHTPACK_SERVES_VLLM"


@cache
def register() -> None:
    """vLLM calls this in each of its processes, sometimes more than once."""
    if is_too_old():
        # It may lack what is imported below, and an error here would stop runs that do not use us.
        hooks.install({"vllm.engine.arg_utils": {"EngineArgs.create_engine_config": refusing_old_vllm}})
        return

    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from .loader import WeightpackModelLoader
    from .quantization import WeightpackConfig

    register_model_loader("weightpack")(WeightpackModelLoader)
    register_quantization_config("weightpack")(WeightpackConfig)
    WeightTransferEngineFactory.register_engine(
        "weightpack", f"{__name__}.transfer", "WeightpackTransferEngine"
    )
    entries = ("EngineArgs.create_engine_config", "EngineArgs.create_model_config")
    hooks.install({"vllm.engine.arg_utils": dict.fromkeys(entries, _if_asked_for)})
    if os.environ.get(_IN_USE):
        show_originals()


@cache
def show_originals() -> None:
    """vLLM reads weight files outside its loader too, for the dtype, ties, quantised layers, Mistral's layout
    and projectors, and takes their absence for an answer. So all of it must see the original files."""
    enable()
    os.environ[_IN_USE] = "1"
    # It remembers what it has found in each folder.
    for name in ("vllm.transformers_utils.config", "vllm.transformers_utils.repo_utils"):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else []:
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def _if_asked_for(real: Any) -> Any:
    def create(self: Any, *arguments: Any, **options: Any) -> Any:
        if str(self.quantization).lower() == "weightpack":
            _prepare_for_tiles(self)
        if str(self.load_format).lower() == "weightpack":
            show_originals()
            _use_mirrors(self)
        return real(self, *arguments, **options)

    return create


def _use_mirrors(arguments: Any) -> None:
    """vLLM would hand an address in a store to another loader, which knows no archives."""
    if is_in_store(arguments.model):
        arguments.served_model_name = arguments.served_model_name or arguments.model
    for setting in ("model", "tokenizer", "hf_config_path"):
        if is_in_store(address := getattr(arguments, setting)):
            setattr(arguments, setting, mirror_of(address))
    draft = arguments.speculative_config
    if isinstance(draft, dict) and is_in_store(draft.get("model")):
        arguments.speculative_config = draft | {"model": mirror_of(draft["model"])}


def _prepare_for_tiles(arguments: Any) -> None:
    """Only our loader tiles a layer as it loads, and only vLLM's layerwise reload hands us whole layers."""
    from vllm import envs

    if (load_format := str(arguments.load_format).lower()) not in ("auto", "weightpack"):
        raise refusal(f"it has its own loader, and the load format is {load_format}")
    arguments.load_format = "weightpack"
    if getattr(envs, "VLLM_RELOAD_MODE", None) == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"
