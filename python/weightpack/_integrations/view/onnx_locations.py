"""Which files an ONNX model keeps its tensors in, read from its protobuf."""

import os
from collections.abc import Iterator
from typing import NamedTuple

# For each message that can hold a tensor: the fields that lead to one, and their messages.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _KEY, _VALUE = 13, 14, 1, 2
_VARINT, _BYTES, _FIXED_LENS = 0, 2, {1: 8, 5: 4}
# The messages around an initializer or a constant of the main graph.
_IN_MAIN_GRAPH = (("model", "graph", "tensor"), ("model", "graph", "node", "attribute", "tensor"))
# Protobuf's own limit.
_MAX_DEPTH = 100


class Location(NamedTuple):
    name: str
    is_in_main_graph: bool


def locations(model: bytes) -> set[Location]:
    """It raises `ValueError` for bytes that are no protobuf."""
    return set(_within(memoryview(model), ("model",)))


def _within(message: memoryview, kinds: tuple[str, ...]) -> Iterator[Location]:
    if len(kinds) > _MAX_DEPTH:
        raise ValueError("its graphs are nested too deeply")
    if kinds[-1] == "tensor":
        yield from (Location(name, kinds in _IN_MAIN_GRAPH) for name in _files_of(message))
        return
    for number, value in _fields(message):
        if isinstance(value, memoryview) and (kind := _FIELDS[kinds[-1]].get(number)):
            yield from _within(value, (*kinds, kind))


def _files_of(tensor: memoryview) -> list[str]:
    names, is_external = [], False
    for number, value in _fields(tensor):
        if number == _DATA_LOCATION:
            is_external = value == 1
        elif number == _EXTERNAL_DATA and isinstance(value, memoryview):
            entry = {key: bytes(text) for key, text in _fields(value) if isinstance(text, memoryview)}
            if entry.get(_KEY) == b"location":
                names.append(os.fsdecode(entry.get(_VALUE, b"")))
    return names if is_external else []


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        length, at = _varint(message, at) if wire_type == _BYTES else (_FIXED_LENS.get(wire_type, -1), at)
        if not 0 <= length <= len(message) - at:
            raise ValueError("a field is cut short, or of no known type")
        if wire_type == _BYTES:
            yield number, message[at : at + length]
        at += length


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")
