"""The operators that tiles can serve without decoding the whole weight.

Each function takes the tiled argument's view and then the operator's own arguments. It returns `None` for a
call that it does not know, which is then made on the decoded weight, and fails there if it is wrong.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .operators import TracedTiles
from .picked import PickedMatrices
from .tiles import Tiles, Tiling

_INDEX_DTYPES = (torch.int64, torch.int32)


class Expert(NamedTuple):
    """One matrix of a stack. It serves only the `PRODUCTS`."""

    stack: Tiles
    number: int

    def multiply(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.stack.multiply_one(self.number, input, bias)


_Source = TypeVar("_Source", covariant=True)


class TiledView(NamedTuple, Generic[_Source]):
    """An operator's one compressed argument, which starts where its tiles do."""

    weight: torch.Tensor
    handle: torch.Tensor
    tiling: Tiling
    tiles: _Source

    def is_upright(self, tensor: torch.Tensor) -> bool:
        """Whether an argument is exactly what the tiles hold."""
        shape, stride, _ = self.tiling
        return tensor is self.weight and tensor.shape == shape and tensor.stride() == stride

    def is_transposed(self, tensor: torch.Tensor) -> bool:
        """Whether an argument is that, with its last two axes swapped."""
        shape, stride, _ = self.tiling
        return (
            tensor is self.weight and tensor.shape == _swapped(shape) and tensor.stride() == _swapped(stride)
        )

    def fuses(self, input: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
        return fuses(self.tiling, self.weight.device, input, bias)


WholeView = TiledView[Tiles | TracedTiles]
MatrixView = TiledView[Tiles | TracedTiles | Expert]


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _is_dense_bf16(tensor: torch.Tensor, device: torch.device) -> bool:
    return (
        tensor.dtype is torch.bfloat16
        and tensor.device == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def fuses(tiling: Tiling, device: torch.device, input: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether `Tiles.multiply` may take these."""
    return (
        tiling.is_fused
        and _is_dense_bf16(input, device)
        # A stack has two sizes after its first, and so never passes.
        and input.shape[-1:] == tiling.shape[1:]
        and (bias is None or (_is_dense_bf16(bias, device) and bias.shape == tiling.shape[:1]))
    )


def _mm(view: MatrixView, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    if view.is_transposed(right) and left.ndim == 2 and view.fuses(left):
        return view.tiles.multiply(left, None)
    if view.is_upright(left) and right.ndim == 2 and view.fuses(right.t()):
        return view.tiles.multiply(right.t(), None).t().contiguous()
    return None


def _addmm(
    view: MatrixView,
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    beta: Any = 1,
    alpha: Any = 1,
) -> torch.Tensor | None:
    if view.is_transposed(right) and left.ndim == 2 and view.fuses(left, bias) and beta == alpha == 1:
        return view.tiles.multiply(left, bias)
    return None


def _mv(view: MatrixView, matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor | None:
    if view.is_upright(matrix) and vector.ndim == 1 and view.fuses(vector):
        return view.tiles.multiply(vector, None)
    return None


def _bmm(view: MatrixView, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """`matmul` repeats the weight for each item of a batch if it cannot flatten the input without a copy."""
    shape, stride, _ = view.tiling
    if right is not view.weight or left.ndim != 3 or not view.fuses(left):
        return None
    if right.shape != (left.shape[0], *_swapped(shape)) or right.stride()[1:] != _swapped(stride):
        return None
    return view.tiles.multiply(left, None) if right.stride(0) == 0 or right.shape[0] == 1 else None


def _grouped_mm(
    view: WholeView,
    input: torch.Tensor,
    stack: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    transposes = view.is_transposed(stack)
    if not (transposes or view.is_upright(stack)) or stack.ndim != 3:
        return None
    if offs is None or offs.dtype is not torch.int32 or offs.device != stack.device:
        return None
    if offs.shape != stack.shape[:1] or bias is not None or out_dtype not in (None, torch.bfloat16):
        return None
    if not _is_dense_bf16(input, stack.device) or input.shape[1:] != stack.shape[1:2]:
        return None
    return view.tiles.multiply_grouped(input, offs, transposes)


def _embedding(
    view: WholeView, weight: torch.Tensor, indices: torch.Tensor, *_for_gradients: Any
) -> torch.Tensor | None:
    if view.is_upright(weight) and weight.ndim == 2 and indices.dtype in _INDEX_DTYPES:
        return view.tiles.look_up(indices, counts_back=False)
    return None


def _index_select(
    view: WholeView, weight: torch.Tensor, dim: int, indices: torch.Tensor
) -> torch.Tensor | None:
    if view.is_upright(weight) and dim == 0 and indices.ndim == 1 and indices.dtype in _INDEX_DTYPES:
        return view.tiles.look_up(indices, counts_back=False)
    return None


def index_shortcut(
    view: WholeView, weight: torch.Tensor, indices: list[torch.Tensor | None]
) -> torch.Tensor | None:
    first = indices[0] if len(indices) == 1 else None
    if first is None or first.dtype not in _INDEX_DTYPES or first.ndim == 0 or not first.is_contiguous():
        return None
    are_fused_experts = view.tiling.is_fused and len(view.tiling.shape) == 3
    is_transposed = are_fused_experts and view.is_transposed(weight)
    if not (is_transposed or view.is_upright(weight)):
        return None
    if are_fused_experts and first.ndim == 1 and not torch.is_grad_enabled():
        return PickedMatrices(view.handle, view.tiles.checked(first), view.tiling.shape, is_transposed)
    found = view.tiles.look_up(first, counts_back=True)
    return found.mT if is_transposed else found


_Shortcut = Callable[..., torch.Tensor | None]
# Those with one matrix.
PRODUCTS: dict[str, _Shortcut] = {"aten::mm": _mm, "aten::addmm": _addmm, "aten::mv": _mv, "aten::bmm": _bmm}
SHORTCUTS: dict[str, _Shortcut] = PRODUCTS | {
    "aten::_grouped_mm": _grouped_mm,
    "aten::embedding": _embedding,
    "aten::index_select": _index_select,
    "aten::index.Tensor": index_shortcut,
}
