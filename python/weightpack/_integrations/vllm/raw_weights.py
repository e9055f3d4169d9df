"""Finding the raw weights that a checkpoint lacks.

vLLM's own check passes over linear layers, so a missing router would be whatever was in its memory. Nor does
every model name all that it has loaded. So each of those weights gets a mark, which loading writes over.
"""

from collections.abc import Collection

import torch
from torch.nn import Module
from vllm.model_executor.layers.linear import LinearBase

from ..._core import bad_argument

_MARK = list(b"unloaded")


def _starts(model: Module) -> dict[str, torch.Tensor]:
    """Their first bytes, by name. A placeholder for tiles is not contiguous."""
    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    linear = {id(weight) for layer in layers for weight in layer.parameters(recurse=False)}
    return {
        name: weight.data.view(-1).view(torch.uint8)[: len(_MARK)]
        for name, weight in model.named_parameters()
        if id(weight) in linear and type(weight.data) is torch.Tensor and not weight.is_meta
        if weight.is_contiguous() and weight.nbytes >= len(_MARK)
    }


def mark_raw_weights(model: Module) -> dict[str, torch.Tensor]:
    """Gives the bytes that the marks have replaced."""
    replaced = {}
    for name, start in _starts(model).items():
        replaced[name] = start.clone()
        start.copy_(torch.tensor(_MARK, dtype=torch.uint8, device="cpu"))
    return replaced


def refuse_unwritten(model: Module, replaced: dict[str, torch.Tensor], reported: Collection[str]) -> None:
    """A model reports the weights that it does without as loaded. Those get their own bytes back, as all do
    where vLLM's check is off."""
    for name, start in _starts(model).items():
        if name in replaced and start.tolist() == _MARK:
            if reported and name not in reported:
                raise bad_argument(None, name, "the checkpoint lacks this weight")
            start.copy_(replaced[name])
