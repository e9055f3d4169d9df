"""Reading a checkpoint's pickles without running code that they name."""

import dataclasses
import enum
import io
import pickle
import sys
from typing import Any

import torch
import torch.distributed.checkpoint.metadata

from ..._core import FormatError
from ..checkpoints.unpickling import Refused, load_restricted

_ADVICE = (
    "allow its classes with torch.serialization.add_safe_globals, or pass weights_only=False if you trust it"
)


def _allowed_by_user() -> dict[str, Any]:
    allowed = {}
    for entry in torch.serialization.get_safe_globals():
        value, path = (
            entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
        )
        allowed[path] = value
    return allowed


def _builder(real: Any) -> type:
    """A class that only makes instances of `real`. A pickle can set attributes on whatever it names, and so
    it must not be given the real one."""

    def build(_cls: type, *arguments: Any) -> Any:
        return real(*arguments) if arguments else real.__new__(real)

    return type("Builder", (), {"__new__": build})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if path in ("collections.OrderedDict", "torch.Size", "torch.serialization._get_layout"):
            return _builder(super().find_class(module, name))
        if module == torch.distributed.checkpoint.metadata.__name__:
            found = vars(sys.modules[module]).get(name)
            is_plain = isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)
            )
            if is_plain and found.__module__ == module:
                return _builder(found)
        if path in (allowed := _allowed_by_user()):
            return allowed[path]
        raise pickle.UnpicklingError(f"it names {path}, which could run code; {_ADVICE}")


def load_metadata(file: str, pickled: bytes) -> Any:
    try:
        return _MetadataUnpickler(io.BytesIO(pickled)).load()
    except Exception as cause:
        raise FormatError._about(file, None, f"the metadata cannot be read: {cause}") from None


def screened(file: str, name: str, saved: bytes | bytearray) -> io.BytesIO:
    """A value that is no tensor, as `torch.save` wrote it. PyTorch's planner unpickles that with no check, so
    it gets what a restricted load has made, saved again."""
    try:
        value = load_restricted(saved)
    except Refused as cause:
        raise FormatError._about(file, name, f"loading this value could run code; {_ADVICE}") from cause
    again = io.BytesIO()
    torch.save(value, again)
    again.seek(0)
    return again
