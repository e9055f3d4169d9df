"""Putting off a model's copies from unread tensors, since one small read cannot keep the pipeline full."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..._resident.internals import count_dispatch_modes
from .calls import QUESTIONS, name_of, tensors_among
from .unread import Copy, Copying, UnreadTensor, can_copy, copies_for, is_plain, reach

# Each read has a fixed cost, so a batch grows for as long as the one before it is being read.
_MIN_WAITING = 256 << 20
# The most bytes in a batch, whose files stay open, and of those that need memory on their way.
_MAX_WAITING, _MAX_STAGED = 16 << 30, 128 << 20
_VIEWS = {"data", "detach", "narrow", "select", "t", "transpose", "unsqueeze", "view"}


def _needs_no_values(name: str, args: Any) -> bool:
    if name == "__getitem__":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        return all(type(item) in (int, slice, NoneType, EllipsisType) for item in index)
    # vLLM clears the padding of each embedding and head, and usually there is none.
    return name in _VIEWS or (name == "fill_" and args[0].numel() == 0)


# The addresses that copies will write, by the address of their storage.
_Targets = dict[int, list[range]]


class _Batch(NamedTuple):
    copying: Copying
    reading: Future[None]
    targets: _Targets


class Batcher(TorchFunctionMode):
    """Inside it, a copy is made before anything else uses its target, and by the end at the latest.

    Another thread reads each batch, while the model's code goes on to the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reader = ThreadPoolExecutor(1)
        self._started: list[_Batch] = []
        self._waiting: list[Copy] = []
        self._targets: _Targets = {}
        self._waiting_len = self._staged_len = 0

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)  # type: ignore[no-untyped-call]
        try:
            if kind is None:
                self.flush()
        finally:
            self._reader.shutdown(cancel_futures=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in QUESTIONS:
            return func(*args, **kwargs)
        # A dispatch mode, such as vLLM's that counts what has been loaded, must see each copy.
        if name == "copy_" and len(args) > 1 and can_copy(args[0], args[1]) and not count_dispatch_modes():
            self._put_off(args[0], args[1])
            return args[0]
        if name == "__set__" and isinstance(args[1], UnreadTensor):
            args = args[0], args[1].read(shares_memory=True)
        uses_values = (self._waiting or self._started) and not _needs_no_values(name, args)
        if uses_values and any(map(self._may_be_waiting, tensors_among([*args, *kwargs.values()]))):
            self.flush()
        return func(*args, **kwargs)

    def _may_be_waiting(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, UnreadTensor):
            tensor_on_host = tensor.origin.on_host
            return tensor_on_host is not None and self._may_be_waiting(tensor_on_host)
        # Another kind of tensor may be a wrapper around any target.
        return not is_plain(tensor) or bool(self._to_be_written(tensor.untyped_storage().data_ptr()))

    def _to_be_written(self, storage: int) -> list[range]:
        all_targets = [self._targets, *(batch.targets for batch in self._started)]
        return [addresses for targets in all_targets for addresses in targets.get(storage, ())]

    def _put_off(self, target: torch.Tensor, source: UnreadTensor) -> None:
        for copy in copies_for(target, source):
            storage, start = copy.target.untyped_storage().data_ptr(), copy.target.data_ptr()
            stop = start + reach(copy.target)
            staged_len = 0 if copy.is_direct else len(copy.span)
            if any(start < other.stop and other.start < stop for other in self._to_be_written(storage)):
                self.flush()
            elif self._staged_len + staged_len > _MAX_STAGED or self._waiting_len >= _MAX_WAITING:
                self._start(most_unfinished=1)
            self._waiting.append(copy)
            self._targets.setdefault(storage, []).append(range(start, stop))
            self._waiting_len += len(copy.span)
            self._staged_len += staged_len
        if self._waiting_len >= _MIN_WAITING and all(batch.reading.done() for batch in self._started):
            self._start(most_unfinished=1)

    def flush(self) -> None:
        self._start(most_unfinished=0)

    def _start(self, most_unfinished: int) -> None:
        """A batch that fails stays unfinished. So if the model catches the error, the end raises it again."""
        with torch._C.DisableTorchFunction():
            if self._waiting:
                copying = Copying(self._waiting)
                self._started.append(_Batch(copying, self._reader.submit(copying.read), self._targets))
                self._waiting, self._targets = [], {}
                self._waiting_len = self._staged_len = 0
            while len(self._started) > most_unfinished:
                self._started[0].reading.result()
                self._started[0].copying.finish()
                del self._started[0]
