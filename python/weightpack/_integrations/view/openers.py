"""The functions that open weight files in native code, where Python's file functions are not asked."""

import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..._core import Checkpoint, FormatError, OpenCheckpoint, OriginalFile
from ..hooks import Wrap, setting
from .changes import saving
from .state import ARCHIVE, as_path, current, hidden


class Opened(NamedTuple):
    """A weight file, by the path that the library knows it by."""

    path: str
    checkpoint: Checkpoint


_Read = Callable[[Opened], OpenCheckpoint]
_read: ContextVar[_Read | None] = ContextVar("weightpack.read", default=None)
# Files that a loaded model goes on reading. The last model to name a path decides what it means.
_kept: dict[str, list[Checkpoint]] = {}


def reading_with(read: _Read) -> AbstractContextManager[None]:
    """In this thread, `safetensors.safe_open` gives what `read` makes of a PyTorch user's file, plain or
    packed. An integration that knows where the tensors are bound can so have them decoded there."""
    return setting(_read, read)


def keep_serving(files: list[Opened], owner: object) -> None:
    """`safetensors.safe_open` goes on opening these files, in any thread, for as long as `owner` lives."""
    for file in files:
        holders = _kept.setdefault(os.path.abspath(file.path), [])
        holders.append(file.checkpoint)
        weakref.finalize(owner, holders.remove, file.checkpoint)


def stored_file(path: str) -> str:
    """The file that weightpack's own loaders open for a path. One that is on the disk is itself."""
    view = current()
    with hidden():
        is_on_disk = os.path.exists(path)
    if view is None or is_on_disk or not view.is_packed(path):
        return path
    with view.serving():
        return view.stored_weights(path)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or str(device).startswith("cuda")


def _holds_safetensors(stored: str) -> bool:
    """We open other formats under any name, and safetensors would refuse them."""
    if stored.endswith((".zst", ".lz4")):
        return True
    with OriginalFile(stored, stored) as file:
        return file.read(9)[8:].strip() in (b"{", b"") and file.size > 8


def _serve(path: str, framework: str, device: Any) -> OpenCheckpoint | None:
    """There is none for a file that safetensors can serve as well by itself."""
    view = current()
    if view is None:
        kept = _kept.get(os.path.abspath(path))
        if kept and not os.path.exists(path):
            return OpenCheckpoint(path, kept[-1], framework, device)
        return None
    path = view.original(path)
    is_torch = framework in ("pt", "torch", "pytorch")
    read = _read.get() if is_torch else None
    if not view.is_packed(path) and not (is_torch and (read or _is_gpu(device)) and os.path.isfile(path)):
        return None
    with view.serving():
        stored = view.stored_weights(path)
        if not _holds_safetensors(stored):
            if not stored.endswith(ARCHIVE):
                return None
            raise FormatError._about(stored, None, "its original is not a safetensors file")
        file = Opened(path, view.checkpoint(path))
        return read(file) if read else OpenCheckpoint(path, file.checkpoint, framework, device)


def _safe_open(real: Any) -> Any:
    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (real, OpenCheckpoint))

    class safe_open(metaclass=Either):
        __doc__ = real.__doc__

        def __new__(cls, filename: Any, framework: str, *arguments: Any, **options: Any) -> Any:
            device = arguments[0] if arguments else options.get("device", "cpu")
            path = as_path(filename)
            served = None if path is None else _serve(path, framework, device)
            return real(filename, framework, *arguments, **options) if served is None else served

    return safe_open


def _serialize_file(real: Any) -> Any:
    def serialize_file(tensor_dict: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
        with saving(filename) as output:
            return real(tensor_dict, output, *arguments, **options)

    return serialize_file


def _script_load(real: Any) -> Any:
    def load(f: Any, *arguments: Any, **options: Any) -> Any:
        view, path = current(), as_path(f)
        if view is None or path is None or not view.is_packed(path := view.original(path)):
            return real(f, *arguments, **options)
        with open(path, "rb") as file:
            return real(file, *arguments, **options)

    return load


HOOKS: dict[str, dict[str, Wrap]] = {
    "safetensors": {"safe_open": _safe_open, "serialize_file": _serialize_file},
    "torch.jit._serialization": {"load": _script_load},
}
