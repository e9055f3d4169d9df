"""Finding a model's weights in a folder, or fetching them from the Hugging Face Hub."""

import errno
import json
import os
from typing import Any

from .._core.errors import FormatError


def _names(variant: str | None) -> tuple[str, str]:
    """What transformers calls a single file, and a shard index."""
    infix = f".{variant}" if variant else ""
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def _in_folder(folder: str, variant: str | None) -> str:
    if not variant:
        return folder
    single, index = (os.path.join(folder, name) for name in _names(variant))
    return next(filter(os.path.lexists, [f"{single}.wpk", single, index]), f"{single}.wpk")


def _shards(index: str) -> list[str]:
    try:
        with open(index, encoding="utf-8-sig") as file:
            return sorted(set(json.load(file)["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        raise FormatError._about(index, None, f"not a valid shard index: {cause!r}") from None


def find_weights(model: str, subfolder: str | None = None, variant: str | None = None, **options: Any) -> str:
    """A local path that `safe_open` takes. From the Hub it fetches archives where the repository has them,
    and no other copy of the weights. The options are those of `hf_hub_download`."""
    if os.path.isdir(model):
        return _in_folder(os.path.join(model, subfolder) if subfolder else model, variant)

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(*names: str) -> str | None:
        for name in names:
            try:
                return str(hf_hub_download(model, name, subfolder=subfolder or None, **options))
            except EntryNotFoundError:
                continue
        return None

    single, index = _names(variant)
    path = fetch(f"{single}.wpk", single, index)
    if path is None:
        raise FileNotFoundError(errno.ENOENT, f"no {single}.wpk, {single} or {index} was found", model)
    if path.endswith(index):
        # The cache names each snapshot after its commit. Asking for that keeps a push from mixing versions.
        snapshot = os.path.dirname(path).removesuffix(os.path.normpath(subfolder) if subfolder else "")
        options["revision"] = os.path.basename(os.path.normpath(snapshot))
        # Opening the index reports a shard that is missing.
        for shard in _shards(path):
            fetch(f"{shard}.wpk", shard)
    return path
