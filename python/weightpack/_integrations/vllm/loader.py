"""The model loader behind `--load-format weightpack`."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._core.loading import Loader, batches, by_name
from ..._core.sources import open_checkpoint
from ..._frameworks.torch import Torch
from ..hub import find_weights


class WeightpackModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """Changes only where the weights come from, so vLLM still checks that it has been given all of them."""

    def download_model(self, model_config: Any) -> None:
        self._find(model_config.model, model_config.revision)

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        self.counter_before_loading_weights = time.perf_counter()
        device = next((weight.device for weight in model.parameters() if weight.is_cuda), torch.device("cpu"))
        loader = Loader(Torch())
        sources = [
            self.Source(model_config.model, model_config.revision),
            *getattr(model, "secondary_weights", ()),
        ]
        for source in sources:
            path = self._find(source.model_or_path, source.revision, getattr(source, "subfolder", None))
            # By name, since some models rely on a module's weights being adjacent.
            for batch in batches(by_name(open_checkpoint(path))):
                names = [source.prefix + tensor.name for tensor in batch]
                yield from zip(names, loader.load(batch, device), strict=True)

    def _find(self, model: str, revision: str | None, subfolder: str | None = None) -> str:
        return find_weights(model, subfolder, revision=revision, cache_dir=self.load_config.download_dir)
