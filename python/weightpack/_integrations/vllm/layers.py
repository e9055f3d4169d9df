"""How vLLM's linear layers, heads and embeddings run from tiles."""

from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from ..._resident.rewritable import shape_suits_tiles, tiles_in
from .failed_reloads import reloading
from .operators import handle_for
from .tiling import make_placeholder, refuse_gaps


def hold_back(weight: torch.Tensor) -> bool:
    """Frees the memory of a new weight, if it is of a kind that goes into tiles, and says whether it is."""
    if weight.is_meta or not shape_suits_tiles(weight):
        return False
    make_placeholder(weight)
    return True


def take_reloaded_weights(layer: Any) -> None:
    """To reload a layer, vLLM gives it ordinary weights for a moment. Their values go into its tiles."""
    for name, (full_name, tiled) in getattr(layer, "tiled_weights", {}).items():
        tiles = tiles_in(tiled)
        if tiles is not None and (reloaded := getattr(layer, name)) is not tiled:
            # Any weight-transfer engine may be the caller.
            with reloading(is_whole=False, has_begun=True):
                refuse_gaps(reloaded, full_name)
                tiles.rewrite(reloaded.data, full_name)
            setattr(layer, name, tiled)


@register_weight_loader_v2_supported_method
class TiledMethod(LinearMethodBase):  # type: ignore[misc]
    """It does not derive from vLLM's method for raw weights, whose memory some models use directly."""

    def __init__(self, raw_method: Any) -> None:
        self.raw_method = raw_method

    def create_weights(self, layer: Module, *arguments: Any, **options: Any) -> None:
        self.raw_method.create_weights(layer, *arguments, **options)
        self.adopt(layer)

    def adopt(self, layer: Any) -> None:
        """Takes over a layer whose weight has not been loaded yet."""
        layer.tiles_handle = handle_for(layer, layer.weight.device) if hold_back(layer.weight) else None
        layer.tiled_rows, layer.tiled_columns = layer.weight.shape

    def process_weights_after_loading(self, layer: Module) -> None:
        if layer.tiles_handle is None:
            self.raw_method.process_weights_after_loading(layer)
        take_reloaded_weights(layer)

    def apply(self, layer: Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if layer.tiles_handle is None:
            return self.raw_method.apply(layer, x, bias)
        return torch.ops.weightpack.layer_linear(layer.tiles_handle, x, bias, layer.tiled_rows)

    def embedding(self, layer: Module, input_: torch.Tensor) -> Any:
        if layer.tiles_handle is None:
            return self.raw_method.embedding(layer, input_)
        return torch.ops.weightpack.layer_embedding(layer.tiles_handle, input_, layer.tiled_columns)

    def tie_weights(self, layer: Module, embed_tokens: Module) -> Module:
        layer.weight = embed_tokens.weight
        return layer
