"""Stopping a worker whose reload has failed midway. Its CUDA graphs would go on with a mix of two models."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from ..._core import WeightpackError
from .. import hooks

WORKER, RELOAD = "vllm.v1.worker.gpu_worker", "vllm.model_executor.model_loader.reload"
_LAYERWISE = f"{RELOAD}.layerwise"


@dataclass
class _Reload:
    has_begun: bool
    # The models whose layers vLLM has taken apart. A draft may be among them.
    layerwise: list[Module] = field(default_factory=list)


_reload: ContextVar[_Reload | None] = ContextVar("weightpack.reload", default=None)
# Why the last reload failed, unless a whole one has succeeded since.
_failure: str | None = None


def _noting_start(real: Any) -> Any:
    def start(*arguments: Any, **options: Any) -> Any:
        if reload := _reload.get():
            reload.has_begun = True
        return real(*arguments, **options)

    return start


def _starting_afresh(real: Any) -> Any:
    def initialize(model: Module, *arguments: Any, **options: Any) -> Any:
        if reload := _reload.get():
            reload.layerwise.append(model)
            # Another weight-transfer engine may have given up midway.
            _drop_unfinished(model)
        return real(model, *arguments, **options)

    return _noting_start(initialize)


def _drop_unfinished(model: Module) -> None:
    """vLLM keeps the tensors that an unfinished layer has been given, and would load them into the next
    model. Such a layer gets its own parameters back."""
    layerwise = sys.modules[_LAYERWISE]
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.kernel_tensors is not None:
            layerwise._place_kernel_tensors(layer, info)
            info.reset()


def _unless_mixed(real: Any) -> Any:
    def execute_model(*arguments: Any, **options: Any) -> Any:
        if _failure is not None:
            cause = f"the model may be partly old and partly new, since its reload failed: {_failure}"
            raise WeightpackError._about(None, None, cause)
        return real(*arguments, **options)

    return execute_model


watch_reloads = hooks.once(
    {
        _LAYERWISE: {"initialize_layerwise_reload": _starting_afresh},
        # Only newer vLLM has this module, and there it is the default for raw weights.
        f"{RELOAD}.direct": {"begin_direct_reload": _noting_start},
        WORKER: {"Worker.execute_model": _unless_mixed},
    }
)


@contextmanager
def reloading(is_whole: bool, has_begun: bool = False) -> Iterator[None]:
    """If the block fails once weights may have changed, the worker serves no more until a whole reload.

    They may have from when vLLM starts its reload, or with `has_begun` from the first.
    """
    global _failure
    reload = _Reload(has_begun)
    try:
        with hooks.setting(_reload, reload):
            yield
    except BaseException as failure:
        if reload.has_begun:
            _failure = str(failure)
        for model in reload.layerwise:
            _drop_unfinished(model)
        raise
    if is_whole:
        _failure = None
