"""What transformers needs besides the view: it chooses its files, and we decode them where it wants them."""

import functools
import inspect
import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._core import WeightpackError, bad_argument
from .. import hooks
from ..view import View, as_one_load, current, keep_serving, reading_with
from . import optimizer_file

if TYPE_CHECKING:
    from .deferred import Weights

_Supplier = Callable[[View], "Weights"]
# What `weightpack.from_pretrained` wants the weights to come from.
_supplier: ContextVar[_Supplier | None] = ContextVar("weightpack.supplier", default=None)
# It is set while transformers fills a model.
_weights: ContextVar["Weights | None"] = ContextVar("weightpack.weights", default=None)


def supplying(supplier: _Supplier) -> AbstractContextManager[None]:
    return hooks.setting(_supplier, supplier)


def _from_pretrained(real: Any) -> Any:
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise WeightpackError(f"weightpack needs transformers 5, and this is {transformers.__version__}")

    return as_one_load(real)


def _fill_model(real: Any) -> Any:
    signature = inspect.signature(real)

    @functools.wraps(real)
    def _load_pretrained_model(*arguments: Any, **options: Any) -> Any:
        from transformers.integrations import is_deepspeed_zero3_enabled

        from .deferred import Weights

        view = current()
        # ZeRO-3 hands the weights to PyTorch's own loading, which needs real tensors.
        if view is None or is_deepspeed_zero3_enabled():
            return real(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        model, files = given["model"], given["checkpoint_files"] or []
        devices = {str(device) for device in (given["load_config"].device_map or {}).values()}
        for file in filter(os.path.isfile, files):
            # Those that transformers reads by itself must be of one moment too.
            view.stored_weights(os.fspath(file))
        supplier = _supplier.get()
        is_for_gpu = any(device.isdecimal() or device.startswith("cuda") for device in devices)
        if supplier is None and not is_for_gpu and not any(view.is_packed(os.fspath(file)) for file in files):
            # Mapping a plain file serves the CPU best.
            return real(*arguments, **options)
        weights = (supplier or Weights)(view)
        weights.check(model)
        with closing(weights), hooks.setting(_weights, weights), reading_with(weights.open):
            loaded = real(*arguments, **options)
        if "disk" in devices:
            # Offloaded weights are read from the checkpoint's own files at each use.
            keep_serving([file for file in weights.files if view.is_packed(file.path)], model)
        return loaded

    return _load_pretrained_model


def _mark_rounded(real: Any) -> Any:
    """Rounded weights keep their mark when they are restored, and transformers may then read them itself."""
    signature = inspect.signature(real)

    def _load_pretrained_model(*arguments: Any, **options: Any) -> Any:
        loaded = real(*arguments, **options)
        if (view := current()) is not None:
            given = signature.bind(*arguments, **options).arguments
            for file in map(os.fspath, given["checkpoint_files"] or []):
                if view.lossy is None and file.endswith(".safetensors"):
                    # safetensors reads some files that we do not.
                    with suppress(WeightpackError):
                        view.checkpoint(file)
            if view.lossy is not None:
                given["model"].config.weightpack_lossy = view.lossy
        return loaded

    return _load_pretrained_model


def _load_state_dict(real: Any) -> Any:
    def load_state_dict(checkpoint_file: Any, *arguments: Any, **options: Any) -> Any:
        weights, path = _weights.get(), os.fspath(checkpoint_file)
        if weights is not None and not (
            arguments or "map_location" in options or path.endswith(".safetensors")
        ):
            # PyTorch says what the pickle holds, or refuses it, and reads no values.
            outline = real(checkpoint_file, map_location="meta", **options)
            if (deferred := _defer_pickled(path, outline, weights)) is not None:
                return deferred
        return real(checkpoint_file, *arguments, **options)

    return load_state_dict


def _defer_pickled(path: str, outline: Any, weights: "Weights") -> dict[str, Any] | None:
    """There is none unless the file is a flat dictionary of plain tensors, which we list just as PyTorch
    does."""
    import torch

    from ..._frameworks.torch import NAMES

    def is_plain(value: Any) -> bool:
        return type(value) is torch.Tensor and not (value.is_conj() or value.is_neg())

    if not isinstance(outline, dict) or not all(map(is_plain, outline.values())):
        return None
    try:
        tensors = weights.view.checkpoint(path).tensors()
    except WeightpackError:
        # PyTorch reads some files that we do not.
        return None
    theirs = {name: (NAMES.get(value.dtype), list(value.shape)) for name, value in outline.items()}
    if theirs != {tensor.name: (tensor.dtype, tensor.shape) for tensor in tensors}:
        return None
    return {tensor.name: weights.defer(tensor) for tensor in tensors}


def _has_file(real: Any) -> Any:
    """It sends its own request, and so passes the Hub's client by."""

    def has_file(path_or_repo: Any, filename: str, *arguments: Any, **options: Any) -> Any:
        if real(path_or_repo, filename, *arguments, **options):
            return True
        return current() is not None and real(path_or_repo, f"{filename}.wpk", *arguments, **options)

    return has_file


def _load_optimizer(real: Any) -> Any:
    def _load_optimizer_and_scheduler(self: Any, checkpoint: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return real(self, checkpoint, *arguments, **options)
        except pickle.UnpicklingError:
            view, file = current(), Path(checkpoint, optimizer_file.NAME)
            # `pack_checkpoints` resumes as one load, and then it is another file that has failed.
            if view is None or view.is_one_load or not optimizer_file.is_stand_in(file):
                raise
            raise bad_argument(os.fspath(file), None, optimizer_file.HINT) from None

    return _load_optimizer_and_scheduler


install = hooks.once(
    {
        "transformers.modeling_utils": {
            "PreTrainedModel.from_pretrained": _from_pretrained,
            "PreTrainedModel._load_pretrained_model": lambda real: _mark_rounded(_fill_model(real)),
            "load_state_dict": _load_state_dict,
        },
        "transformers.trainer": {"Trainer._load_optimizer_and_scheduler": _load_optimizer},
        "transformers.utils.hub": {"has_file": _has_file},
    }
)
