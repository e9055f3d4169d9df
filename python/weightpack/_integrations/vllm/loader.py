"""The model loader behind `--load-format weightpack`, and so behind `--quantization weightpack`."""

import copy
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Literal

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._core import prepare_loader, release_loaders
from ..view import showing
from . import show_originals
from .batching import Batcher
from .failed_reloads import watch_reloads
from .files import giving_unread_tensors, hook_pytorch_files
from .raw_weights import mark_raw_weights, refuse_unwritten
from .refusals import check_settings, refusal
from .reload_checks import check_reloads, note_first_load
from .unread import read_those_kept

# What this loader is doing with a model. Only the layers that it builds can go into tiles.
stage: ContextVar[Literal["building", "loading"] | None] = ContextVar("stage", default=None)


class WeightpackModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, which chooses the files and checks the weights. We decode them on its GPU."""

    def __init__(self, load_config: Any) -> None:
        show_originals()
        hook_pytorch_files()
        load_config = copy.copy(load_config)
        load_config.load_format = "auto"
        # On a network file system vLLM would otherwise read each file once more, to warm the page cache.
        load_config.safetensors_load_strategy = load_config.safetensors_load_strategy or "lazy"
        super().__init__(load_config)
        self._is_tiling = False
        self._batcher = Batcher()
        self._reported_as_loaded: set[str] = set()

    def load_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **options: Any) -> Any:
        if model_config.quantization == "weightpack":
            check_settings(vllm_config)
        watch_reloads()
        check_reloads()
        token = stage.set("building")
        try:
            # vLLM logs a failure to read a projector, and goes on without it. This makes it stop the load.
            with showing(), ThreadPoolExecutor(1) as helper:
                if vllm_config.device_config.device_type == "cuda":
                    # This runs while the model is being built. If it fails, so does the load, which says why.
                    helper.submit(prepare_loader, torch.cuda.current_device())
                return super().load_model(vllm_config, model_config, *arguments, **options)
        finally:
            stage.reset(token)
            # Their memory can go to the KV cache.
            release_loaders()

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if stage.get():
            stage.set("loading")
        self._batcher = Batcher()
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        # A draft model's layers may have taken their method from the main model's configuration.
        has_ours = any(type(method).__module__.startswith(__package__) for method in methods)
        self._is_tiling = has_ours or model_config.quantization == "weightpack"
        # A quantised model has parameters of its own, and a draft may borrow some.
        is_whole = model_config.quantization in (None, "weightpack") and model_config.runner_type != "draft"
        marked = mark_raw_weights(model) if is_whole and stage.get() else {}
        if self._is_tiling:
            self._load_into_tiles(model, model_config)
        else:
            with self._batcher:
                super().load_weights(model, model_config)
        read_those_kept(model)
        refuse_unwritten(model, marked, self._reported_as_loaded)

    def _load_into_tiles(self, model: torch.nn.Module, model_config: Any) -> None:
        from .model import adopt_embeddings, install, placeholders_of, report
        from .sleeping import prepare_for_sleep
        from .tiling import Tiler

        # A draft only proposes tokens, and may borrow the main model's embeddings and head after its load.
        is_draft = model_config.runner_type == "draft"
        adopt_embeddings(model)
        placeholders = placeholders_of(model)
        tiled = {}
        if self.enable_weights_track is None:  # type: ignore[has-type]
            # vLLM would not look for missing weights, since it takes the model for a quantised one.
            self.enable_weights_track = True
        if placeholders:
            tiler = Tiler(placeholders, allows_casts=is_draft)
            # The tiler comes second, so that the batcher sees it look at a weight.
            with self._batcher, tiler:
                super().load_weights(model, model_config)
            tiled = tiler.finish(may_be_absent=placeholders if is_draft else self._reported_as_loaded)
        else:
            with self._batcher:
                super().load_weights(model, model_config)
        if not tiled and not is_draft:
            raise refusal("none of the model's weights suits tiles, so all of it would run raw")
        install(model, placeholders, tiled)
        prepare_for_sleep()
        report(model)

    def track_weights_loading(self, model: torch.nn.Module, loaded: set[str] | None, **options: Any) -> None:
        # A model also lists the weights that it does without. vLLM is about to add all linear layers.
        self._reported_as_loaded = set(loaded or ())
        note_first_load(model, self._reported_as_loaded)
        # Our layers have the weights that raw ones have, so the rules for those apply.
        super().track_weights_loading(model, loaded, **({} if self._is_tiling else options))

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        weights = self._unread(iter(super().get_all_weights(model_config, model)))
        # A folder with no weights thus fails here, before a reload has begun to take the model apart.
        return itertools.chain(list(itertools.islice(weights, 1)), weights)

    def _unread(self, weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        while True:
            # Between two weights the model's code runs, and any file that it opens must be an ordinary one.
            with giving_unread_tensors():
                weight = next(weights, None)
            if weight is None:
                break
            yield weight
        # vLLM is about to log how long the load took.
        self._batcher.flush()
        if stage.get() is None:
            release_loaders()
