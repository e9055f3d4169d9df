"""How the package behaves in its host process: imports, threads, forks and leaks."""

import linecache
import sys
import threading

import pytest
import torch

import cycles
from support import assert_same, run_case, run_python, weights
from weightpack import compress, verify
from weightpack.torch import load_file, save, save_file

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
def test_a_thousand_cycles_leak_nothing(tmp_path, device):
    print(run_case("test_process.a_thousand_cycles", tmp_path / "m.wpk", device))


def a_thousand_cycles(path, device):
    # The zeros take little time, and are enough for a second thread.
    tensors = {"w": weights(256, 256, device=device), "zeros": torch.zeros(1 << 19, device=device)}

    def on_gpu():
        free, total = torch.cuda.mem_get_info()
        return {"GPU bytes": total - free, "PyTorch's GPU bytes": torch.cuda.memory_allocated()}

    cycles.run(path, tensors, lambda source: load_file(source, device), dict if device == "cpu" else on_gpu)
    assert_same(load_file(path, device), tensors)
