"""How the package behaves in its host process: imports, threads, signals, forks and leaks."""

import gc
import io
import linecache
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from support import assert_same, damage, run_python, weights
from weightpack import FormatError, compress, safe_open, verify
from weightpack.torch import load, load_file, save, save_file

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@linux_only
def test_importing_brings_no_library_and_no_driver():
    program = """
        import sys, weightpack
        print(sorted({"torch", "numpy", "transformers", "huggingface_hub", "jax"} & set(sys.modules)))
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(program).split() == ["[]", "False"]


def test_numpy_needs_no_pytorch(path, saved):
    program = """
        import sys
        sys.modules["torch"] = None
        from weightpack.numpy import load, load_file, save
        print(load(save(load_file(sys.argv[1])))["bias"].shape)
    """
    assert run_python(program, path).strip() == "(768,)"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """256 MiB that take little memory to make, and a plain and a packed file of them."""
    folder, base = tmp_path_factory.mktemp("large"), weights((1 << 22) + 32)
    tensors = {f"{n}": base[n : n + (1 << 22)] for n in range(32)}
    save_file(tensors, folder / "m.safetensors")
    save_file(tensors, folder / "m.wpk")
    return tensors, folder / "m.safetensors", folder / "m.wpk"


@pytest.fixture(params=["load_file", "save", "save_file", "compress", "verify"])
def long_call(request, large, path):
    tensors, plain, packed = large
    return {
        "load_file": lambda: load_file(packed),
        "save": lambda: save(tensors),
        "save_file": lambda: save_file(tensors, path),
        "compress": lambda: compress(plain, path),
        "verify": lambda: verify(packed),
    }[request.param]


def test_other_threads_run_during_a_long_call(long_call):
    main, inside, finished = threading.get_ident(), set(), threading.Event()

    def watch():
        while not finished.wait(0.001):
            frame = sys._current_frames()[main]
            inside.add(linecache.getline(frame.f_code.co_filename, frame.f_lineno))

    # With this interval the watcher runs only when the main thread lets go of the lock of its own accord.
    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        long_call()
    finally:
        finished.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert any("_native." in line for line in inside)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with the signal ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_load_midway(large):
    class Interrupting(io.FileIO):
        reads = 0

        def read(self, size):
            if size > 100_000:
                self.reads += 1
                if self.reads == 3:
                    os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.05)
            return super().read(size)

    with Interrupting(large[2]) as file, pytest.raises(KeyboardInterrupt):
        load_file(file)
    # The whole file takes over 170.
    assert file.reads < 100


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_during_a_save_leaves_the_old_file(large, path, saved):
    def interrupt():
        while len(list(path.parent.iterdir())) < 2:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    tensors = {f"{copy}.{name}": tensor for copy in range(64) for name, tensor in large[0].items()}
    with pytest.raises(KeyboardInterrupt):
        save_file(tensors, path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(load_file(path), saved)


@linux_only
def test_a_forked_child_can_load(path, saved):
    program = """
        import os, sys, weightpack
        file = weightpack.safe_open(sys.argv[1], "numpy")
        wanted = file.get_tensor("big").tobytes()
        if os.fork() == 0:
            os._exit(0 if file.get_tensor("big").tobytes() == wanted else 1)
        print(os.wait()[1])
    """
    assert run_python(program, path).strip() == "0"


@linux_only
def test_a_thousand_round_trips_leak_nothing(path, tmp_path, device):
    tensors, bad = {"w": weights(512, 512, device=device)}, tmp_path / "bad"
    save_file(tensors, path)
    save_file(tensors, bad)
    damage(bad)

    def usage_after(rounds):
        for _ in range(rounds):
            load(save(load_file(io.BufferedReader(io.BytesIO(path.read_bytes())), device)), device)
            with pytest.raises(FormatError):
                safe_open(bad, "pt", device).get_tensor("w")
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        on_gpu = 0 if device == "cpu" else -torch.cuda.mem_get_info()[0]
        return resident, on_gpu, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before, after = usage_after(100), usage_after(900)
    # Keeping one copy in each round would take over 300 MiB.
    for first, last, allowed in zip(before, after, (64 << 20, 16 << 20, 0, 1), strict=True):
        assert last - first <= allowed
