"""What diffusers needs besides the view: it chooses its files, and we decode them where it wants them."""

import inspect
import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from .. import hooks
from ..view import as_one_load, current

if TYPE_CHECKING:
    from ..resident_load import ResidentLoad
    from .weights import Weights

_resident: ContextVar["ResidentLoad | None"] = ContextVar("weightpack.diffusers.resident", default=None)
# It is set while diffusers loads one model.
_weights: ContextVar["Weights | None"] = ContextVar("weightpack.diffusers.weights", default=None)


def compressing(load: "ResidentLoad | None") -> AbstractContextManager[None]:
    """In this thread, the weights of the models that diffusers loads arrive compressed."""
    return hooks.setting(_resident, load)


def _from_pretrained(real: Any) -> Any:
    def from_pretrained(*arguments: Any, **options: Any) -> Any:
        from .weights import Weights

        view = current()
        if view is None:
            return real(*arguments, **options)
        with hooks.setting(_weights, Weights(view, options, _resident.get())):
            return real(*arguments, **options)

    return as_one_load(from_pretrained)


def _fill_model(real: Any) -> Any:
    signature = inspect.signature(real)

    def _load_pretrained_model(*arguments: Any, **options: Any) -> Any:
        weights = _weights.get()
        if weights is None:
            return real(*arguments, **options)
        given = signature.bind(*arguments, **options)
        # Its threads would not see this one's view, and each file is read by several of ours.
        if "is_parallel_loading_enabled" in given.arguments:
            given.arguments["is_parallel_loading_enabled"] = False
        with weights.filling(given.arguments["model"]):
            return real(*given.args, **given.kwargs)

    return _load_pretrained_model


def _load_state_dict(real: Any) -> Any:
    def load_state_dict(checkpoint_file: Any, *arguments: Any, **options: Any) -> Any:
        weights = _weights.get()
        if weights is not None and isinstance(checkpoint_file, str | os.PathLike):
            path = os.fspath(checkpoint_file)
            if path.endswith(".safetensors") and (state := weights.read(path)) is not None:
                return state
        return real(checkpoint_file, *arguments, **options)

    return load_state_dict


install = hooks.once(
    {
        "diffusers.models.model_loading_utils": {"load_state_dict": _load_state_dict},
        "diffusers.models.modeling_utils": {
            "ModelMixin.from_pretrained": _from_pretrained,
            "ModelMixin._load_pretrained_model": _fill_model,
        },
        # A pipeline is many files, which must all be of one moment.
        "diffusers.pipelines.pipeline_utils": {"DiffusionPipeline.from_pretrained": as_one_load},
    }
)
