"""`from_pretrained`: transformers builds the model, and takes its weights from us.

Imports are local, to keep `import weightpack` quick.
"""

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.errors import misuse
from ..._core.sources import Path, Source, is_url, name_of, open_checkpoint
from ..._native import Checkpoint
from ..._resident import Mode

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# A configuration would swallow these, though they are meant for the model.
_MODEL_OPTIONS = ("dtype", "torch_dtype", "quantization_config")


def from_pretrained(
    source: Path,
    /,
    *,
    model_class: Any = None,
    base: Source | None = None,
    resident: Mode | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model from a packed or plain folder, or from the Hub. Nothing is unpacked to disk.

    The class is the one that `config.json` names, unless `model_class` gives another, or an `Auto` class.
    `base` is the model that an archive of differences needs: a path, or an address such as `hf://owner/name`.
    With `resident`, the weights stay compressed, and the options of `compress_model` apply. The other
    arguments are those of transformers' own `from_pretrained`.
    """
    import transformers

    from ..hub import find_weights

    name = os.fsdecode(source)
    if resident is None:
        load: Callable[..., Any] = _load
    else:
        from .resident import load_resident, take_settings

        load = partial(load_resident, name, take_settings(name, resident, kwargs))
    if name.startswith("hf://"):
        name, _, revision = name.removeprefix("hf://").partition("@")
        kwargs.update({"revision": revision} if revision else {})
    elif not os.path.isdir(name):
        _check_hub_id(name)
    hub = {key: kwargs.pop(key) for key in _HUB_OPTIONS if key in kwargs}
    subfolder, variant = kwargs.pop("subfolder", ""), kwargs.pop("variant", None)
    where = {**hub, "subfolder": subfolder}
    trusted = kwargs.pop("trust_remote_code", None)
    code = {"code_revision": kwargs.pop("code_revision", None), **where}

    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        for_model = {key: kwargs.pop(key) for key in _MODEL_OPTIONS if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, trust_remote_code=trusted, **code, **kwargs
        )
        kwargs = {key: value for key, value in kwargs.items() if key != "name_or_path"} | for_model
    model_class = _choose_class(name, config, model_class, code if trusted else None)
    if not issubclass(model_class, transformers.PreTrainedModel):
        model_class, config = _resolve_auto_class(model_class, config)
    if kwargs.get("generation_config") is None:
        kwargs["generation_config"] = _generation_config(name, where)

    checkpoint = open_checkpoint(find_weights(name, subfolder, variant, **hub), base)
    loaded = load(checkpoint, partial(model_class.from_pretrained, None, config=config, **kwargs))
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    return loaded


def _load(checkpoint: Checkpoint, build: Callable[..., Any]) -> Any:
    from .deferred import deferred_state_dict

    with deferred_state_dict(checkpoint) as state_dict:
        return build(state_dict=state_dict)


def _check_hub_id(name: str) -> None:
    if os.path.exists(name):
        raise misuse(name, None, "a model's folder is needed, with its config.json")
    if is_url(name):
        raise misuse(name_of(name), None, "a model must be in a folder or on the Hub")
    if os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", name)


def _choose_class(name: str, config: Any, wanted: Any, code: dict[str, Any] | None) -> Any:
    """`code` says where the repository's own code is, if the caller trusts it."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    architecture = (config.architectures or ["AutoModel"])[0]
    if code is not None:
        for auto, reference in getattr(config, "auto_map", {}).items():
            by_name = isinstance(reference, str) and architecture in (auto, reference.rpartition(".")[2])
            if by_name if wanted is None else auto == wanted.__name__:
                return get_class_from_dynamic_module(reference, name, **code)
    found = wanted or getattr(transformers, architecture, None)
    if found is None:
        raise misuse(name, None, f"transformers has no {architecture}; pass model_class or trust_remote_code")
    return found


def _resolve_auto_class(auto: Any, config: Any) -> tuple[Any, Any]:
    """An `Auto` class cannot load without a path, but it can show which class it would choose."""
    import copy

    import torch

    with torch.device("meta"):
        probe = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    if type(probe.config) is type(config):
        return type(probe), config
    # The language model within a multimodal one.
    text = copy.deepcopy(config.get_text_config())
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return type(probe), text


def _generation_config(name: str, where: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(name, **where)
    except OSError:
        # Older models keep these settings in config.json.
        try:
            return GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True, **where)
        except (OSError, ValueError):
            return None
