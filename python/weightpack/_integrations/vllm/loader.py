"""The model loader behind `--load-format weightpack`, and so behind `--quantization weightpack`."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._core import Loader, OpenCheckpoint, ReadAhead
from ..._frameworks.torch import Torch
from ..view import Opened, reading_with, showing
from . import show_originals
from .refusals import check_settings, refusal

# What this loader is doing with a model. Only the layers that it builds can go into tiles.
stage: ContextVar[Literal["building", "loading"] | None] = ContextVar("stage", default=None)
_MAX_KEPT = 256 << 20
_CPU = torch.device("cpu")


class _Destination:
    """Where the checkpoint's tensors go. Some models gather them all before they copy any, and those must
    wait in host memory, or the GPU would hold the model twice."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept_len = 0
        self._last: tuple[Callable[[], object], int] = (lambda: None, 0)

    def choose(self) -> torch.device:
        # Every model still has the last tensor when it asks for the next.
        last, last_len = self._last
        kept_len = self._kept_len - (0 if last() is None else last_len)
        return _CPU if kept_len > _MAX_KEPT else self._device

    def watch(self, tensor: torch.Tensor) -> None:
        size = tensor.nbytes if tensor.device == self._device else 0
        self._kept_len += size
        self._last = weakref.ref(tensor), size
        weakref.finalize(tensor, self._forget, size)

    def _forget(self, size: int) -> None:
        self._kept_len -= size


class _FileOnDevice(OpenCheckpoint):
    """vLLM takes a file's tensors one at a time, in the order of their names."""

    def __init__(self, file: Opened, destination: _Destination, is_skipped: Callable[[str], bool]) -> None:
        super().__init__(file.path, file.checkpoint, "pt", _CPU)
        self._tensors = {t.name: t for t in file.checkpoint.tensors() if not is_skipped(t.name)}
        wanted = (self._tensors[name] for name in self.keys() if name in self._tensors)
        self._ahead = ReadAhead(Loader(Torch()), wanted)
        self._destination = destination

    def get_tensor(self, name: str) -> Any:
        if name not in self._tensors:
            return super().get_tensor(name)
        tensor = self._ahead.take(self._tensors[name], self._destination.choose())
        self._destination.watch(tensor)
        return tensor

    def close(self) -> None:
        self._ahead.clear()
        super().close()


class WeightpackModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, which chooses the files and checks the weights. We decode them on its GPU."""

    def __init__(self, load_config: Any) -> None:
        show_originals()
        load_config = copy.copy(load_config)
        load_config.load_format = "auto"
        # On a network file system vLLM would otherwise read each file once more, to warm the page cache.
        load_config.safetensors_load_strategy = load_config.safetensors_load_strategy or "lazy"
        super().__init__(load_config)
        self._is_tiling = False
        self._reported_as_loaded: set[str] = set()

    def load_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **options: Any) -> Any:
        if model_config.quantization == "weightpack":
            check_settings(vllm_config)
        token = stage.set("building")
        try:
            # vLLM logs a failure to read a projector, and goes on without it. This makes it stop the load.
            with showing():
                return super().load_model(vllm_config, model_config, *arguments, **options)
        finally:
            stage.reset(token)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if stage.get():
            stage.set("loading")
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        # A draft model's layers may have taken their method from the main model's configuration.
        has_ours = any(type(method).__module__.startswith(__package__) for method in methods)
        self._is_tiling = has_ours or model_config.quantization == "weightpack"
        if self._is_tiling:
            self._load_into_tiles(model, model_config)
        else:
            super().load_weights(model, model_config)

    def _load_into_tiles(self, model: torch.nn.Module, model_config: Any) -> None:
        from .model import adopt_embeddings, install, placeholders_of, report, show_tiles_to_sleep_mode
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
            with Tiler(placeholders, allows_casts=is_draft) as tiler:
                super().load_weights(model, model_config)
            tiled = tiler.finish(may_be_absent=placeholders if is_draft else self._reported_as_loaded)
        else:
            super().load_weights(model, model_config)
        if not tiled and not is_draft:
            raise refusal("none of the model's weights suits tiles, so all of it would run raw")
        install(model, placeholders, tiled)
        show_tiles_to_sleep_mode()
        report(model)

    def track_weights_loading(self, model: torch.nn.Module, loaded: set[str] | None, **options: Any) -> None:
        # A model also lists the weights that it does without. vLLM is about to add all linear layers.
        self._reported_as_loaded = set(loaded or ())
        # Our layers have the weights that raw ones have, so the rules for those apply.
        super().track_weights_loading(model, loaded, **({} if self._is_tiling else options))

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        device = next((weight.device for weight in model.parameters() if weight.is_cuda), _CPU)
        open_file = partial(_FileOnDevice, destination=_Destination(device), is_skipped=self._is_skipped)
        weights = iter(super().get_all_weights(model_config, model))
        while True:
            # Between two weights the model's code runs, and any file that it opens must be an ordinary one.
            with reading_with(open_file):
                weight = next(weights, None)
            if weight is None:
                return
            yield weight

    def _is_skipped(self, name: str) -> bool:
        """Whether vLLM will pass over it, as an expert that is another GPU's."""
        experts = getattr(self, "local_expert_ids", None)
        return experts is not None and weight_utils.should_skip_weight(name, experts)
