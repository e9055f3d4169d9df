"""Cases for `test_mock_gpu.py`. The mock runs queued work only when something waits for it."""

import ctypes
import os
import threading
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from weightpack import ArgumentError, FormatError, GpuError, safe_open, verify
from weightpack.numpy import load_file, save_file

driver = ctypes.CDLL("libcuda.so.1")
WEIGHTS = np.random.default_rng(0).normal(0, 0.02, (100, 300)).astype(np.float16)


@contextmanager
def context(ordinal):
    handle = c_void_p()
    driver.cuDevicePrimaryCtxRetain(byref(handle), ordinal)
    driver.cuCtxPushCurrent_v2(handle)
    yield
    driver.cuCtxPopCurrent_v2(byref(handle))


class Array:
    """An array like `WEIGHTS` on a GPU, with a stream of its own. The mock's device memory is the host's."""

    def __init__(self, ordinal=0):
        self.ordinal, self.address, self.stream = ordinal, c_void_p(), c_void_p()
        with context(ordinal):
            driver.cuMemAlloc_v2(byref(self.address), c_size_t(WEIGHTS.nbytes))
            driver.cuStreamCreate(byref(self.stream), 1)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": WEIGHTS.shape,
            "typestr": "<f2",
            "data": (self.address.value, False),
            "stream": self.stream.value,
        }

    def __dlpack_device__(self):
        return 2, self.ordinal

    def queue_fill(self, byte):
        with context(self.ordinal):
            driver.cuMemsetD8Async(self.address, byte, c_size_t(WEIGHTS.nbytes), self.stream)

    def tobytes(self):
        with context(self.ordinal):
            driver.cuStreamSynchronize(self.stream)
        return ctypes.string_at(self.address, WEIGHTS.nbytes)


def load(path, **targets):
    with safe_open(path, "numpy") as file:
        file.load_into(targets)
    return file.stats


def round_trip(path):
    save_file({"a": WEIGHTS, "b": -WEIGHTS, "c": 2 * WEIGHTS}, path)
    targets = {"a": Array(0), "b": Array(1), "c": np.empty_like(WEIGHTS)}
    assert load(path, **targets)[1:] == (3 * WEIGHTS.nbytes, 0)
    assert save_file(targets, path).bytes_encoded_on_gpu == WEIGHTS.nbytes
    assert verify(path, device="cuda").files == 1
    for arrays in (targets, load_file(path)):
        assert [arrays[name].tobytes() for name in "abc"] == [
            w.tobytes() for w in (WEIGHTS, -WEIGHTS, 2 * WEIGHTS)
        ]


def streams(path):
    save_file({"w": WEIGHTS}, path)
    array = Array()
    array.queue_fill(1)
    load(path, w=array)
    assert array.tobytes() == WEIGHTS.tobytes()
    array.queue_fill(2)
    save_file({"w": array}, path)
    assert load_file(path)["w"].tobytes() == b"\2" * WEIGHTS.nbytes


def contexts(path):
    save_file({"w": WEIGHTS}, path)
    load_file(path)
    assert driver.mock_retained_contexts() == 0
    array = Array(1)
    thread = threading.Thread(target=lambda: load(path, w=array))
    thread.start()
    thread.join()
    assert array.tobytes() == WEIGHTS.tobytes()
    load(path, w=array)
    assert (driver.mock_retained_contexts(), driver.mock_context_depth()) == (0b10, 0)


def errors(path):
    save_file({"w": WEIGHTS}, path)
    array = Array(1)
    for array.ordinal, kind, cause in (
        (0, ArgumentError, "does not belong"),
        (5, GpuError, "no CUDA device 5"),
    ):
        with pytest.raises(kind, match=f'm.wpk: tensor "w": .*{cause}'):
            load(path, w=array)
        with pytest.raises(kind, match=f'm.wpk: tensor "w": .*{cause}'):
            save_file({"w": array}, path)
    array.ordinal = 1
    array.__cuda_array_interface__["data"] = (array.address.value, True)
    with pytest.raises(ArgumentError, match="read-only"):
        load(path, w=array)


def leaks(path):
    save_file({"w": WEIGHTS}, path)
    array, damaged, counts = Array(), bytearray(Path(path).read_bytes()), []
    damaged[len(damaged) // 2] ^= 1
    for _ in range(10):
        load(path, w=array)
        save_file({"w": array}, path)
        with pytest.raises(FormatError, match='tensor "w"'):
            load(damaged, w=array)
        counts.append(driver.mock_live_objects())
    assert len(set(counts[1:])) == 1


def fork(path):
    save_file({"w": WEIGHTS}, path)
    array = Array()
    load(path, w=array)
    if os.fork() == 0:
        with pytest.raises(GpuError, match="forked"):
            load(path, w=array)
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
