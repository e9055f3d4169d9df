"""Having transformers build a model from weights that arrive compressed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..._core import Tensor
from ..._resident.packing import is_worthwhile, replacement_parameter
from ..resident_load import ResidentLoad, outline_of
from ..view import View
from . import hooks
from .deferred import Weights


class _CompressedWeights(Weights):
    def __init__(self, view: View, load: ResidentLoad) -> None:
        super().__init__(view)
        self._load = load

    def check(self, model: Any) -> None:
        self._load.refuse_quantized(model)

    def load(self, tensor: Tensor, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        packer = self._load.packer
        if (like := outline_of(tensor, dtype)) is not None:
            return packer.wrap(self._load.read(tensor, self.view, partial(super().load, dtype=None)), like)
        values: torch.Tensor = self.loader.load([tensor], torch.device("cpu"))[0].to(dtype=dtype)
        return packer.pack(values) if is_worthwhile(values) else values.to(packer.device)


@contextmanager
def supplying_compressed(load: ResidentLoad) -> Iterator[None]:
    """Weights that transformers computes, as when it stacks experts, are compressed too."""
    thread = threading.get_ident()
    # Weights that the checkpoint lacks stay raw until they have been initialised and tied.
    missing: set[int] = set()

    def on_arrival(_module: Module, _name: str, weight: Parameter) -> Parameter | None:
        if threading.get_ident() != thread or weight.is_meta or not is_worthwhile(weight):
            return None
        if getattr(weight, "_is_hf_initialized", False) and id(weight) not in missing:
            return replacement_parameter(weight, load.packer.pack(weight))
        missing.add(id(weight))
        return None

    watching = register_module_parameter_registration_hook(on_arrival)  # type: ignore[arg-type]
    with watching, hooks.supplying(partial(_CompressedWeights, load=load)):
        yield
