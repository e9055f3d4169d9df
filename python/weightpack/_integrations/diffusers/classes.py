"""Telling a folder of diffusers from one of transformers, and finding the class that it names."""

import json
import os
from importlib.util import find_spec
from typing import Any

from ..._core import bad_argument

_WHERE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def is_of_diffusers(model_class: Any) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in getattr(model_class, "__mro__", ()))


def named_class(name: str, kwargs: dict[str, Any]) -> Any:
    """The class that loads it, or `None` if it is not a pipeline or a model of diffusers."""
    has_diffusers = find_spec("diffusers") is not None
    if (
        kwargs.get("config") is not None
        or kwargs.get("gguf_file")
        or not (has_diffusers or os.path.isdir(name))
    ):
        return None
    config = _read_json(name, "config.json", kwargs)
    if "model_type" in config or "architectures" in config:
        return None
    is_pipeline = "_class_name" in _read_json(name, "model_index.json", kwargs)
    if not is_pipeline and "_class_name" not in config:
        return None
    if not has_diffusers:
        raise bad_argument(name, None, "it is a model of diffusers, which is not installed")
    import diffusers

    if is_pipeline:
        return diffusers.DiffusionPipeline
    return getattr(diffusers, str(config["_class_name"]), diffusers.AutoModel)


def _read_json(name: str, file_name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """It is empty if the file cannot be had. The library that then loads the model says why."""
    try:
        if os.path.isdir(name):
            path = os.path.join(name, kwargs.get("subfolder") or "", file_name)
        else:
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(name, file_name, **{key: kwargs[key] for key in _WHERE if key in kwargs})
        with open(path, encoding="utf-8") as file:
            found = json.load(file)
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def read_dtypes(kwargs: dict[str, Any]) -> None:
    """transformers takes a dtype by its name. diffusers would make float32 of that."""
    import torch

    for key in "dtype", "torch_dtype":
        if isinstance(name := kwargs.get(key), str):
            kwargs[key] = getattr(torch, name, None)
            if not isinstance(kwargs[key], torch.dtype):
                raise bad_argument(
                    None, None, f"{key} is {name!r}, and diffusers needs one such as 'bfloat16'"
                )
