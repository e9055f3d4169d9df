"""Holding `reload_weights` to the rules of a first load.

vLLM itself would keep the old values of a weight that the checkpoint lacks, and leave a missing part of a
merged one as whatever was in that memory.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.nn import Module

from ..._core import bad_argument, release_loaders
from .. import hooks
from ..view import showing
from .batching import Batcher
from .failed_reloads import LAYERS, WORKER, reloading, watch_reloads
from .tiling import mark_unwritten

# The weights that each model took from its first checkpoint.
_first_loaded: "weakref.WeakKeyDictionary[Module, set[str]]" = weakref.WeakKeyDictionary()


def note_first_load(model: Module, loaded: set[str]) -> None:
    _first_loaded[model] = loaded & {name for name, _ in model.named_parameters()}


@cache
def check_reloads() -> None:
    watch_reloads()
    table: dict[str, dict[str, hooks.Wrap]] = {LAYERS: {"materialize_layer": _marking_unwritten}}
    if WORKER in sys.modules:
        table[WORKER] = {"Worker.reload_weights": _checking_files}
    hooks.install(table)


def _marking_unwritten(real: Any) -> Any:
    """So a gap shows when the weight goes into its tiles."""

    def materialize_layer(layer: Any, *arguments: Any, **options: Any) -> None:
        empty = [name for name in getattr(layer, "tiled_weights", {}) if getattr(layer, name).is_meta]
        real(layer, *arguments, **options)
        for name in empty:
            mark_unwritten(getattr(layer, name))

    return materialize_layer


def _checking_files(real: Any) -> Any:
    def reload_weights(worker: Any, *arguments: Any, **options: Any) -> Any:
        # A caller who brings the tensors may mean to replace only some.
        if (arguments[0] if arguments else options.get("weights_iterator")) is not None:
            with reloading(is_whole=False):
                return real(worker, *arguments, **options)
        with reloading(is_whole=True), reloading_from_files(worker.model_runner.get_model()):
            return real(worker, *arguments, **options)

    return reload_weights


@contextmanager
def reloading_from_files(model: Any) -> Iterator[None]:
    """The block reads in batches, and fails if the folder changes meanwhile or lacks a weight."""
    if (expected := _first_loaded.get(model)) is None:
        # vLLM does not know which weights a quantised model needs.
        with showing():
            yield
        return
    missing, load_weights = set(), model.load_weights
    replaced = vars(model).get("load_weights")

    def noting_missing(*arguments: Any, **options: Any) -> Any:
        if (loaded := load_weights(*arguments, **options)) is not None:
            # LoRA has wrapped the layers since the first load.
            missing.update(expected - {name.replace(".base_layer.", ".") for name in loaded})
        return loaded

    model.load_weights = noting_missing
    try:
        with showing(), Batcher():
            yield
    finally:
        del model.load_weights
        if replaced is not None:
            model.load_weights = replaced
        release_loaders()
    if missing:
        raise bad_argument(None, min(missing), "the checkpoint lacks this weight")
