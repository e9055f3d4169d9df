"""After Ctrl-C, or a refusal by the system, the exception is the usual one and no file has changed."""

import errno
import io
import os
import resource
import signal
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from cycles import limited
from support import assert_same, full_gpu, needs_gpu, run_case, weights
from weightpack import compress, decompress, safe_open
from weightpack.torch import load, load_file, load_into, save, save_file

TENSORS = {"w": weights(2048, 1024)}
WRITES = {
    "save_file": lambda: save_file(TENSORS, "old.wpk"),
    "a plain save_file": lambda: save_file(TENSORS, "old.safetensors"),
    "compress": lambda: compress("source/model.safetensors", "old.wpk", force=True),
    "a folder": lambda: compress("source", "old", force=True),
    "decompress": lambda: decompress("source.wpk", "old.safetensors", force=True),
}
every_write = pytest.mark.parametrize("write", WRITES)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def unchanged_folder(monkeypatch):
    """The current folder has sources and earlier outputs. Unlike pytest's own, any user can reach it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        monkeypatch.chdir(folder)
        os.mkdir("source")
        os.mkdir("old")
        for name in "source/model.safetensors", "source.wpk":
            save_file(TENSORS, name)
        for name in "old.wpk", "old.safetensors", "old/model.safetensors.wpk":
            save_file({"old": weights(9)}, name)
        before = contents()
        yield
        is_unchanged = contents() == before
        assert is_unchanged, sorted(contents())


pytestmark = pytest.mark.usefixtures("unchanged_folder")


@every_write
def test_a_full_disk(write):
    with pytest.raises(OSError, match="old") as caught, limited(resource.RLIMIT_FSIZE, 1 << 20):
        WRITES[write]()
    assert caught.value.errno == errno.EFBIG


@contextmanager
def read_only():
    """Permissions do not bind root, so it becomes another user meanwhile."""
    user = os.geteuid()
    for path in Path(), *Path().rglob("*"):
        path.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@every_write
def test_a_read_only_folder(write):
    with read_only():
        assert_same(load_file("source.wpk"), TENSORS)
        with pytest.raises(PermissionError, match="old"):
            WRITES[write]()


def test_too_many_open_files():
    with pytest.raises(OSError, match=r"source\.wpk") as caught, limited(resource.RLIMIT_NOFILE, 0):
        load_file("source.wpk")
    assert caught.value.errno == errno.EMFILE


@needs_gpu
def test_a_full_gpu():
    """A new process has no buffers left from earlier loads."""
    run_case("test_faults.on_a_full_gpu")


def on_a_full_gpu():
    wanted = {"w": TENSORS["w"].cuda()}
    target = {"w": torch.zeros_like(wanted["w"])}
    with full_gpu():
        with pytest.raises((MemoryError, torch.cuda.OutOfMemoryError)):
            load_file("source.wpk", "cuda")
        with pytest.raises(MemoryError, match=r"source\.wpk"):
            load_into(target, "source.wpk")
        # A full GPU must not cost a checkpoint. The CPU encodes it, and the report says so.
        assert save_file(wanted, "rescued.wpk").bytes_encoded_on_gpu == 0
    assert_same(load_file("rescued.wpk"), TENSORS)
    os.remove("rescued.wpk")
    load_into(target, "source.wpk")
    assert_same(target, wanted)
    assert_same(load(save(wanted), "cuda"), wanted)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with the signal ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def endless(tmp_path):
    """A checkpoint of 64 GiB that takes no room."""
    header = b'{"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (1 << 36, 1 << 36)
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + (1 << 36))
    yield path
    path.unlink()


@pytest.mark.parametrize("write", ["save_file", "compress", "a folder"])
def test_ctrl_c_during_a_write(ctrl_c, endless, write):
    count, ended = len(contents()), threading.Event()

    def interrupt():
        while not ended.wait(0.001):
            if sum(len(folders + files) for _, folders, files in os.walk(".")) > count:
                return ctrl_c()

    writes = {
        "save_file": lambda: save_file({f"{n}": TENSORS["w"] for n in range(1 << 13)}, "old.wpk"),
        "compress": lambda: compress(endless, "old.wpk", force=True),
        "a folder": lambda: compress(endless.parent, "old", force=True),
    }
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            writes[write]()
    finally:
        ended.set()


def test_ctrl_c_stops_a_load_midway(ctrl_c, endless, device):
    class Interrupting(io.FileIO):
        given = 0

        def read(self, size):
            if size > 100_000:
                self.given += size
                if self.given >= 4 << 20 > self.given - size:
                    ctrl_c()
                time.sleep(0.05)
            return super().read(size)

    with Interrupting(endless) as file, pytest.raises(KeyboardInterrupt):
        safe_open(file, "pt", device, threads=2).get_slice("w")[: 256 << 20]
    assert file.given < 128 << 20
    assert_same(load_file("source.wpk", device), TENSORS)
