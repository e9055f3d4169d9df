"""Putting off a model's copies from unread tensors, since one small read cannot keep the pipeline full."""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._resident.internals import count_dispatch_modes
from .calls import QUESTIONS, name_of, tensors_among
from .unread import Copy, UnreadTensor, can_copy, copies_for, copy_all, is_plain, reach

# The bytes that may wait to be read, and those of them that need memory on the way to their targets.
_MAX_WAITING, _MAX_STAGED = 2 << 30, 256 << 20
_VIEWS = {"data", "detach", "narrow", "select", "t", "transpose", "unsqueeze", "view"}


def _needs_no_values(name: str, args: Any) -> bool:
    if name == "__getitem__":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        return all(type(item) in (int, slice, NoneType, EllipsisType) for item in index)
    return name in QUESTIONS or name in _VIEWS


class Batcher(TorchFunctionMode):
    """Inside it, a copy is made before anything else uses its target, and by the end at the latest."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[Copy] = []
        # The addresses that those will write, by the address of their storage.
        self._targets: dict[int, list[range]] = {}
        self._waiting_len = self._staged_len = 0

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)  # type: ignore[no-untyped-call]
        if kind is None:
            self.flush()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        # A dispatch mode, such as vLLM's that counts what has been loaded, must see each copy.
        if name == "copy_" and len(args) > 1 and can_copy(args[0], args[1]) and not count_dispatch_modes():
            self._put_off(args[0], args[1])
            return args[0]
        if name == "__set__" and isinstance(args[1], UnreadTensor):
            args = args[0], args[1].read(shares_memory=True)
        uses_values = self._waiting and not _needs_no_values(name, args)
        if uses_values and any(map(self._may_be_waiting, tensors_among([*args, *kwargs.values()]))):
            self.flush()
        return func(*args, **kwargs)

    def _may_be_waiting(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, UnreadTensor):
            tensor_on_host = tensor.origin.on_host
            return tensor_on_host is not None and self._may_be_waiting(tensor_on_host)
        # Another kind of tensor may be a wrapper around any target.
        return not is_plain(tensor) or tensor.untyped_storage().data_ptr() in self._targets

    def _put_off(self, target: torch.Tensor, source: UnreadTensor) -> None:
        for copy in copies_for(target, source):
            storage, start = copy.target.untyped_storage().data_ptr(), copy.target.data_ptr()
            stop = start + reach(copy.target)
            staged_len = 0 if copy.is_direct else len(copy.span)
            overlaps = any(
                start < other.stop and other.start < stop for other in self._targets.get(storage, ())
            )
            if overlaps or self._staged_len + staged_len > _MAX_STAGED or self._waiting_len >= _MAX_WAITING:
                self.flush()
            self._waiting.append(copy)
            self._targets.setdefault(storage, []).append(range(start, stop))
            self._waiting_len += len(copy.span)
            self._staged_len += staged_len

    def flush(self) -> None:
        """Copies that fail go on waiting. So if the model catches the error, the end raises it again."""
        with torch._C.DisableTorchFunction():
            copy_all(self._waiting)
        self._waiting.clear()
        self._targets.clear()
        self._waiting_len = self._staged_len = 0
