"""Helpers for the tests. Tensors are compared as bytes, never as numbers."""

import gc
import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


def unavailable(reason):
    """Skips a test for want of something that CI must have."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def weights(*shape, dtype=torch.bfloat16, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * 0.02).to(device, dtype)


def free_memory():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@contextmanager
def full_gpu():
    """The driver has under 2 MiB left, and PyTorch's cache has room for a few small tensors."""
    free_memory()
    ballast = []
    try:
        # PyTorch takes 2 MiB at a time from the driver for the last size.
        for size in 1 << 34, 1 << 30, 1 << 26, 1 << 20:
            with suppress(torch.cuda.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        ballast.pop()
        yield
    finally:
        ballast.clear()
        torch.cuda.empty_cache()


def raw(array):
    if isinstance(array, torch.Tensor):
        dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""
    return array.tobytes()


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert sorted(found) == sorted(wanted)
        for name in wanted:
            assert_same(found[name], wanted[name])
        return
    assert (found.dtype, tuple(found.shape)) == (wanted.dtype, tuple(wanted.shape))
    is_equal = raw(found) == raw(wanted)
    assert is_equal


def parse_plain(path):
    """A plain file's tensors as (dtype, shape, bytes) and its metadata, read without weightpack."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", None)
    body = data[start:]
    return {k: (v["dtype"], v["shape"], body[slice(*v["data_offsets"])]) for k, v in header.items()}, metadata


def damage(path, share=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * share)] ^= 0x10
    path.write_bytes(data)


def run_python(program, *arguments, **environment):
    line = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Printed(NamedTuple):
    output: str
    errors: str

    @property
    def json(self):
        return json.loads(self.output)


def command(*arguments, status=0):
    """Runs `weightpack`, which must end with this status."""
    line = [sys.executable, "-m", "weightpack", *map(str, arguments)]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return Printed(done.stdout, done.stderr)


def run_case(function, *arguments, **environment):
    """Calls a function of these tests, named with its module, in a new process."""
    module = function.partition(".")[0]
    program = f"import sys; sys.path.insert(0, sys.argv[1]); import {module}; {function}(*sys.argv[2:])"
    return run_python(program, HERE, *arguments, **environment)
