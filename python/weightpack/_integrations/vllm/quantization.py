"""What vLLM knows as `--quantization weightpack`. It changes no weight."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .loader import stage
from .refusals import check_platform, refusal


def _already_quantised(config: Any) -> Exception:
    return refusal(f"the model is already quantised, with {config.get('quant_method')}; tiles hold bf16")


class WeightpackConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        check_platform()

    def get_name(self) -> str:
        return "weightpack"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WeightpackConfig":
        """vLLM calls this only for a checkpoint that describes its own quantisation."""
        raise _already_quantised(config)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> None:
        if user_quant == "weightpack":
            raise _already_quantised(hf_quant_cfg)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        # Every run of vLLM imports this module, and the layers' modules are slow to import.
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import (
            UnquantizedEmbeddingMethod,
            VocabParallelEmbedding,
        )

        from .layers import TiledMethod

        if not isinstance(layer, LinearBase | VocabParallelEmbedding | RoutedExperts):
            return None
        if stage.get() is None:
            raise refusal("a layer is being made outside its loader, as by another load format")
        if stage.get() == "loading":
            # Some models make a layer for a moment, to pick a few rows from.
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, LinearBase):
            return TiledMethod(UnquantizedLinearMethod())
        if isinstance(layer, VocabParallelEmbedding):
            return TiledMethod(UnquantizedEmbeddingMethod())
        from .experts import TiledExpertsMethod

        return TiledExpertsMethod(layer.moe_config)
