"""The exceptions and warnings, and how the library's errors become them."""

import errno
import os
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


def describe(file: str | None, tensor: str | None, cause: object) -> str:
    """One line in the library's own pattern. Names can be any text, so control codes are escaped."""
    parts = [file, None if tensor is None else f'tensor "{tensor}"', str(cause)]
    line = ": ".join(part for part in parts if part is not None)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def bad_argument(file: str | None, tensor: str | None, cause: object) -> ArgumentError:
    return ArgumentError._about(file, tensor, cause)


def warn(file: str | None, tensor: str | None, cause: object) -> None:
    """Warns, and blames the code that called into the package."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    level = 1 + max(
        (n for n, (frame, _) in frames if frame.f_code.co_filename.startswith(package)), default=0
    )
    warnings.warn(describe(file, tensor, cause), WeightpackWarning, stacklevel=level)


def os_error(
    code: int | None, errno_name: str, cause: str, notes: list[str], file: str | None, tensor: str | None
) -> OSError:
    """The compiled module raises what this returns. `code` is the system's own, if it reported the
    failure."""
    if code is None:
        code = getattr(errno, errno_name)
    else:
        cause = os.strerror(code)
    return OSError(code, describe(None, tensor, "; ".join([cause, *notes])), file)
