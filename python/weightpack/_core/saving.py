"""Saving arrays of any library."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from .. import _native
from .arrays import entries_of, memories_of
from .errors import bad_argument
from .files import CodecName
from .redirects import redirects
from .reports import Report, report_from
from .sources import Base, Path, name_of, open_base

Metadata: TypeAlias = Mapping[str, str] | None


def _checked(file: str, metadata: Metadata) -> dict[str, str] | None:
    if not isinstance(metadata, Mapping | None):
        raise bad_argument(file, None, f"metadata must be a dictionary, not a {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise bad_argument(
                file, None, f"metadata must map strings to strings, and that of {key!r} does not"
            )
    return None if metadata is None else dict(metadata)


def save(arrays: Mapping[str, Any], metadata: Metadata, base: Base | None, threads: int) -> bytes:
    name = "<bytes>"
    memories = memories_of(name, arrays)
    options = _native.Options(base=open_base(base), threads=threads)
    return _native.save(name, entries_of(memories), _checked(name, metadata), options)


def save_file(
    arrays: Mapping[str, Any],
    path: Path,
    metadata: Metadata,
    codec: CodecName,
    best: bool,
    base: Base | None,
    bits: float | None,
    threads: int,
) -> Report:
    name = os.fsdecode(path)
    memories = memories_of(name_of(name), arrays)
    is_plain = not _native.is_packed_name(name)
    if is_plain and (codec != "auto" or best or base is not None or bits is not None):
        raise bad_argument(
            name_of(name),
            None,
            "codec, best, base and bits need a packed file, and this name is a plain one's",
        )
    options = _native.Options(
        codec=codec, best=best, base=open_base(base), bits=bits, force=True, threads=threads
    )
    entries, checked = entries_of(memories), _checked(name_of(name), metadata)
    with redirects.to_save(name) as output:
        done = _native.save_file(output, entries, checked, is_plain, options)
    return report_from(done)


def check_removable(files: Iterable[Path]) -> None:
    """Fails if another archive is a difference from any of these local files."""
    if names := [os.fsdecode(file) for file in files]:
        _native.check_removable(names)


def release_save_buffers() -> None:
    """Frees the buffers that are kept from one save to the next, on the host and on GPUs."""
    _native.release_save_buffers()
