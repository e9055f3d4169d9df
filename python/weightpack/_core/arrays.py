"""A dictionary of arrays of any library, as the compiled module takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .._frameworks import memory_of, usual_memories
from .._frameworks.base import Memory, Region, Unsuitable
from .errors import bad_argument

Arrays: TypeAlias = Mapping[str, Any]


def memories_of(file: str, arrays: Arrays) -> dict[str, Memory]:
    """Their bytes, to be read. The result must be kept for as long as its regions are used."""
    if not isinstance(arrays, Mapping):
        raise bad_argument(file, None, f"a dictionary of tensors is needed, not a {type(arrays).__name__}")
    memories = {}
    items = dict(arrays)
    for (name, array), usual in zip(
        items.items(), usual_memories(items.values(), writable=False), strict=True
    ):
        if not isinstance(name, str):
            raise bad_argument(file, None, f"the name {name!r} is not a string")
        try:
            memories[name] = usual or memory_of(array, writable=False)
        except Unsuitable as cause:
            raise bad_argument(file, name, cause) from None
    return memories


def entries_of(memories: dict[str, Memory]) -> list[tuple[str, str, Sequence[int], Region]]:
    return [(name, memory.dtype, memory.shape, memory.region) for name, memory in memories.items()]
