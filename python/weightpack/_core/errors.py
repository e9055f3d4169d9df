"""The exceptions and warnings, and how the library's errors become them."""

import errno
import os
import re
import sys
import traceback
import warnings
from typing import Self


class WeightpackError(Exception):
    """A failure other than a refusal by the system. `file` and `tensor` say what it concerns, if known."""

    __module__ = "weightpack"
    file: str | None = None
    tensor: str | None = None

    @classmethod
    def _about(cls, file: str | None, tensor: str | None, cause: object) -> Self:
        error = cls(describe(file, tensor, cause))
        error.file, error.tensor = file, tensor
        return error

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class FormatError(WeightpackError):
    """The file is damaged, cut short, over a limit, or not a checkpoint."""

    __module__ = "weightpack"


class TooNewError(WeightpackError):
    """A later version of weightpack wrote the file."""

    __module__ = "weightpack"


class MissingTensorError(WeightpackError, KeyError):
    """The checkpoint has no tensor of that name."""

    __module__ = "weightpack"


class ArgumentError(WeightpackError, ValueError):
    """The arguments do not fit each other or the file."""

    __module__ = "weightpack"


class BadIndexError(ArgumentError, IndexError):
    """An index does not fit a tensor. Callers catch it as an `IndexError` or as a `SafetensorError`."""


class WrongBaseError(WeightpackError):
    """The archive is a difference from a base model, which was not given or is another."""

    __module__ = "weightpack"


class GpuError(WeightpackError, RuntimeError):
    """There is no usable GPU, or a call to it failed."""

    __module__ = "weightpack"


class WeightpackWarning(UserWarning):
    """A call succeeded, but not in the way that was asked for."""

    __module__ = "weightpack"


SafetensorError = WeightpackError

_CLASSES: dict[str, type[WeightpackError]] = {
    "WrongFormat": FormatError,
    "Truncated": FormatError,
    "Corrupt": FormatError,
    "OverLimit": FormatError,
    "TooNew": TooNewError,
    "NoSuchTensor": MissingTensorError,
    "WrongBase": WrongBaseError,
    "BadArgument": ArgumentError,
    "NoGpu": GpuError,
    "Gpu": GpuError,
}
_ERRNOS = {
    "Io.NotFound": errno.ENOENT,
    "Io.PermissionDenied": errno.EACCES,
    "Io.AlreadyExists": errno.EEXIST,
    "Io.IsADirectory": errno.EISDIR,
    "Io.NotADirectory": errno.ENOTDIR,
    "Io.ReadOnlyFilesystem": errno.EROFS,
    "Io.StorageFull": errno.ENOSPC,
    "Io.QuotaExceeded": errno.EDQUOT,
    "Io.InvalidFilename": errno.ENAMETOOLONG,
    "Io.ResourceBusy": errno.EBUSY,
    "Io.FileTooLarge": errno.EFBIG,
    "Io.TimedOut": errno.ETIMEDOUT,
    "Io.ConnectionRefused": errno.ECONNREFUSED,
    "Io.ConnectionReset": errno.ECONNRESET,
}


def describe(file: str | None, tensor: str | None, cause: object) -> str:
    """One line in the library's own pattern. Names can be any text, so control codes are escaped."""
    parts = [file, None if tensor is None else f'tensor "{tensor}"', str(cause)]
    line = ": ".join(part for part in parts if part is not None)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def misuse(file: str | None, tensor: str | None, cause: object) -> ArgumentError:
    return ArgumentError._about(file, tensor, cause)


def warn(file: str | None, tensor: str | None, cause: object) -> None:
    """Warns, and blames the code that called into the package."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    level = 1 + max(
        (n for n, (frame, _) in frames if frame.f_code.co_filename.startswith(package)), default=0
    )
    warnings.warn(describe(file, tensor, cause), WeightpackWarning, stacklevel=level)


def from_native(kind: str, message: str, file: str | None, tensor: str | None) -> Exception:
    """The compiled module raises what this returns."""
    if kind in ("OutOfMemory", "Io.OutOfMemory"):
        return MemoryError(message)
    if kind.startswith("Io."):
        cause = message.removeprefix(f"{file}: ").replace("use --force", "pass force=True")
        # Rust has no kind for many codes, such as that for too many open files.
        given = re.search(r" \(os error (\d+)\)$", cause) if os.name == "posix" else None
        code = int(given[1]) if given else _ERRNOS.get(kind, errno.EIO)
        return OSError(code, cause.replace(f" (os error {code})", ""), file)
    error = _CLASSES.get(kind, WeightpackError)(message)
    error.file, error.tensor = file, tensor
    return error
