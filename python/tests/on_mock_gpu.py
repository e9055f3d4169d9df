"""Cases for `test_mock_gpu.py`. The mock runs queued work only when something waits for it."""

import ctypes
import os
import threading
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import cycles
from weightpack import ArgumentError, FormatError, GpuError, WeightpackWarning, safe_open, verify
from weightpack._native import GpuPacker
from weightpack.batch import Codec, compress_bound
from weightpack.dct import dct2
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
    """An array like another on a GPU, with a stream of its own. The mock's device memory is the host's."""

    def __init__(self, ordinal=0, like=WEIGHTS):
        self.nbytes = like.nbytes
        self.ordinal, self.address, self.stream = ordinal, c_void_p(), c_void_p()
        with context(ordinal):
            driver.cuMemAlloc_v2(byref(self.address), c_size_t(self.nbytes))
            driver.cuStreamCreate(byref(self.stream), 1)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": like.shape,
            "typestr": like.dtype.str,
            "data": (self.address.value, False),
            "stream": self.stream.value,
        }

    def __dlpack_device__(self):
        return 2, self.ordinal

    def queue_fill(self, byte):
        with context(self.ordinal):
            driver.cuMemsetD8Async(self.address, byte, c_size_t(self.nbytes), self.stream)

    def tobytes(self):
        with context(self.ordinal):
            driver.cuStreamSynchronize(self.stream)
        return ctypes.string_at(self.address, self.nbytes)


def load(path, **targets):
    with safe_open(path, "numpy") as file:
        file.load_into(targets)
    return file.stats


def round_trip(path):
    save_file({"a": WEIGHTS, "b": -WEIGHTS, "c": 2 * WEIGHTS}, path)
    targets = {"a": Array(0), "b": Array(1), "c": np.empty_like(WEIGHTS)}
    stats = load(path, **targets)
    assert (stats.bytes_out, stats.bytes_decoded_on_cpu) == (3 * WEIGHTS.nbytes, 0)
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


def strided(path):
    values = np.arange(600 * 600, dtype=np.float32).reshape(600, 600).T
    np.save(path := f"{path}.npy", values)
    with pytest.warns(WeightpackWarning, match="CPU decoded 1440000 of 1440000 bytes.*strided"):
        load(path, tensor=(array := Array(0, values)))
    assert array.tobytes() == values.tobytes()


def free_memory():
    free = c_size_t()
    with context(0):
        driver.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
    return free.value


def full(path):
    save_file({"w": WEIGHTS}, path)
    array, before = Array(), Path(path).read_bytes()
    os.environ["MOCK_CUDA_MEMORY"] = str(array.nbytes)
    assert free_memory() == 0
    with pytest.raises(MemoryError, match=r"m\.wpk: .*out of GPU memory"):
        load(path, w=array)
    # The resident models' fallback to the CPU relies on this.
    with pytest.raises(MemoryError):
        GpuPacker(0).pack((array.address.value, array.nbytes, (0, array.stream.value)), "F16", WEIGHTS.shape)
    assert (os.listdir(Path(path).parent), Path(path).read_bytes()) == (["m.wpk"], before)
    # A full GPU must not cost a checkpoint. The CPU encodes it, and the report says so.
    rescued, held = Path(path).with_name("rescued.wpk"), array.tobytes()
    assert save_file({"w": array}, rescued).bytes_encoded_on_gpu == 0
    assert load_file(rescued)["w"].tobytes() == held
    del os.environ["MOCK_CUDA_MEMORY"]
    load(path, w=array)
    assert array.tobytes() == WEIGHTS.tobytes()


def leaks(path):
    array = Array()
    save_file({"w": WEIGHTS}, path)
    load(path, w=array)
    assert save_file({"w": array}, path).bytes_encoded_on_gpu == array.nbytes

    def on_gpu():
        # These are allocations, pinned buffers, streams, events and modules.
        return {"GPU bytes": (1 << 34) - free_memory(), "driver objects": driver.mock_live_objects()}

    # The mock is slow, and its counts are exact, so a tenth of the cycles shows a leak.
    cycles.run(path, {"w": array}, lambda source: load(source, w=array), on_gpu, count=100)
    assert array.tobytes() == WEIGHTS.tobytes()


def fork(path):
    save_file({"w": WEIGHTS}, path)
    array = Array()
    load(path, w=array)
    if os.fork() == 0:
        with pytest.raises(GpuError, match="forked"):
            load(path, w=array)
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7


def transforms(_):
    values = WEIGHTS[:40, :30].astype(np.float64)
    source, target = Array(1, values), Array(1, values)
    for kernels in ({}, {"direct": True}, {"fft_threshold": 8}):
        ctypes.memmove(source.address, values.ctypes.data, values.nbytes)
        target.queue_fill(1)
        assert dct2(source, out=target, **kernels) is target
        found = np.frombuffer(ctypes.string_at(target.address, values.nbytes)).reshape(values.shape)
        np.testing.assert_allclose(found, dct2(values), atol=1e-12)
    source.queue_fill(0)
    assert not np.frombuffer(dct2(source, out=target).tobytes()).any()
    with pytest.raises(ArgumentError, match=r"on cuda:1, and its output .* on cuda:0"):
        dct2(source, out=Array(0, values))


def batches(_):
    codec, text = Codec("cuda:1"), b"to be or not to be, " * 200
    source, target = Array(1), Array(1)
    source.queue_fill(7)
    frames = [bytearray(compress_bound(size)) for size in (len(text), WEIGHTS.nbytes, 0)]
    sizes = codec.compress([text, source, b""], frames)
    frames = [frame[:size] for frame, size in zip(frames, sizes, strict=True)]
    assert codec.decompressed_lens(frames) == [len(text), WEIGHTS.nbytes, 0]

    outputs = [np.zeros(len(text), np.uint8), target, bytearray(len(text)), bytearray(9)]
    target.queue_fill(1)
    *good, cut, cramped = codec.decompress([*frames[:2], frames[0][:-1], frames[0]], outputs)
    assert good == [len(text), WEIGHTS.nbytes]
    assert (outputs[0].tobytes(), target.tobytes()) == (text, b"\7" * WEIGHTS.nbytes)
    assert (type(cut), type(cramped), str(cut)[:7]) == (FormatError, ArgumentError, "item 2:")

    room = bytearray(8)
    assert (codec.decompress([b"\x30abc"], [room], format="lz4-block"), room[:3]) == ([3], b"abc")
    for inputs, outputs, cause in [
        ([text], [], "1 inputs and 0 outputs"),
        ([text], [text], "output 0: it is read-only"),
        ([text, text], [room, room], "overlap"),
        ([memoryview(room)[7:]], [room], "input 0 overlaps"),
        ([Array(0)], [room], "on cuda:0"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            codec.decompress(inputs, outputs)
    for arguments in ({"device": "cpu"}, {"scratch_limit": 1}):
        with pytest.raises(ArgumentError):
            Codec(**arguments)
