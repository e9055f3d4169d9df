"""Opening a checkpoint from a path, a URL, a buffer or a file object."""

import errno
import io
import os
import stat
import tempfile
from collections.abc import Mapping
from typing import IO, Any, TypeAlias

from .. import _native
from .._native import Checkpoint, Options
from .arrays import Arrays, entries_of, memories_of
from .errors import bad_argument
from .redirects import redirects
from .wrapped import SeekingReader

Path: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = bytes | bytearray | memoryview
Source: TypeAlias = Path | Data | IO[bytes]
Base: TypeAlias = Source | Arrays


def name_of(source: Source) -> str:
    """What errors call it. A URL loses its user, password and query."""
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if not isinstance(name, str):
        return f"<{type(source).__name__}>"
    return _native.name_without_secrets(name)


def is_url(path: Path) -> bool:
    return _native.is_url(os.fsdecode(path))


def refuse_mistyped_url(path: Path) -> None:
    """Fails for a path to be read that names nothing, and has what looks like a URL's secrets."""
    if (name := name_of(path)) != os.fsdecode(path):
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", name)


def open_base(base: Base | Checkpoint | None) -> Checkpoint | None:
    """A checkpoint from `open_checkpoint` brings its own base along."""
    if base is None or isinstance(base, Checkpoint):
        return base
    if isinstance(base, Mapping):
        name = "<tensors>"
        memories = memories_of(name, base)
        return Checkpoint.from_arrays(name, entries_of(memories), memories)
    if isinstance(base, str | os.PathLike):
        return Checkpoint.open_base(redirects.to_load(os.fsdecode(base)))
    return _open(base)


def open_checkpoint(source: Source, base: Base | Checkpoint | None = None, threads: int = 0) -> Checkpoint:
    return _open(source).with_options(Options(base=open_base(base), threads=threads))


def _open(source: Source) -> Checkpoint:
    name = name_of(source)
    if isinstance(source, str | os.PathLike):
        return Checkpoint.open(redirects.to_load(os.fsdecode(source)))
    if isinstance(source, Data):
        return Checkpoint.from_buffer(name, source)
    if not hasattr(source, "read"):
        raise TypeError(f"a path, bytes or a binary file is needed, not {type(source).__name__}")
    return _open_file_object(name, source)


def _open_file_object(name: str, file: Any) -> Checkpoint:
    if not isinstance(file.read(0), bytes):
        raise bad_argument(name, None, "the file must be opened in binary mode")
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        return Checkpoint.from_buffer(name, b"".join(iter(lambda: file.read(1 << 24), b"")))
    # Exact types, since a subclass or wrapper may change the bytes, as gzip's does.
    inner: Any = file
    if type(inner) is tempfile.SpooledTemporaryFile:
        inner = inner._file
    if type(inner) is tempfile._TemporaryFileWrapper:
        inner = inner.file
    if type(inner) is io.BytesIO:
        return Checkpoint.from_buffer(name, inner.getvalue())
    raw = inner.raw if type(inner) in (io.BufferedReader, io.BufferedRandom) else inner
    if type(raw) is io.FileIO and os.name == "posix":
        inner.flush()
        return Checkpoint.from_file(name, raw)

    reader = SeekingReader(file)
    backing = file if _is_backed_by_regular_file(file) else None
    return Checkpoint.from_reader(name, reader.size(), reader.read, backing)


def _is_backed_by_regular_file(file: Any) -> bool:
    try:
        return os.name == "posix" and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return False
