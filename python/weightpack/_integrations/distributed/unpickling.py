"""Reading a checkpoint's pickles without running code that they name."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import sys
import threading
import types
import uuid
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint.metadata

from ..._core import FormatError

_ADVICE = (
    "allow its classes with torch.serialization.add_safe_globals, or pass weights_only=False if you trust it"
)
# PyTorch has one list of allowed classes for the whole process.
_allowing = threading.Lock()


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


def _plain_values() -> list[Any]:
    """Classes that training state often has, that only hold data, and that PyTorch does not allow by
    itself."""
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace, collections.deque, io.BytesIO]
    allowed += [datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone]
    allowed += [decimal.Decimal, uuid.UUID, frozenset, range, slice]
    allowed += [pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath]
    with suppress(ImportError):
        import numpy

        allowed += [numpy.ndarray, numpy.dtype, numpy.zeros(0).__reduce__()[0], numpy.int8(0).__reduce__()[0]]
        allowed += {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}
    return allowed


def screened(file: str, name: str, saved: bytes | bytearray) -> io.BytesIO:
    """A value that is no tensor, as `torch.save` wrote it. PyTorch's planner unpickles that with no check, so
    it gets what a restricted load has made, saved again."""
    if not saved.startswith(b"PK\x03\x04"):
        # Before PyTorch 2.6, its older formats could run code even in a restricted load.
        raise FormatError._about(file, name, f"loading this value could run code; {_ADVICE}")
    with _allowing:
        already = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([kind for kind in _plain_values() if kind not in already]):
            try:
                value = torch.load(io.BytesIO(saved), weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as cause:
                raise FormatError._about(
                    file, name, f"loading this value could run code; {_ADVICE}"
                ) from cause
    again = io.BytesIO()
    torch.save(value, again)
    again.seek(0)
    return again
