"""`stack[indices]` of fused experts, which is decoded only if something other than a product needs it.

transformers generates with `bmm(stack[indices], tokens)`. Putting off the first step makes the two one fused
product.
"""

from typing import Any

import torch

from . import internals
from .internals import map_arguments
from .operators import tiles_of
from .refusals import refuse


class PickedMatrices(torch.Tensor):
    handle: torch.Tensor
    picks: torch.Tensor
    _stack_shape: tuple[int, ...]
    # Whether it shows the transposes of the matrices that the tiles hold.
    _is_transposed: bool
    # Once they have been decoded, these are its values, and may be written to.
    _decoded: torch.Tensor | None
    _may_have_changed: bool

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, handle: torch.Tensor, picks: torch.Tensor, stack_shape: tuple[int, ...], is_transposed: bool
    ) -> "PickedMatrices":
        _, rows, columns = stack_shape
        shape, stride = (picks.shape[0], rows, columns), (rows * columns, columns, 1)
        if is_transposed:
            shape, stride = (picks.shape[0], columns, rows), (rows * columns, 1, columns)
        # As with a compressed weight, there is nothing to read at its storage's null pointer.
        size = 0 if type(handle) is torch.Tensor else None
        picked: PickedMatrices = internals.make_wrapper_subclass(
            cls, shape, stride, dtype=torch.bfloat16, device=handle.device, storage_size=size
        )
        picked.handle = handle
        picked.picks = picks
        picked._stack_shape = stack_shape
        picked._is_transposed = is_transposed
        picked._decoded = None
        picked._may_have_changed = False
        if type(handle) is torch.Tensor:
            internals.make_data_ptr_raise(picked)
        return picked

    def __init__(self, *arguments: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self._may_have_changed:
            refuse("indexed, viewed or changed, and then passed into or out of compiled code", None)
        return ["handle", "picks"], (self._stack_shape, self._is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: Any, form: Any, _shape: Any, _stride: Any) -> "PickedMatrices":
        return PickedMatrices(inner["handle"], inner["picks"], *form)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PickedMatrices(shape={tuple(self.shape)}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.decoded().clone()

    def tolist(self) -> list[Any]:
        return self.decoded().tolist()

    def data_ptr(self) -> int:
        return self.decoded().data_ptr()

    def decoded(self) -> torch.Tensor:
        if self._decoded is None:
            found = tiles_of(self.handle, self._stack_shape).look_up(self.picks, counts_back=False)
            self._decoded = found.mT if self._is_transposed else found
        return self._decoded

    def _times(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
        """`bmm`, if the other argument has one token for each matrix."""
        tokens, axis = (left, 1) if self._is_transposed else (right, 2)
        wanted = [self.shape[0], self._stack_shape[2]]
        wanted.insert(axis, 1)
        if self._decoded is not None or isinstance(tokens, PickedMatrices) or list(tokens.shape) != wanted:
            return None
        if tokens.dtype is not torch.bfloat16 or tokens.device != self.device:
            return None
        tiles = tiles_of(self.handle, self._stack_shape)
        return tiles.multiply_picked(tokens.squeeze(axis), self.picks).unsqueeze(axis)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.bmm.default:
            picked = args[0] if isinstance(args[0], cls) else args[1]
            can_fuse = len(types) == 1 or type(picked.handle) is not torch.Tensor
            if can_fuse and (product := picked._times(*args)) is not None:
                return product
        written = [arg for arg in internals.written_arguments(func, args, kwargs) if isinstance(arg, cls)]
        for picked in written + ([args[0]] if func.is_view and isinstance(args[0], cls) else []):
            picked._may_have_changed = True
        named = {name: map_arguments(cls, cls.decoded, value) for name, value in kwargs.items()}
        result = func(*map_arguments(cls, cls.decoded, args), **named)
        return next((picked for picked in written if picked._decoded is result), result)
