"""Reading what `torch.save` has written, without running code that it names."""

import argparse
import collections
import datetime
import decimal
import io
import os
import pathlib
import pickle
import re
import threading
import types
import uuid
from contextlib import ExitStack, suppress
from typing import IO, Any

import torch

# PyTorch has one list of allowed classes for the whole process. A signal's handler may save state while its
# thread has this.
_allowing = threading.RLock()


class Refused(Exception):
    """Its text is the cause."""


def _plain_values() -> list[Any]:
    """Classes that training state often has, that only hold data, and that PyTorch does not allow by
    itself."""
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace, collections.deque, io.BytesIO]
    allowed += [datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone]
    allowed += [decimal.Decimal, uuid.UUID, bytes, frozenset, range, slice]
    allowed += [pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath]
    with suppress(ImportError):
        import numpy

        allowed += [numpy.ndarray, numpy.dtype, numpy.zeros(0).__reduce__()[0], numpy.int8(0).__reduce__()[0]]
        allowed += {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}
    return allowed


def load_restricted(saved: Any, map_location: Any = None) -> Any:
    """`saved` is bytes, a path or a binary file."""
    with ExitStack() as stack:
        file: IO[bytes]
        if isinstance(saved, str | os.PathLike):
            file = stack.enter_context(open(saved, "rb"))
        else:
            file = io.BytesIO(saved) if isinstance(saved, bytes | bytearray) else saved
        start = file.tell()
        # Before PyTorch 2.6, its older formats could run code even in a restricted load.
        if file.read(4) != b"PK\x03\x04":
            raise Refused("it is not in the format that torch.save has had since PyTorch 1.6")
        file.seek(start)
        stack.enter_context(_allowing)
        already = torch.serialization.get_safe_globals()
        stack.enter_context(
            torch.serialization.safe_globals([k for k in _plain_values() if k not in already])
        )
        try:
            return torch.load(file, map_location, weights_only=True)
        except pickle.UnpicklingError as cause:
            raise Refused(_in_brief(str(cause))) from cause
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, EOFError, ValueError, LookupError) as cause:
            raise Refused(str(cause)) from cause


def _in_brief(message: str) -> str:
    """PyTorch's message runs to several paragraphs, most of them on an option that we do not have."""
    if named := re.search(r"GLOBAL (\S+)", message):
        return f"it has a {named[1]}; allow that with torch.serialization.add_safe_globals if you trust it"
    reason = re.search(r"WeightsUnpickler error:\s*(.+)", message)
    return reason[1] if reason else message
