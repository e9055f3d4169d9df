"""`from_pretrained`: that of transformers or diffusers, shown the folder as it was before packing.

Imports are local, to keep `import weightpack` quick.
"""

import errno
import os
import re
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote

from .._core import Path, Source, bad_argument, is_url, name_of, open_base, refuse_mistyped_url
from .._resident import Mode
from .compress_model import make_resident
from .diffusers import classes as diffusers_classes
from .diffusers import hooks as diffusers_hooks
from .transformers import classes as transformers_classes
from .transformers import hooks as transformers_hooks
from .view import is_in_store, mirror_of, showing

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
    """Loads from a packed or plain folder, the Hub or a store the model or pipeline that transformers or
    diffusers would load from the original. Nothing is unpacked to disk.

    The class is the one that `config.json` or `model_index.json` names, unless `model_class` gives another,
    or an `Auto` class. `base` is the model that an archive of differences needs: a path, or an address such
    as `hf://owner/name`. With `resident`, the weights stay compressed, and the options of `compress_model`
    apply. The other arguments are those of the library's own `from_pretrained`.
    """
    from .resident_load import ResidentLoad
    from .transformers.deferred import Weights
    from .transformers.resident import supplying_compressed

    transformers_hooks.install()
    name = _model_name(os.fsdecode(source), kwargs)
    compressing = None if resident is None else ResidentLoad(name, resident, kwargs)
    with ExitStack() as stack:
        stack.enter_context(
            transformers_hooks.supplying(Weights)
            if compressing is None
            else supplying_compressed(compressing)
        )
        stack.enter_context(showing(open_base(base)))
        chosen = (
            model_class
            or diffusers_classes.named_class(name, kwargs)
            or transformers_classes.named_class(name, kwargs)
        )
        if diffusers_classes.is_of_diffusers(chosen):
            diffusers_hooks.install()
            diffusers_classes.read_dtypes(kwargs)
            stack.enter_context(diffusers_hooks.compressing(compressing))
        loaded = chosen.from_pretrained(name, **kwargs)
    if compressing is not None:
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        make_resident(model, compressing.settings, compressing.packer)
    return loaded


def _model_name(source: str, kwargs: dict[str, Any]) -> str:
    """What the libraries call the model. The other parts of an `hf://` address become arguments."""
    if is_in_store(source):
        return mirror_of(source)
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
        raise bad_argument(name_of(name), None, "a model must be in a folder, on the Hub or in a store")
    refuse_mistyped_url(name)
    if os.path.exists(name) or os.path.isfile(f"{name}.wpk"):
        # transformers takes one weight file if it is given the configuration.
        if kwargs.get("config") is None or name.endswith(".wpk"):
            raise bad_argument(name, None, "a model's folder is needed, with its config.json")
    elif os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", name)
