"""Giving a sleeping allocation of vLLM's its GPU memory again.

vLLM first asks for memory that other machines could share, and where the driver refuses, asks again. That is
slow, and waits for the copies that are under way. We ask once, for the kind that the allocation had.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

_OUT_OF_MEMORY = 2
_ON_DEVICE, _READ_AND_WRITE = 1, 3
_NO_FLAGS = c_uint64(0)
# Room for a `CUmemAllocationProp`, which only the driver reads.
_Properties = c_uint64 * 4


class Mapping(NamedTuple):
    """vLLM's tuple for an allocation, and what kind of memory that had."""

    device: int
    size: int
    address: int
    # Where vLLM keeps the driver's handle of the memory, to release it later.
    handle_address: int
    properties: Any


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the GPU has too little free memory for the model to wake")
    if status:
        raise RuntimeError(f"the model cannot sleep or wake, since {name} failed with CUDA error {status}")


def mapping_of(allocation: tuple[int, int, int, int]) -> Mapping:
    """The allocation must be awake."""
    mapping = Mapping(*allocation, _Properties())
    handle = c_uint64.from_address(mapping.handle_address)
    _call("cuMemGetAllocationPropertiesFromHandle", byref(mapping.properties), handle)
    return mapping


def map_again(mapping: Mapping) -> None:
    address, size = c_uint64(mapping.address), c_size_t(mapping.size)
    _call("cuMemCreate", c_void_p(mapping.handle_address), size, byref(mapping.properties), _NO_FLAGS)
    _call("cuMemMap", address, size, c_size_t(0), c_uint64.from_address(mapping.handle_address), _NO_FLAGS)
    access = (c_int * 3)(_ON_DEVICE, mapping.device, _READ_AND_WRITE)
    _call("cuMemSetAccess", address, size, byref(access), c_size_t(1))
