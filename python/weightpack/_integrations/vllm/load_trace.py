"""Finding where a vLLM model keeps each of a checkpoint's tensors, among its merged and sharded matrices.

The model's own `load_weights` runs on tensors that have no memory, and we note each copy that it makes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader, get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from ..._core import bad_argument
from ..._resident.rewritable import tiles_in
from ..sync.layout import Box, Layout
from ..sync.placement import Slot, Weight
from .loaded import not_among

_aten = torch.ops.aten
# These compute from their weights as they are. Whether one has reordered them shows in the values.
_PLAIN_METHODS = {
    "NoneType",
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "TiledMethod",
    "TiledExpertsMethod",
}


class Untraceable(Exception):
    """The model does more with its weights than copy them. The text says what."""


def trace_load(model: Module, layout: Layout, place: str) -> dict[str, list[Slot]]:
    """It fails if the tensors do not fit the model, and changes nothing. The model must not be running."""
    _refuse_quantised_layers(model)
    sources = {
        name: torch.empty(spec.shape, dtype=layout.dtype_of(name), device="meta")
        for name, spec in layout.specs.items()
    }
    with _as_built(model) as targets:
        expected = {name for name, _ in model.named_parameters()}
        tracer = _Tracer(sources, targets)
        try:
            with tracer, torch.no_grad():
                loaded = model.load_weights(iter(sources.items()))  # type: ignore[operator]
        except Exception as cause:
            if tracer.obstacle is None and "meta" not in str(cause).lower():
                raise bad_argument(place, None, f"its tensors do not fit the model: {cause!r}") from cause
            raise Untraceable(tracer.obstacle or str(cause)) from None
    if tracer.obstacle is not None:
        raise Untraceable(tracer.obstacle)
    unreported = set() if loaded is None else not_among(expected, loaded)
    if missing := unreported | _partly_filled(model, tracer.slots):
        raise bad_argument(place, min(missing), "the model has this weight, and not all of it is published")
    _refuse_derived_weights(model)
    return tracer.slots


def _refuse_quantised_layers(model: Module) -> None:
    for name, layer in model.named_modules():
        if (method := type(getattr(layer, "quant_method", None)).__name__) not in _PLAIN_METHODS:
            raise Untraceable(f"{name} uses {method}")


def _refuse_derived_weights(model: Module) -> None:
    """What a layer has computed from its weights would be left behind."""
    for name, layer in model.named_modules():
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if "QuantizeMethodBase" in kinds:
            # Some methods are modules too.
            derives = False
        elif "MoERunner" in kinds:
            derives = getattr(layer, "_fse_fuse_gate", True)
        elif type(layer).__name__ in ("Attention", "MMEncoderAttention"):
            derives = getattr(getattr(layer, "impl", None), "sinks", None) is not None
        else:
            derives = hasattr(layer, "process_weights_after_loading")
        if derives:
            raise Untraceable(f"{name or 'the model'} computes from its weights after a load")


def _partly_filled(model: Module, slots: dict[str, list[Slot]]) -> set[str]:
    """The merged matrices and stacked experts that lack one of their parts."""
    filled: dict[Weight, int] = {}
    for slot in {slot for found in slots.values() for slot in found}:
        filled[slot.weight] = filled.get(slot.weight, 0) + slot.box.volume
    return {
        weight.name
        for weight, count in filled.items()
        if count < weight.tensor.numel()
        and _has_no_padding(model.get_submodule(weight.name.rpartition(".")[0]))
    }


def _has_no_padding(layer: Module) -> bool:
    if not isinstance(layer, RoutedExperts):
        return isinstance(layer, LinearBase)
    sizes = layer.moe_config
    return bool(
        sizes.hidden_dim == sizes.hidden_dim_unpadded
        and sizes.intermediate_size_per_partition == sizes.intermediate_size_per_partition_unpadded
        and not getattr(sizes, "tp_shard_with_padding", False)
    )


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


@contextmanager
def _as_built(model: Module) -> Iterator[list[tuple[torch.Tensor, Weight]]]:
    """For the block, the model has the parameters that it was built with, but with no memory. Gives each
    tensor that a load may write to, with the weight that it stands for."""
    stand_ins: dict[int, torch.Tensor] = {}
    targets = []
    swaps = []
    for prefix, layer in model.named_modules():
        built = get_layerwise_info(layer).restore_metadata[0]
        for name, live in (layer._parameters | layer._buffers).items():
            if live is None:
                continue
            if id(live) not in stand_ins:
                weight = Weight(f"{prefix}.{name}".lstrip("."), live.detach(), tiles_in(live))
                stand_ins[id(live)] = _stand_in(built[name], layer, weight) if name in built else live
                targets.append((stand_ins[id(live)], weight))
            if name in layer._parameters:
                swaps.append((layer, name, live))
    try:
        for layer, name, live in swaps:
            layer._parameters[name] = stand_ins[id(live)]
        yield targets
    finally:
        for layer, name, live in swaps:
            layer._parameters[name] = live


def _stand_in(built: torch.Tensor, layer: Module, weight: Weight) -> Any:
    live = weight.tensor
    if (built.shape, built.dtype) != (live.shape, live.dtype):
        raise Untraceable(f"{weight.name} has been rearranged since it was loaded")
    with torch.device("meta"):
        stand_in = restore_layer_refs(materialize_meta_tensor(built), layer)
    # A reload leaves its own loader there, which outside of one drops what it is given.
    stand_in.weight_loader = _get_original_loader(stand_in)
    # The weight's rows may have been padded since.
    stand_in.data = torch.empty_strided(live.shape, live.stride(), dtype=live.dtype, device="meta")
    return stand_in


class _Tracer(TorchDispatchMode):
    def __init__(self, sources: dict[str, torch.Tensor], targets: list[tuple[torch.Tensor, Weight]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slots: dict[str, list[Slot]] = {}
        # The model's code may catch our exception, so its cause is here too.
        self.obstacle: str | None = None
        self._sources = {_storage(tensor): (name, tensor) for name, tensor in sources.items()}
        self._targets = {_storage(tensor): (tensor, weight) for tensor, weight in targets}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [_storage(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        ours = [self._name_of(storage) for storage in storages if self._is_traced(storage, func, args)]
        if not ours or func.is_view:
            return func(*args, **(kwargs or {}))
        if func is _aten.clone.default and storages[0] in self._sources:
            return args[0].detach()
        if func in (_aten.fill_.Scalar, _aten.zero_.default) and storages[0] in self._targets:
            # This is padding, which stays as it is.
            return args[0]
        if func is _aten.copy_.default and self._note_copy(args[0], args[1]):
            return args[0]
        self.obstacle = f"loading {ours[-1]} takes {func}, and not just a copy"
        raise Untraceable(self.obstacle)

    def _is_traced(self, storage: int, func: Any, args: Any) -> bool:
        if storage not in self._targets:
            return storage in self._sources
        # A load may read a real buffer, such as the map of this GPU's experts.
        return bool(self._targets[storage][0].is_meta or func._schema.is_mutable)

    def _name_of(self, storage: int) -> str:
        return self._sources[storage][0] if storage in self._sources else self._targets[storage][1].name

    def _note_copy(self, to: torch.Tensor, view: torch.Tensor) -> bool:
        if _storage(to) not in self._targets or _storage(view) not in self._sources:
            return False
        (target, weight), (name, source) = self._targets[_storage(to)], self._sources[_storage(view)]
        if view.numel() == to.numel() == 0:
            return True
        to, view = to.squeeze(), view.squeeze()
        if (to.shape, to.dtype, view.dtype) != (
            view.shape,
            target.dtype,
            source.dtype,
        ) or to.dtype != view.dtype:
            return False
        starts, lens, strides = [], [], []
        rest = int(view.storage_offset())
        view_axes = {stride: axis for axis, stride in enumerate(view.stride())}
        for length, stride in zip(source.shape, source.stride(), strict=True):
            axis = view_axes.pop(stride, None) if length > 1 else None
            start, rest = divmod(rest, stride)
            starts.append(start)
            lens.append(1 if axis is None else view.shape[axis])
            strides.append(0 if axis is None else to.stride(axis))
        box = Box(tuple(starts), tuple(lens))
        if box.volume != view.numel() or box.common_part(Box.whole(source.shape)) != box:
            return False
        offset = int(to.storage_offset()) - int(target.storage_offset())
        self.slots.setdefault(name, []).append(Slot(box, weight, offset, tuple(strides)))
        return True
