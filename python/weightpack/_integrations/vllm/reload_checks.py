"""Holding `reload_weights` to the rules of a first load.

vLLM itself would keep the old values of a weight that the checkpoint lacks, and leave a missing part of a
merged one as whatever was in that memory.
"""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.nn import Module

from ..._core import bad_argument, release_loaders
from .. import hooks
from ..view import showing
from .batching import Batcher
from .failed_reloads import RELOAD, WORKER, reloading
from .loaded import not_among
from .tiling import mark_unwritten, refuse_cast

# The weights that each model took from its first checkpoint.
_first_loaded: "weakref.WeakKeyDictionary[Module, set[str]]" = weakref.WeakKeyDictionary()
# The layers that are taking a checkpoint's files. A trainer's tensors and a draft's may be cast.
_from_files: ContextVar[Collection[Module]] = ContextVar("weightpack.from_files", default=())


def note_first_load(model: Module, loaded: set[str]) -> None:
    names = {name for name, _ in model.named_parameters()}
    _first_loaded[model] = names - not_among(names, loaded)


def _checking_tiled(real: Any) -> Any:
    def materialize_layer(layer: Any, info: Any, *arguments: Any, **options: Any) -> None:
        tiled = getattr(layer, "tiled_weights", {})
        for name, load in info.loaded_weights if layer in _from_files.get() else ():
            if name in tiled:
                refuse_cast([*load.args, *load.kwargs.values()], tiled[name][0])
        empty = [name for name in tiled if getattr(layer, name).is_meta]
        real(layer, info, *arguments, **options)
        # So a gap shows when the weight goes into its tiles.
        for name in empty:
            mark_unwritten(getattr(layer, name))

    return materialize_layer


def _checking_files(real: Any) -> Any:
    def reload_weights(
        worker: Any,
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
        **options: Any,
    ) -> Any:
        reload = partial(real, worker, weights_iterator, weights_path, is_checkpoint_format, **options)
        # Weights in kernel format are written at once, and the model's other workers may have taken theirs.
        has_begun = not is_checkpoint_format or worker.vllm_config.parallel_config.world_size > 1
        # A caller who brings the tensors may mean to replace only some.
        if weights_iterator is not None:
            with reloading(is_whole=False, has_begun=has_begun):
                return reload()
        with reloading(is_whole=True, has_begun=has_begun), _reading_files(worker.model_runner.get_model()):
            return reload()

    return reload_weights


check_reloads = hooks.once(
    {
        f"{RELOAD}.meta": {"materialize_layer": _checking_tiled},
        WORKER: {"Worker.reload_weights": _checking_files},
    }
)


@contextmanager
def _reading_files(model: Any) -> Iterator[None]:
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
            missing.update(not_among(expected, loaded))
        return loaded

    model.load_weights = noting_missing
    try:
        with showing(), Batcher(), hooks.setting(_from_files, set(model.modules())):
            yield
    finally:
        del model.load_weights
        if replaced is not None:
            model.load_weights = replaced
        release_loaders()
    if missing:
        raise bad_argument(None, min(missing), "the checkpoint lacks this weight")
