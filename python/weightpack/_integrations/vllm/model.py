"""A whole model's way into tiles: finding its weights before the load, and handing it the tiles after."""

from typing import Any, NoReturn

import torch
from torch.nn import Module, Parameter
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from ..._core import bad_argument
from ..._resident.rewritable import tiles_in
from .layers import TiledMethod
from .tiling import is_placeholder

# vLLM shows only the loggers under its own name.
_LOG = init_logger("vllm.weightpack")


def adopt_embeddings(model: Module) -> None:
    """Many models do not offer their embeddings to a quantisation method."""
    layer: Any
    for layer in model.modules():
        if type(getattr(layer, "quant_method", None)) is UnquantizedEmbeddingMethod:
            layer.quant_method = TiledMethod(layer.quant_method)
            layer.quant_method.adopt(layer)
            # That kernel reads the weight's memory.
            layer.use_fused_embedding = False


def placeholders_of(model: Module) -> dict[str, Parameter]:
    return {name: weight for name, weight in model.named_parameters() if is_placeholder(weight)}


def install(model: Module, placeholders: dict[str, Parameter], tiled: dict[str, torch.Tensor]) -> None:
    """Puts each tiled weight wherever its placeholder is, so tied weights stay tied."""
    replacements = {}
    for name, weight in tiled.items():
        parameter: Any = Parameter(weight, requires_grad=False)
        parameter.weight_loader = _refuse_to_load
        replacements[id(placeholders[name])] = name, parameter
    layer: Any
    for layer in model.modules():
        own = layer.named_parameters(recurse=False, remove_duplicate=False)
        if found := {name: replacements[id(weight)] for name, weight in own if id(weight) in replacements}:
            layer.tiled_weights = found
            for name, (_, parameter) in found.items():
                setattr(layer, name, parameter)


def _refuse_to_load(*arguments: Any, **options: Any) -> NoReturn:
    raise bad_argument(None, None, "a weight in tiles takes new values only through vLLM's reload_weights")


def report(model: Module) -> None:
    """Says what is in tiles, and names the largest weights that are not."""
    weights = {name: weight for name, weight in model.named_parameters() if not is_placeholder(weight)}
    rooms = {name: tiles.room for name, weight in weights.items() if (tiles := tiles_in(weight)) is not None}
    raw = {name: weight.nbytes for name, weight in weights.items() if name not in rooms}
    before, after = sum(weight.nbytes for weight in weights.values()), sum(rooms.values()) + sum(raw.values())
    _LOG.info(
        "weightpack: %d weights are in tiles. The model takes %.2f GiB, %.1f%% of its raw size.",
        len(rooms),
        after / 2**30,
        100 * after / before,
    )
    matrices = sorted((name for name in raw if weights[name].ndim > 1), key=raw.__getitem__, reverse=True)
    if matrices:
        size = sum(raw[name] for name in matrices)
        log = _LOG.warning if size > before / 20 else _LOG.info
        log(
            "weightpack: %d matrices, of %.2f GiB, stay raw. They are small, have too many outliers, or are "
            "in layers that vLLM offers to no quantisation method. The largest: %s.",
            len(matrices),
            size / 2**30,
            ", ".join(matrices[:5]),
        )
