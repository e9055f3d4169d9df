"""Finding the class of transformers that a model's configuration names."""

import json
import os
from typing import Any

from ..._core import bad_argument

# The arguments that say where a configuration is.
_WHERE = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def named_class(name: str, kwargs: dict[str, Any]) -> Any:
    """The class that the configuration names, or the `Auto` class that leads to the model's own code."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    config = _configuration(name, kwargs)
    architectures = config.get("architectures")
    if not architectures and kwargs.get("gguf_file"):
        # A GGUF file names no class, and holds a language model with its head.
        is_causal = config.get("model_type") not in ("t5", "umt5")
        return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    architecture = (architectures or ["AutoModel"])[0]
    if kwargs.get("trust_remote_code"):
        for auto, reference in (config.get("auto_map") or {}).items():
            if isinstance(reference, str) and architecture in (auto, reference.rpartition(".")[2]):
                where = {key: kwargs[key] for key in (*_WHERE, "code_revision") if key in kwargs}
                return getattr(transformers, auto, None) or get_class_from_dynamic_module(
                    reference, name, **where
                )
    if (found := getattr(transformers, architecture, None)) is None:
        raise bad_argument(
            name, None, f"transformers has no {architecture}; pass model_class or trust_remote_code"
        )
    # Only an `Auto` class takes it.
    kwargs.pop("code_revision", None)
    return found


def _configuration(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """It serves only to name the class. That class then reads the configuration for itself."""
    from transformers import PreTrainedConfig
    from transformers.utils import find_adapter_config_file

    config = kwargs.get("config")
    if isinstance(config, PreTrainedConfig):
        if config.architectures or os.path.isfile(name):
            return dict(config.to_dict())
        # One that was made in code names no class, and `config.json` may.
        config = None
    where = {key: kwargs[key] for key in _WHERE if kwargs.get(key) is not None}
    found, _ = PreTrainedConfig.get_config_dict(config or name, gguf_file=kwargs.get("gguf_file"), **where)
    if (
        not found
        and kwargs.get("config") is None
        and (adapter := find_adapter_config_file(name, **where | (kwargs.get("adapter_kwargs") or {})))
    ):
        with open(adapter, encoding="utf-8") as file:
            found, _ = PreTrainedConfig.get_config_dict(json.load(file)["base_model_name_or_path"], **where)
    return dict(found)
