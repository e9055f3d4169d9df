"""`from_pretrained`: transformers' own, shown the folder as it was before packing.

Imports are local, to keep `import weightpack` quick.
"""

import errno
import json
import os
import re
from typing import Any
from urllib.parse import unquote

from ..._core import Path, Source, bad_argument, is_url, name_of, open_base, refuse_mistyped_url
from ..._resident import Mode
from ..view import showing
from . import hooks

# The arguments that say where a configuration is.
_WHERE = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# It matches no address with a user or a query, whose secrets transformers would put in a message.
_ADDRESS = re.compile(
    r"hf://(?!(?:buckets|datasets|spaces)/)(?:models/)?"
    r"(?P<id>[\w.-]+/[\w.-]+|[\w.-]+(?=[^/]*$))"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/?#]+|[^/?#]+))?"
    r"(?:/(?P<subfolder>[^?#]*))?"
)


def from_pretrained(
    source: Path,
    /,
    *,
    model_class: Any = None,
    base: Source | None = None,
    resident: Mode | None = None,
    **kwargs: Any,
) -> Any:
    """Loads from a packed or plain folder, or from the Hub, the model that transformers would load from the
    original. Nothing is unpacked to disk.

    The class is the one that `config.json` names, unless `model_class` gives another, or an `Auto` class.
    `base` is the model that an archive of differences needs: a path, or an address such as `hf://owner/name`.
    With `resident`, the weights stay compressed, and the options of `compress_model` apply. The other
    arguments are those of transformers' own `from_pretrained`.
    """
    from .deferred import Weights

    hooks.install()
    name = _model_name(os.fsdecode(source), kwargs)

    def load() -> Any:
        with showing(open_base(base)):
            chosen = model_class or _named_class(name, kwargs)
            return chosen.from_pretrained(name, **kwargs)

    if resident is None:
        with hooks.supplying(Weights):
            return load()

    from .resident import ResidentLoad

    compressing = ResidentLoad(name, resident, kwargs)
    with hooks.supplying(compressing.weights), compressing.watching():
        loaded = load()
    compressing.finish(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _model_name(source: str, kwargs: dict[str, Any]) -> str:
    """What transformers calls the model. The other parts of an `hf://` address become arguments."""
    if address := _ADDRESS.fullmatch(source):
        if address["revision"]:
            kwargs["revision"] = unquote(address["revision"])
        if address["subfolder"]:
            kwargs["subfolder"] = "/".join(
                filter(None, [address["subfolder"].rstrip("/"), kwargs.get("subfolder")])
            )
        return address["id"]
    if not os.path.isdir(source):
        _check_hub_id(source, kwargs)
    return source


def _check_hub_id(name: str, kwargs: dict[str, Any]) -> None:
    if is_url(name):
        raise bad_argument(name_of(name), None, "a model must be in a folder or on the Hub")
    refuse_mistyped_url(name)
    if os.path.exists(name) or os.path.isfile(f"{name}.wpk"):
        # transformers takes one weight file if it is given the configuration.
        if kwargs.get("config") is None or name.endswith(".wpk"):
            raise bad_argument(name, None, "a model's folder is needed, with its config.json")
    elif os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", name)


def _named_class(name: str, kwargs: dict[str, Any]) -> Any:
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
