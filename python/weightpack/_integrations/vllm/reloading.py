"""Giving a vLLM model a whole version through vLLM's own reload, which serves any model and quantisation."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import reload

from ..._core import bad_argument
from ..sync.kept import Kept
from ..sync.layout import Batch, Box, Layout, Values
from .failed_reloads import reloading
from .loaded import not_among


class Reloading:
    """A `Change` that keeps the version compressed in host memory until the pause."""

    def __init__(self, model: Any, model_config: Any, device: torch.device, layout: Layout) -> None:
        self.device, self.layout = device, layout
        self._model, self._model_config = model, model_config
        self._batches: list[tuple[Batch, Kept]] = []

    def wants(self, batch: Batch) -> bool:
        return True

    def holds(self, batch: Batch) -> bool:
        return False

    def read(self, batch: Batch) -> Values:
        raise AssertionError("the model holds no batch, so the follower has a mirror of each")

    def add(self, batch: Batch, values: Values, compressed: Callable[[], Kept]) -> None:
        self._batches.append((batch, compressed()))

    def finish(self) -> None:
        pass

    def commit(self) -> None:
        with reloading(is_whole=True):
            self._reload()

    def _reload(self) -> None:
        # Newer vLLM has several ways to reload, and these choose.
        if hasattr(reload, "start_reload"):
            reload.start_reload(self._model)
            loaded = self._model.load_weights(self._tensors())
            reload.finish_reload(self._model, self._model_config, self.device)
        else:
            reload.initialize_layerwise_reload(self._model)
            loaded = self._model.load_weights(self._tensors())
            reload.finalize_layerwise_reload(self._model, self._model_config)
        # A load that can be traced has been checked before. A quantised model has parameters of its own.
        if loaded is None or self._model_config.quantization not in (None, "weightpack"):
            return
        if missing := not_among(dict(self._model.named_parameters()), loaded):
            raise bad_argument(None, min(missing), "it is not published, so the model now holds no version")

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each comes as soon as all its pieces have been decoded."""
        specs = self.layout.specs
        to_come = {name: math.prod(spec.shape) for name, spec in specs.items()}
        begun: dict[str, torch.Tensor] = {}
        for batch, kept in self._batches:
            values = kept.decode(self.device)
            for piece in batch:
                name, shape, part = piece.name, specs[piece.name].shape, values.pop(piece.key)
                if name not in begun:
                    begun[name] = part if part.shape == shape else part.new_empty(shape)
                if begun[name] is not part:
                    piece.box.cut_from(begun[name], Box.whole(shape)).copy_(part)
                to_come[name] -= piece.box.volume
                if to_come[name] == 0:
                    yield name, begun[name]
                    yield from (
                        (alias, begun[name]) for alias, of in self.layout.aliases.items() if of == name
                    )
                    del begun[name]
