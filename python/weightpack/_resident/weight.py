"""A tensor that holds no values, and has them decoded for each operation that reads it.

A view of one is another such tensor, and so is what autograd saves. Nothing that outlives an operation points
into a shared buffer, so no one can see a stale or wrong layer there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.compiler import is_compiling

from . import internals, operators
from .internals import ClosedStorage, count_dispatch_modes, map_arguments, traits_of
from .refusals import refuse, refuse_change, refuse_memory
from .shortcuts import PRODUCTS, SHORTCUTS, Expert, MatrixView, TiledView, WholeView, index_shortcut
from .stored import Stored
from .tiles import Tiles, Tiling, divide_up


class _Window(NamedTuple):
    """What a view needs to know besides its shape and strides. Compiled code is guarded by it."""

    stored_bytes: int
    dtype: torch.dtype
    offset: int
    tiling: Tiling | None


_SHARED = "made the memory of another tensor"
# What an instance has in its `__dict__` for its own use.
OWN_ATTRIBUTES = ("stored", "handle", "_window", "is_whole", internals.PARAMETER_MARK)


class CompressedWeight(torch.Tensor):
    # It is `None` while a compiler traces.
    stored: Stored | None
    handle: torch.Tensor
    _window: _Window
    # Whether it is all of the stored weight, as that was.
    is_whole: bool
    # Whether the rest of its model has taken a change that it has not.
    missed_a_write = False

    __torch_function__ = internals.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, handle: torch.Tensor, window: _Window, shape: Any, stride: Any
    ) -> "CompressedWeight":
        stored = Stored.of(handle)
        # Its storage has a null pointer. An empty one has nothing to read there.
        size = None if stored is None else 0
        weight: CompressedWeight = internals.make_wrapper_subclass(
            cls, shape, stride, window.offset, dtype=window.dtype, device=handle.device, storage_size=size
        )
        weight.stored = stored
        weight.handle = handle
        weight._window = window
        found = (window.dtype, window.offset, tuple(shape), tuple(stride))
        weight.is_whole = stored is not None and found == (stored.dtype, 0, stored.shape, stored.stride)
        if stored is not None:
            # An extension's kernel would otherwise be handed a null pointer.
            internals.make_data_ptr_raise(weight)
        return weight

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def of(cls, stored: Stored) -> "CompressedWeight":
        internals.watch_data_assignments(_refuse_to_be_data)
        with torch.inference_mode(False):
            window = _Window(stored.nbytes, stored.dtype, offset=0, tiling=None)
            return cls(stored.handle, window, stored.shape, stored.stride)

    def use_tiles(self, tiling: Tiling) -> None:
        """Says that the stored weight is now in tiles."""
        self._window = self._window._replace(tiling=tiling)

    def become(self, other: "CompressedWeight") -> None:
        """Takes another's values, type and device. It stays the object that modules and ties refer to."""
        internals.set_data(self, other)
        self.stored, self.handle = other.stored, other.handle
        self._window, self.is_whole = other._window, other.is_whole

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["handle"], tuple(self._window)

    @staticmethod
    def __tensor_unflatten__(inner: Any, window: Any, shape: Any, stride: Any) -> "CompressedWeight":
        return CompressedWeight(inner["handle"], _Window(*window), shape, stride)

    def _stable_hash_for_caching(self) -> str:
        """Compiled code suits any weight of this form, since the handle is one of its inputs."""
        return repr((self._window, self.shape, self.stride(), self.device, self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CompressedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @property
    def weight_name(self) -> str | None:
        return None if self.stored is None else self.stored.name

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._is_same_view(value):
            return
        is_alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if not (is_alike and _is_writable(self)):
            refuse_change("replaced", self.weight_name)
        self.detach().copy_(value.detach())

    def data_ptr(self) -> int:
        """PEFT compares addresses as it merges, to learn which weights are tied. Only then is there one."""
        if not (self.is_whole and _is_writable(self)):
            refuse_memory(self)
        return self.handle.data_ptr()

    const_data_ptr = _typed_storage = numpy = __dlpack__ = refuse_memory

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        # This is how a tensor says that it lacks the interface.
        raise AttributeError("a compressed weight cannot be reached through its memory")

    def untyped_storage(self) -> Any:
        storage = super().untyped_storage()
        if self.stored is None:
            return storage
        return ClosedStorage(storage, self._window.stored_bytes, self.stored.name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Experts are indexed in every layer of every step, so this goes round PyTorch's dispatch where it
        can."""
        if not is_compiling() and type(index) is torch.Tensor and not internals.is_recording():
            view = self._tiled_view(types=())
            if view is not None and (found := index_shortcut(view, self, [index])) is not None:
                return found
        return super().__getitem__(index)

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        refuse("shared between processes", self.weight_name)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """The bytes never change, so copies share them."""
        if self.stored is not None:
            self.stored.is_shared = True
        copy = self.detach().requires_grad_(self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.stored is None:
            # A compiler is making a key for its cache.
            return str, (self._stable_hash_for_caching(),)
        plain = self.decoded()
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def decoded(self) -> torch.Tensor:
        """An ordinary tensor with the same values and strides."""
        if self.stored is None or count_dispatch_modes():
            count = self._window.stored_bytes // self.itemsize
            return self._within(operators.decode(self.handle, count, self.dtype))
        source = self.stored.source
        if isinstance(source, Tiles) and len(source.tiling.shape) == 3 and self.numel() and not self.is_whole:
            # A view of one expert needs only that one.
            matrix_bytes = self.stored.nbytes // source.tiling.shape[0]
            first = self._window.offset * self.itemsize // matrix_bytes
            values = source.decode_matrices(first, divide_up(_end_of(self), matrix_bytes))
            return self._within(values.view(self.dtype), skipped=first * matrix_bytes // self.itemsize)
        return self._within(self.stored.decode(self.dtype))

    def has_values(self, given: object) -> bool:
        """Whether loading these would leave it as it is."""
        if not isinstance(given, torch.Tensor) or given.shape != self.shape or given.is_meta:
            return False
        ours = self.decoded().to(given.device).contiguous()
        theirs = given.detach().to(self.dtype).contiguous()
        return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))

    def _is_same_view(self, other: object) -> bool:
        return (
            isinstance(other, CompressedWeight)
            and other.handle is self.handle
            and (other.dtype, other._window.offset) == (self.dtype, self._window.offset)
            and (other.shape, other.stride()) == (self.shape, self.stride())
        )

    def _within(self, values: torch.Tensor, skipped: int = 0) -> torch.Tensor:
        """The same view of a vector of the stored values, of which the first few may have been skipped."""
        offset = values.storage_offset() + self._window.offset - skipped
        return values.as_strided(self.shape, self.stride(), offset)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        def wrap(view: torch.Tensor) -> CompressedWeight:
            if view.is_neg() or view.is_conj() or _end_of(view) > self._window.stored_bytes:
                refuse(f"viewed through {func}", self.weight_name)
            window = self._window._replace(dtype=view.dtype, offset=int(view.storage_offset()))
            return CompressedWeight(self.handle, window, view.shape, view.stride())

        # A tensor with no memory shows what the view's shape would be.
        with internals.without_dispatch_modes():
            empty = torch.empty(self._window.stored_bytes // self.itemsize, dtype=self.dtype, device="meta")
            views = func(self._within(empty), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return map_arguments(torch.Tensor, wrap, views)

    def _transposed(self) -> "CompressedWeight":
        """The view that comes before most products, at a fraction of the cost of `_view`."""
        shape, stride = list(self.shape), list(self.stride())
        shape[-2:], stride[-2:] = shape[:-3:-1], stride[:-3:-1]
        if torch.is_inference_mode_enabled() == self.is_inference():
            return CompressedWeight(self.handle, self._window, shape, stride)
        with torch.inference_mode(self.is_inference()):
            return CompressedWeight(self.handle, self._window, shape, stride)

    def _tiled_view(self, types: Any) -> WholeView | None:
        window = self._window
        if window.tiling is None or window.offset or window.dtype is not torch.bfloat16:
            return None
        if self.stored is None:
            return TiledView(
                self, self.handle, window.tiling, operators.TracedTiles(self.handle, window.tiling.shape)
            )
        # A tracer, or another kind of tensor, would not see the kernels.
        if len(types) > 1 or count_dispatch_modes():
            return None
        assert isinstance(self.stored.source, Tiles)
        return TiledView(self, self.handle, window.tiling, self.stored.source)

    def _expert_view(self, types: Any) -> MatrixView | None:
        """The view of a matrix that starts where one of a fused stack's does, as `stack[number]` gives."""
        _, dtype, offset, tiling = self._window
        if tiling is None or not tiling.is_fused or len(tiling.shape) != 3 or dtype is not torch.bfloat16:
            return None
        number, rest = divmod(offset, tiling.stride[0])
        if (
            rest
            or number >= tiling.shape[0]
            or self.stored is None
            or len(types) > 1
            or count_dispatch_modes()
        ):
            return None
        assert isinstance(self.stored.source, Tiles)
        matrix = Tiling(tiling.shape[1:], tiling.stride[1:], is_fused=True)
        return TiledView(self, self.handle, matrix, Expert(self.stored.source, number))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name, is_composite, written = traits_of(func)
        if (shortcut := SHORTCUTS.get(name)) is not None:
            weights = [arg for arg in args if type(arg) is CompressedWeight]
            view = None
            if len(weights) == 1:
                view = weights[0]._expert_view(types) if name in PRODUCTS else None
                view = view or weights[0]._tiled_view(types)
            if view is not None and (result := shortcut(view, *args, **kwargs)) is not None:
                return result
        elif _swaps_last_axes(name, args):
            return args[0]._transposed()
        elif name == "aten::copy_" and _is_weight(args[0]) and args[0]._is_same_view(args[1]):
            return args[0]

        if func.overloadpacket is torch.ops.aten.set_:
            refuse(_SHARED, _name_among(args))
        if written and any(map(_is_weight, targets := internals.written_arguments(func, args, kwargs))):
            changes_values = len(targets) == 1 and torch.Tag.inplace_view not in func.tags
            if not (changes_values and targets[0] is args[0] and _is_writable(args[0])):
                refuse_change(f"written to, as by {func}", _name_among(targets))
            return _write(func, args, kwargs)
        if func.namespace == "c10d":
            # These do not declare what they write, and may use it after they return.
            refuse("sent between processes", _name_among(args))
        if is_composite:
            # Only inference mode sends these here whole.
            return internals.decompose(func, args, kwargs)
        if func.is_view and _is_weight(args[0]):
            return args[0]._view(func, args[1:], kwargs)
        return _run_on_values(func, types, args, kwargs)


def _run_on_values(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on the weights' values, which it takes from a ring's buffer where it can."""

    def run(values_of: Callable[[CompressedWeight], torch.Tensor]) -> Any:
        named = {name: map_arguments(CompressedWeight, values_of, value) for name, value in kwargs.items()}
        return func(*map_arguments(CompressedWeight, values_of, args), **named)

    first = next((arg.stored for arg in args if _is_weight(arg)), None)
    # A tracer, or another kind of tensor, might keep what it is given.
    if first is None or first.ring is None or len(types) > 1 or count_dispatch_modes():
        return run(CompressedWeight.decoded)
    with first.ring.lock:
        lane: int | None = first.ring.enter(first.group)
        if lane is None:
            return run(CompressedWeight.decoded)
        buffer = first.ring.buffers[lane]

        def borrow(weight: CompressedWeight) -> torch.Tensor:
            stored = weight.stored
            if stored is None or stored.ring is not first.ring or stored.group != first.group:
                return weight.decoded()
            if weight.is_whole:
                return stored.views[lane][0]
            return weight._within(stored.bytes_in[lane].view(weight.dtype))

        def own(result: torch.Tensor) -> torch.Tensor:
            return result.clone() if internals.is_alias_of(result, buffer) else result

        return map_arguments(torch.Tensor, own, run(borrow))


def _is_writable(weight: CompressedWeight) -> bool:
    return weight.stored is not None and weight.stored.encode is not None


def _write(func: Any, args: Any, kwargs: Any) -> CompressedWeight:
    """Runs an operator that changes its first argument, and compresses the result."""
    weight: CompressedWeight = args[0]
    stored = weight.stored
    assert stored is not None
    assert stored.encode is not None
    values = stored.decode()
    func(weight._within(values.view(weight.dtype)), *args[1:], **kwargs)
    stored.source = stored.encode(stored.arrange(values))
    return weight


def _swaps_last_axes(operator: str, args: Any) -> bool:
    if operator == "aten::t":
        return bool(args[0].ndim == 2)
    return operator == "aten::transpose.int" and args[0].ndim >= 2 and {args[1], args[2]} == {-1, -2}


def _end_of(view: torch.Tensor) -> int:
    """The offset of the byte after its last."""
    last = sum((extent - 1) * step for extent, step in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset() + last + 1) * view.itemsize if view.numel() else 0


def _is_weight(value: object) -> bool:
    return type(value) is CompressedWeight


def _name_among(arguments: Any) -> str | None:
    """That of the first compressed weight."""
    names: list[str | None] = []
    map_arguments(CompressedWeight, lambda weight: names.append(weight.weight_name), arguments)
    return names[0] if names else None


def _refuse_to_be_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data` would leave a plain tensor with a null pointer, and its next use would crash."""
    if _is_weight(data) and not _is_weight(tensor):
        refuse(_SHARED, _name_among([data]))
