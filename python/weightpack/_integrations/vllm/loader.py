"""The model loader behind `--load-format weightpack`."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._core import Loader, OpenCheckpoint, ReadAhead
from ..._frameworks.torch import Torch
from ..view import Opened, reading_with, showing
from . import show_originals


class _FileOnDevice(OpenCheckpoint):
    """vLLM takes a file's tensors one at a time, in the order of their names."""

    def __init__(self, file: Opened, device: torch.device) -> None:
        super().__init__(file.path, file.checkpoint, "pt", device)
        self._tensors = {tensor.name: tensor for tensor in file.checkpoint.tensors()}
        self._ahead = ReadAhead(Loader(Torch()), (self._tensors[name] for name in self.keys()))
        self._target = device

    def get_tensor(self, name: str) -> Any:
        if name not in self._tensors:
            return super().get_tensor(name)
        return self._ahead.take(self._tensors[name], self._target)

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

    def load_model(self, *arguments: Any, **options: Any) -> Any:
        # vLLM logs a failure to read a projector, and goes on without it. This makes it stop the load.
        with showing():
            return super().load_model(*arguments, **options)

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        device = next((weight.device for weight in model.parameters() if weight.is_cuda), torch.device("cpu"))
        weights = iter(super().get_all_weights(model_config, model))
        while True:
            # Between two weights the model's code runs, and any file that it opens must be an ordinary one.
            with reading_with(partial(_FileOnDevice, device=device)):
                weight = next(weights, None)
            if weight is None:
                return
            yield weight
