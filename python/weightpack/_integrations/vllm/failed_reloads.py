"""Stopping a worker whose reload has failed midway. Its CUDA graphs would go on with a mix of two models."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..._core import WeightpackError
from .. import hooks

WORKER, LAYERS = "vllm.v1.worker.gpu_worker", "vllm.model_executor.model_loader.reload.meta"
_layers_reloaded = 0
# Why the last reload failed, unless a whole one has succeeded since.
_failure: str | None = None


@cache
def watch_reloads() -> None:
    table: dict[str, dict[str, hooks.Wrap]] = {LAYERS: {"materialize_layer": _counting}}
    if WORKER in sys.modules:
        table[WORKER] = {"Worker.execute_model": _unless_mixed}
    hooks.install(table)


def _counting(real: Any) -> Any:
    def materialize_layer(*arguments: Any, **options: Any) -> Any:
        global _layers_reloaded
        _layers_reloaded += 1
        return real(*arguments, **options)

    return materialize_layer


def _unless_mixed(real: Any) -> Any:
    def execute_model(*arguments: Any, **options: Any) -> Any:
        if _failure is not None:
            cause = f"the model is partly old and partly new, since its reload failed: {_failure}"
            raise WeightpackError._about(None, None, cause)
        return real(*arguments, **options)

    return execute_model


def stop_serving(failure: BaseException) -> None:
    global _failure
    _failure = str(failure)


@contextmanager
def reloading(is_whole: bool) -> Iterator[None]:
    """If the block fails once it has replaced a layer, the worker serves no more until a whole reload."""
    global _failure
    before = _layers_reloaded
    try:
        yield
    except BaseException as failure:
        if _layers_reloaded != before:
            stop_serving(failure)
        raise
    if is_whole:
        _failure = None
