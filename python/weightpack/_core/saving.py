"""Saving arrays of any library."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .. import _native
from .._frameworks import memory_of
from .._frameworks.base import Memory, Region, Unsuitable
from .errors import bad_argument
from .files import CodecName
from .reports import Report, report_from
from .sources import Path, Source, name_of, open_base

Metadata: TypeAlias = Mapping[str, str] | None


def _memories(file: str, arrays: Mapping[str, Any]) -> dict[str, Memory]:
    if not isinstance(arrays, Mapping):
        raise bad_argument(file, None, f"a dictionary of tensors is needed, not a {type(arrays).__name__}")
    memories = {}
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise bad_argument(file, None, f"the name {name!r} is not a string")
        try:
            memories[name] = memory_of(array, writable=False)
        except Unsuitable as cause:
            raise bad_argument(file, name, cause) from None
    return memories


def _entries(memories: dict[str, Memory]) -> list[tuple[str, str, Sequence[int], Region]]:
    return [(name, memory.dtype, memory.shape, memory.region) for name, memory in memories.items()]


def _checked(file: str, metadata: Metadata) -> dict[str, str] | None:
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise bad_argument(
                file, None, f"metadata must map strings to strings, and that of {key!r} does not"
            )
    return None if metadata is None else dict(metadata)


def save(arrays: Mapping[str, Any], metadata: Metadata) -> bytes:
    name = "<bytes>"
    memories = _memories(name, arrays)
    return _native.save(name, _entries(memories), _checked(name, metadata))


def save_file(
    arrays: Mapping[str, Any],
    path: Path,
    metadata: Metadata,
    codec: CodecName,
    best: bool,
    base: Source | None,
    bits: float | None,
    threads: int,
) -> Report:
    name = os.fsdecode(path)
    memories = _memories(name_of(name), arrays)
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
    return report_from(
        _native.save_file(name, _entries(memories), _checked(name_of(name), metadata), is_plain, options)
    )
