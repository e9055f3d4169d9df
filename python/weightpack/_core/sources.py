"""Opening a checkpoint from a path, a URL, a buffer or a file object."""

import io
import os
import re
import threading
from typing import IO, Any, TypeAlias

from .._native import Checkpoint, Options
from .errors import misuse

Path: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = bytes | bytearray | memoryview
Source: TypeAlias = Path | Data | IO[bytes]


def name_of(source: Source) -> str:
    """What errors call it. A web address loses its user, password and query."""
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if not isinstance(name, str):
        return f"<{type(source).__name__}>"
    address = re.match(r"(https?://)(?:[^/?#]*@)?([^?#]*)", name)
    return "".join(address.groups()) if address else name


def is_url(path: Path) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", os.fsdecode(path)) is not None


def open_base(base: Source | None) -> Checkpoint | None:
    return None if base is None else _open(base)


def open_checkpoint(source: Source, base: Source | None = None, threads: int = 0) -> Checkpoint:
    return _open(source).with_options(Options(base=open_base(base), threads=threads))


def _open(source: Source) -> Checkpoint:
    name = name_of(source)
    if isinstance(source, str | os.PathLike):
        return Checkpoint.open(os.fsdecode(source))
    if isinstance(source, Data):
        return Checkpoint.from_buffer(name, source)
    if not hasattr(source, "read"):
        raise TypeError(f"a path, bytes or a binary file is needed, not {type(source).__name__}")
    return _open_file_object(name, source)


def _open_file_object(name: str, file: Any) -> Checkpoint:
    if not isinstance(file.read(0), bytes):
        raise misuse(name, None, "the file must be opened in binary mode")
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        return Checkpoint.from_buffer(name, b"".join(iter(lambda: file.read(1 << 24), b"")))
    # Exact types, since a subclass or wrapper may change the bytes, as gzip's does.
    if type(file) is io.BytesIO:
        return Checkpoint.from_buffer(name, file.getvalue())
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is io.FileIO and os.name == "posix":
        file.flush()
        return Checkpoint.from_file(name, raw)

    turn = threading.Lock()

    def read(offset: int, length: int) -> bytes:
        with turn:
            file.seek(offset)
            piece: bytes = file.read(length)
        return piece

    file.seek(0, os.SEEK_END)
    return Checkpoint.from_reader(name, file.tell(), read)
