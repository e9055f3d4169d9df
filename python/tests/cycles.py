"""A thousand cycles of saving and loading, with failures among them, and what the process holds meanwhile.

It is for a process of its own, where no memory that other tests have freed can hide a leak.
"""

import ctypes
import gc
import io
import itertools
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from weightpack import ArgumentError, FormatError, MissingTensorError, safe_open
from weightpack.numpy import save, save_file

MIB = 1 << 20
# The most growth from the 200th cycle to the 1,000th. Each failure happens 40 times in between.
# A thread that has been joined can still be listed for a moment.
ALLOWED = {"host bytes": 16 * MIB, "GPU bytes": 4 * MIB, "mappings": 32, "threads": 2}


@contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


class Failing(io.BytesIO):
    """A file that can be opened, and whose tensors cannot be read."""

    def read(self, size):
        if self.tell() <= len(self.getbuffer()) // 2 < self.tell() + size:
            raise ConnectionError("the line went dead")
        return super().read(size)


def usage():
    """Pinned buffers are mappings whose pages are all resident, so they count in the first two."""
    gc.collect()
    # What glibc keeps of freed memory goes up and down by several MiB.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return {
        "host bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "threads": len(os.listdir("/proc/self/task")),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def run(path, tensors, load, more_usage=dict, count=1000):
    """`load` takes a source. `more_usage` gives further counts."""
    path, good = Path(path), save(tensors)
    damaged = path.with_name("damaged")
    damaged.write_bytes(
        good[: len(good) // 2] + bytes([good[len(good) // 2] ^ 1]) + good[len(good) // 2 + 1 :]
    )

    def save_to_a_full_disk():
        with limited(resource.RLIMIT_FSIZE, len(good) // 2):
            save_file(tensors, path)

    failures = itertools.cycle(
        [
            (FormatError, lambda: load(damaged)),
            (OSError, lambda: load(Failing(good))),
            (MissingTensorError, lambda: safe_open(path, "numpy").get_tensor("absent")),
            (ArgumentError, lambda: save_file({**tensors, "__metadata__": tensors["w"]}, path)),
            (OSError, save_to_a_full_disk),
        ]
    )
    seen = []
    for cycle in range(1, count + 1):
        save_file(tensors, path)
        if cycle % 4 == 0:
            kind, fail = next(failures)
            with pytest.raises(kind):
                fail()
        load(path)
        if cycle % (count // 5) == 0:
            seen.append(more_usage() | usage())
    assert sorted(path.parent.iterdir()) == [damaged, path]
    assert path.read_bytes() == good
    for name in seen[0]:
        print(f"{name} after each {count // 5} cycles:", *(counts[name] for counts in seen))
    for name, first in seen[0].items():
        assert seen[-1][name] - first <= ALLOWED.get(name, 0), name
