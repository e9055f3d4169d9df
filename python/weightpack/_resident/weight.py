"""A tensor that holds no values, and has them decoded for each operation that reads it.

A view of one is another such tensor, and so is what autograd saves. Nothing that outlives an operation points
into a shared buffer, so no one can see a stale or wrong layer there.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch._C import DispatchKey, _len_torch_dispatch_stack
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .refusals import ClosedStorage, refuse, refuse_memory
from .stored import Stored, decode


class _Layout(NamedTuple):
    """What a view needs to know besides its shape and strides."""

    stored_bytes: int
    dtype: torch.dtype
    offset: int


_SHARED = "made the memory of another tensor"


class CompressedWeight(torch.Tensor):
    # It is `None` while a compiler traces.
    stored: Stored | None
    ticket: torch.Tensor
    _layout: _Layout
    # Whether it is all of the stored weight, as that was.
    is_whole: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, ticket: torch.Tensor, layout: _Layout, shape: Any, stride: Any
    ) -> "CompressedWeight":
        stored = Stored.of(ticket)
        # Its storage has a null pointer. An empty one has nothing to read there.
        size = None if stored is None else 0
        weight: CompressedWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, stride, layout.offset, dtype=layout.dtype, device=ticket.device, storage_size=size
        )
        weight.stored, weight.ticket, weight._layout = stored, ticket, layout
        found = (layout.dtype, layout.offset, tuple(shape), tuple(stride))
        weight.is_whole = stored is not None and found == (stored.dtype, 0, stored.shape, stored.stride)
        if stored is not None:
            # An extension's kernel would otherwise be handed a null pointer.
            torch._C._set_throw_on_mutable_data_ptr(weight)
        return weight

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def of(cls, stored: Stored) -> "CompressedWeight":
        with torch.inference_mode(False):
            return cls(stored.ticket, _Layout(stored.nbytes, stored.dtype, 0), stored.shape, stored.stride)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["ticket"], tuple(self._layout)

    @staticmethod
    def __tensor_unflatten__(inner: Any, layout: Any, shape: Any, stride: Any) -> "CompressedWeight":
        return CompressedWeight(inner["ticket"], _Layout(*layout), shape, stride)

    def _stable_hash_for_caching(self) -> str:
        """Compiled code suits any weight of this form, since the ticket is one of its inputs."""
        return repr((self._layout, self.shape, self.stride(), self.device, self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CompressedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, CompressedWeight) and value._identity() == self._identity()):
            refuse("replaced, moved or cast")

    data_ptr = const_data_ptr = _typed_storage = numpy = __dlpack__ = refuse_memory

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        # This is how a tensor says that it lacks the interface.
        raise AttributeError("a compressed weight cannot be reached through its memory")

    def untyped_storage(self) -> Any:
        storage = super().untyped_storage()
        return storage if self.stored is None else ClosedStorage(storage, self._layout.stored_bytes)

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        refuse("shared between processes")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """The bytes never change, so copies share them."""
        copy = self.detach().requires_grad_(self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.stored is None:
            # A compiler is making a key for its cache.
            return str, (self._stable_hash_for_caching(),)
        plain = self.decoded()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(plain, self.requires_grad) if is_parameter else plain).__reduce_ex__(
            protocol
        )

    def decoded(self) -> torch.Tensor:
        """An ordinary tensor with the same values and strides."""
        if self.stored is None or _len_torch_dispatch_stack():
            return self._within(decode(self.ticket, self._layout.stored_bytes // self.itemsize, self.dtype))
        return self._within(self.stored.decode(self.dtype))

    def _identity(self) -> tuple[Any, ...]:
        return self.stored, self._layout, self.shape, self.stride()

    def _within(self, values: torch.Tensor) -> torch.Tensor:
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self._layout.offset)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A tensor with no memory shows what the view's shape would be."""

        def wrap(view: torch.Tensor) -> CompressedWeight:
            if view.is_neg() or view.is_conj() or _end_of(view) > self._layout.stored_bytes:
                refuse(f"viewed through {func}")
            layout = _Layout(self._layout.stored_bytes, view.dtype, int(view.storage_offset()))
            return CompressedWeight(self.ticket, layout, view.shape, view.stride())

        with _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext():
            empty = torch.empty(self._layout.stored_bytes // self.itemsize, dtype=self.dtype, device="meta")
            views = func(self._within(empty), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            return _each(torch.Tensor, wrap, views)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        is_composite, written = _traits(func)
        for position, name in written:
            if any(_is_weight(leaf) for leaf in tree_leaves(args[position:][:1] or kwargs.get(name))):
                refuse(f"written to, as by {func}")
        if func.overloadpacket is torch.ops.aten.set_:
            refuse(_SHARED)
        if func.namespace == "c10d":
            # These do not declare what they write, and may use it after they return.
            refuse("sent between processes")
        if is_composite:
            # Only inference mode sends these here whole. Their parts must see views as they would have.
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, func.is_view):
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func.is_view and _is_weight(args[0]):
            return args[0]._view(func, args[1:], kwargs)

        def run(values_of: Callable[[CompressedWeight], torch.Tensor]) -> Any:
            named = {name: _each(CompressedWeight, values_of, value) for name, value in kwargs.items()}
            return func(*_each(CompressedWeight, values_of, args), **named)

        first = next((arg.stored for arg in args if _is_weight(arg)), None)
        # A tracer, or another kind of tensor, might keep what it is given.
        if first is None or first.ring is None or len(types) > 1 or _len_torch_dispatch_stack():
            return run(cls.decoded)
        with first.ring.lock:
            lane: int | None = first.ring.enter(first.group)
            if lane is None:
                return run(cls.decoded)
            buffer = first.ring.buffers[lane]

            def borrow(weight: CompressedWeight) -> torch.Tensor:
                stored = weight.stored
                if stored is None or stored.ring is not first.ring or stored.group != first.group:
                    return weight.decoded()
                if weight.is_whole:
                    return stored.views[lane][0]
                return weight._within(stored.bytes_in[lane].view(weight.dtype))

            def own(result: torch.Tensor) -> torch.Tensor:
                return result.clone() if torch._C._is_alias_of(result, buffer) else result  # type: ignore[attr-defined]

            return _each(torch.Tensor, own, run(borrow))


def _each(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Changes the tensors among an operation's arguments or results, several times faster than `tree_map`."""
    if type(value) in (tuple, list):
        return type(value)([_each(kind, change, item) for item in value])
    return change(value) if isinstance(value, kind) else value


def _end_of(view: torch.Tensor) -> int:
    """The offset of the byte after its last."""
    last = sum((extent - 1) * step for extent, step in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset() + last + 1) * view.itemsize if view.numel() else 0


def _is_weight(value: object) -> bool:
    return type(value) is CompressedWeight


def _can_take_data(tensor: torch.Tensor, data: torch.Tensor) -> Any:
    """PyTorch asks this for `tensor.data = data`, which would leave a plain tensor with a null pointer."""
    if _is_weight(data) and not _is_weight(tensor):
        refuse(_SHARED)
    usual = torch.ops.aten._has_compatible_shallow_copy_type.default
    return usual._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, data)


# The question never reaches `__torch_dispatch__`. Ordinary tensors lack this key, and so do not come here.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


@functools.cache
def _traits(func: Any) -> tuple[bool, list[tuple[int, str]]]:
    """Whether the operation is made of others, and the position and name of each argument that it writes."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_composite = (
        torch._C._dispatch_has_kernel(func.name())
        and has(DispatchKey.CompositeImplicitAutograd)
        and not (has(DispatchKey.CPU) or has(DispatchKey.CUDA))
    )
    arguments = enumerate(func._schema.arguments)
    return is_composite, [(n, arg.name) for n, arg in arguments if arg.alias_info and arg.alias_info.is_write]
