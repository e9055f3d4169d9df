"""A checkpoint's tensors as vLLM's models get them: CPU tensors that have not been read yet.

Like the mapped tensors of vLLM's own loader, they cost nothing to keep, to slice or to pass over. Copying one
decodes just its values, on the target's device. So a worker reads only its share, and no rule of ours has to
know which that is. Any other operation reads the tensor into host memory first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from ..._core import Loader, Tensor, target_memory
from ..._frameworks.torch import DTYPES, Torch, usual_memories
from ..._resident.internals import NO_TORCH_FUNCTION, make_wrapper_subclass, traits_of, written_arguments

aten = torch.ops.aten
_VIEWS = {aten.alias, aten.as_strided, aten.detach, aten.expand, aten.permute, aten.select, aten.slice}
_VIEWS |= {aten.split, aten.split_with_sizes, aten.squeeze, aten.t, aten.transpose, aten.unbind}
_VIEWS |= {aten.unsqueeze, aten.view, aten._reshape_alias}
# An archive is read in chunks of this size, so a shorter gap between wanted values saves nothing.
_CHUNK_LEN = 1 << 20
_CPU, _META = torch.device("cpu"), torch.device("meta")


class _Origin:
    """A tensor in its file, which all views of it share."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.flattened()
        self.value_len = DTYPES[tensor.dtype].itemsize
        # Its bytes, once an operation has needed all of them or has written to them.
        self.on_host: torch.Tensor | None = None

    def part(self, span: range) -> Tensor:
        return self.values.rows(span.start // self.value_len, span.stop // self.value_len)

    def read(self, span: range) -> torch.Tensor:
        memory = torch.empty(len(span), dtype=torch.uint8, device=_CPU)
        part = self.part(span)
        Loader(Torch()).fill([(part, target_memory(part, memory))])
        return memory


class UnreadTensor(torch.Tensor):
    origin: _Origin
    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, origin: _Origin, like: torch.Tensor) -> "UnreadTensor":
        unread: Any = make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        unread.origin = origin
        return unread  # type: ignore[no-any-return]

    def span(self) -> range:
        """The bytes of its origin from its first value to its last, widened to the origin's whole values."""
        if self.numel() == 0:
            return range(0)
        start, unit = self.storage_offset() * self.itemsize, self.origin.value_len
        stop = start + reach(self)
        return range(start - start % unit, stop + -stop % unit)

    def laid_over(self, memory: torch.Tensor, start: int = 0) -> torch.Tensor:
        """An ordinary tensor like it, in memory that has its origin's bytes from `start` on."""
        offset = self.storage_offset() - start // self.itemsize
        view = torch.empty(0, dtype=self.dtype, device=memory.device)
        return view.set_(memory.untyped_storage(), offset, self.shape, self.stride())

    def read(self, shares_memory: bool = False) -> torch.Tensor:
        """Its values. With `shares_memory`, writing to them changes all views of the tensor."""
        origin, span, whole = self.origin, self.span(), range(self.origin.values.nbytes)
        if origin.on_host is None and (shares_memory or span == whole):
            origin.on_host = origin.read(whole)
        if origin.on_host is not None:
            return self.laid_over(origin.on_host)
        return self.laid_over(origin.read(span), span.start)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if traits_of(func).is_composite:
            return func.decompose(*args, **kwargs)
        if func.overloadpacket in _VIEWS:
            return args[0]._view(func, args[1:], kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            return return_and_correct_aliasing(func, args, kwargs, args[0]._view(func, args[1:], kwargs))
        if func is aten.copy_.default and can_copy(args[0], args[1]):
            copying = Copying(copies_for(args[0], args[1]))
            copying.read()
            copying.finish()
            return args[0]
        shared = [*written_arguments(func, args, kwargs), *(args[:1] if func.is_view else ())]
        args, kwargs = tree_map_only(
            cls, lambda unread: unread.read(any(unread is other for other in shared)), (args, kwargs)
        )
        return func(*args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        # A view must be an inference tensor just if its base is.
        with torch.inference_mode(self.is_inference()):
            nothing = torch.empty(self.origin.values.nbytes // self.itemsize, dtype=self.dtype, device=_META)
            views = func(
                nothing.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs
            )
            if isinstance(views, torch.Tensor):
                return UnreadTensor(self.origin, views)
            return [UnreadTensor(self.origin, view) for view in views]

    # These reach for a tensor's memory without calling an operator.

    def data_ptr(self) -> int:
        return self.read(shares_memory=True).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.read(shares_memory=True).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read(shares_memory=True).numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"UnreadTensor({self.origin.values.name!r}, {list(self.shape)}, {self.dtype})"


def unread(tensor: Tensor) -> torch.Tensor:
    """Values of less than a byte cannot be read in any range, so those are read at once."""
    if tensor.dtype not in DTYPES or tensor.dtype == "F4":
        return Loader(Torch()).load([tensor], _CPU)[0]  # type: ignore[no-any-return]
    # The modes of a load need not see this, and would make it several times as slow.
    with torch._C.DisableTorchFunction():
        like = torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype], device=_META)
        return UnreadTensor(_Origin(tensor), like)


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the start of its first value to the end of its last. It must have values."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has its values in memory of its own."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return is_dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def can_copy(target: torch.Tensor, source: Any) -> bool:
    """Whether `copies_for` can stand in for `target.copy_(source)`."""
    is_unread = isinstance(source, UnreadTensor) and source.origin.on_host is None
    is_tracked = target.requires_grad and torch.is_grad_enabled()
    return is_unread and is_plain(target) and target.shape == source.shape and not is_tracked


class Copy(NamedTuple):
    target: torch.Tensor
    source: UnreadTensor
    span: range
    # Whether the source's bytes can be decoded straight into the target.
    is_direct: bool


def copies_for(target: torch.Tensor, source: UnreadTensor) -> list[Copy]:
    """There are several for a slice with long gaps, such as the same rows of each matrix of a stack."""
    if target.is_meta or target.numel() == 0:
        return []
    target, span = target.detach(), source.span()
    if len(span) - source.nbytes > _CHUNK_LEN:
        axis = max(range(source.ndim), key=lambda axis: source.stride(axis) * (source.shape[axis] > 1))
        if source.stride(axis) * source.itemsize - reach(source.select(axis, 0)) >= _CHUNK_LEN:
            pairs: Any = zip(target.unbind(axis), source.unbind(axis), strict=True)
            return [copy for pair in pairs for copy in copies_for(*pair)]
    is_alike = target.dtype is source.dtype and target.is_contiguous() and source.is_contiguous()
    return [Copy(target, source, span, is_alike and len(span) == source.nbytes)]


class Copying:
    """Makes copies with one read for all. No two targets may overlap."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        self._copies = list(copies)
        self._staged: dict[tuple[_Origin, range], torch.Tensor] = {}
        pairs = []
        for target, source, span, is_direct in copies:
            if is_direct:
                pairs.append((source.origin.part(span), target.view(-1).view(torch.uint8)))
            elif (source.origin, span) not in self._staged:
                memory = torch.empty(len(span), dtype=torch.uint8, device=target.device)
                self._staged[source.origin, span] = memory
                pairs.append((source.origin.part(span), memory))
        known = usual_memories((memory for _, memory in pairs), writable=True)
        self._pairs = [
            (tensor, target_memory(tensor, memory, found))
            for (tensor, memory), found in zip(pairs, known, strict=True)
        ]

    def read(self) -> None:
        """Any thread may call it."""
        if self._pairs:
            Loader(Torch()).fill(self._pairs)

    def finish(self) -> None:
        """Call it after `read`."""
        for target, source, span, is_direct in self._copies:
            if not is_direct:
                target.copy_(source.laid_over(self._staged[source.origin, span], span.start))
        # What still refers to a weight keeps it from being tiled.
        self._copies, self._pairs, self._staged = [], [], {}


def read_those_kept(model: Module) -> None:
    """A model may keep a checkpoint's tensor itself. Its compiled code then needs an ordinary one."""
    for layer in model.modules():
        attributes = vars(layer)
        for holder in attributes, *(value for value in attributes.values() if type(value) is dict):
            for name, kept in list(holder.items()):
                if type(kept) is UnreadTensor:
                    values = kept.read()
                    holder[name] = Parameter(values, False) if isinstance(kept, Parameter) else values
