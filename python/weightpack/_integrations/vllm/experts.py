"""How vLLM's fused experts run from tiles. Routing, shared experts and activations stay vLLM's."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.oracle.unquantized import (
    UnquantizedMoeBackend,
    make_unquantized_moe_kernel,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ..._resident.rewritable import RewritableTiles, tiles_in
from .layers import hold_back, take_reloaded_weights
from .picks import sort_picks, spread_picks, sum_picks
from .refusals import refusal

# Up to this many picks, sorting them by expert costs more than it saves.
_MAX_UNSORTED = 256


class _Results(NamedTuple):
    """A row for each pick. They are at `places`, or else in the order of the picks."""

    rows: torch.Tensor
    picks: torch.Tensor
    places: torch.Tensor | None


def _local_picks(topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """Each pick's place in this GPU's stack, or -1."""
    picks = topk_ids.reshape(-1).long().contiguous()
    return picks if expert_map is None else torch.where(picks < 0, picks, expert_map[picks])


class TiledExperts(TritonExperts):  # type: ignore[misc]
    def apply(self, *, w1: torch.Tensor, w2: torch.Tensor, **operands: Any) -> Any:
        up, down = tiles_in(w1), tiles_in(w2)
        hidden, count = operands["hidden_states"], operands["topk_ids"].numel()
        is_usual = hidden.dtype is torch.bfloat16 and count > 0 and operands["output"].is_contiguous()
        if up is None or down is None or not is_usual or not up.fuses(hidden, count):
            picks = _local_picks(operands["topk_ids"], operands["expert_map"])
            w1 = w1 if up is None else up.decode_picked(picks)
            w2 = w2 if down is None else down.decode_picked(picks)
            return super().apply(w1=w1, w2=w2, **operands)

        if self._lora_context is not None:
            self._with_adapters(up, down, operands | {"w1": w1, "w2": w2})
        elif count <= _MAX_UNSORTED:
            self._add_up(self._unsorted(up, down, operands), operands)
        else:
            self._add_up(self._sorted(up, down, operands), operands)
        return None

    def _add_up(self, results: _Results, operands: dict[str, Any]) -> None:
        scales = None if operands["apply_router_weight_on_input"] else operands["topk_weights"].contiguous()
        sum_picks(operands["output"], results.rows, results.picks, results.places, scales, self.w2_bias)

    def _activate(self, activation: Any, values: torch.Tensor) -> torch.Tensor:
        out = values.new_empty(len(values), self.adjust_N_for_activation(values.shape[1], activation))
        self.activation(activation, out, values)
        return out

    def _up_unsorted(self, up: RewritableTiles, operands: dict[str, Any]) -> _Results:
        picks, rows = spread_picks(operands["topk_ids"], operands["expert_map"], operands["hidden_states"])
        inner = up.multiply_picked(rows, picks)
        if self.w1_bias is not None:
            inner += self.w1_bias[picks]
        return _Results(inner, picks, places=None)

    def _unsorted(self, up: RewritableTiles, down: RewritableTiles, operands: dict[str, Any]) -> _Results:
        inner, picks, _ = self._up_unsorted(up, operands)
        inner = self._activate(operands["activation"], inner)
        return _Results(down.multiply_picked(inner, picks), picks, places=None)

    def _with_adapters(self, up: RewritableTiles, down: RewritableTiles, operands: dict[str, Any]) -> None:
        """vLLM's kernels add LoRA to a row for each pick. They use only the shapes of the weights."""
        context, hidden, topk_ids = self._lora_context, operands["hidden_states"], operands["topk_ids"]
        tokens, top_k = topk_ids.shape
        shared = {name: operands[name] for name in ("w1", "w2", "topk_weights")}
        shared |= {"num_tokens": tokens, "top_k_num": top_k}
        # The hidden states may have the router's weights in them, which the adapters' input must not.
        original = None if self.expects_unquantized_inputs else context.original_hidden_states
        x = original if original is not None and len(original) == tokens else hidden

        inner, picks, _ = self._up_unsorted(up, operands)
        sorted_tokens, experts, padded_count, adapters = self.apply_w13_lora(
            context,
            y=inner.view(tokens, top_k, -1),
            x=x,
            topk_ids=topk_ids,
            expert_map=operands["expert_map"],
            **shared,
        )
        inner = self._activate(operands["activation"], inner)
        self._add_up(_Results(down.multiply_picked(inner, picks), picks, places=None), operands)
        # These come with the router's weights applied.
        changes = hidden.new_zeros(tokens, top_k, operands["output"].shape[1])
        self.apply_w2_lora(
            context,
            y=changes,
            x=inner,
            sorted_token_ids_lora=sorted_tokens,
            expert_ids_lora=experts,
            num_tokens_post_padded_lora=padded_count,
            token_lora_mapping=adapters,
            **shared,
        )
        operands["output"] += changes.sum(1)

    def _sorted(self, up: RewritableTiles, down: RewritableTiles, operands: dict[str, Any]) -> _Results:
        hidden, picks = operands["hidden_states"], _local_picks(operands["topk_ids"], operands["expert_map"])
        places, tokens, ends = sort_picks(picks, up.tiling.shape[0], len(picks) // len(hidden))
        inner = up.multiply_grouped(hidden.index_select(0, tokens), ends, transposes=True)
        if self.w1_bias is not None:
            inner.index_add_(0, places, self.w1_bias[picks].to(inner.dtype))
        inner = self._activate(operands["activation"], inner)
        return _Results(down.multiply_grouped(inner, ends, transposes=True), picks, places)


class TiledExpertsMethod(UnquantizedFusedMoEMethod):  # type: ignore[misc]
    def __init__(self, moe: Any) -> None:
        # The parent would choose among kernels that rearrange the weights.
        super(UnquantizedFusedMoEMethod, self).__init__(moe)
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, TiledExperts
        if moe.moe_backend not in ("auto", "triton"):
            raise refusal(f"it has its own kernels for experts, and --moe-backend names {moe.moe_backend}")
        # Versions of vLLM keep this setting in different places.
        holders = moe, moe.moe_parallel_config
        if any(getattr(holder, "use_batched_activation_format", False) for holder in holders):
            raise refusal("it has no kernels for the batched format of this --all2all-backend")
        standard = FusedMoEActivationFormat.Standard
        is_supported, reason = TiledExperts.is_supported_config(TiledExperts, moe, None, None, standard)
        if not is_supported:
            raise refusal(f"for this model's experts, the {reason}")

    @property
    def supports_eplb(self) -> bool:
        """Balancing the load would move experts between stacks."""
        return False

    @property
    def supports_expert_substitution(self) -> bool:
        return False

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)
        hold_back(layer.w13_weight)
        hold_back(layer.w2_weight)

    def process_weights_after_loading(self, layer: Any) -> None:
        take_reloaded_weights(layer)
        if self.moe_kernel is None:  # type: ignore[has-type]
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_unquantized_moe_kernel(
                quant_config=self.moe_quant_config,
                moe_config=self.moe,
                backend=self.unquantized_backend,
                experts_cls=self.experts_cls,
                routing_tables=layer._expert_routing_tables(),
            )
