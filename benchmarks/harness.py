"""What the Python benchmarks share: real weights at any size, fresh processes, and timing."""

import argparse
import math
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
SIDE = 4096


class Setup(NamedTuple):
    sample: Path
    device: str
    size: int
    repeats: int

    def matrices(self) -> dict[str, Sequence[int]]:
        return {f"layer.{n}.weight": (SIDE, SIDE) for n in range(max(1, self.size // (2 * SIDE * SIDE)))}

    def weights(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
        """The sample, repeated with an odd period. Chunks start at multiples of a power of two, so no two
        are equal and deduplication gains nothing."""
        sample = torch.frombuffer(bytearray(self.sample.read_bytes()), dtype=torch.bfloat16).to(self.device)
        period = sample[: (len(sample) - 1) | 1]
        tensors, start = {}, 0
        for name, shape in shapes.items():
            count = math.prod(shape)
            run = period.roll(-start).repeat(-(-count // len(period)))
            tensors[name], start = run[:count].view(*shape).clone(), (start + count) % len(period)
        return tensors

    def check(self, found: Mapping[str, torch.Tensor], shapes: Mapping[str, Sequence[int]]) -> None:
        for name, wanted in self.weights(shapes).items():
            if not torch.equal(found[name].view(torch.int16), wanted.view(torch.int16)):
                raise RuntimeError(f"{name} differs from the original")

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def start_device(self) -> None:
        torch.zeros(1, device=self.device)
        self.synchronize()

    def seconds(self, work: Callable[[], object]) -> float:
        """The result is freed after the clock has stopped."""
        self.synchronize()
        start = time.perf_counter()
        result = work()
        self.synchronize()
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    def describe(self) -> str:
        hardware = platform.machine() if self.device == "cpu" else torch.cuda.get_device_name(self.device)
        versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "safetensors"))
        return f"{hardware}, {os.cpu_count()} cores; {versions}"


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    arguments.add_argument("folder", type=Path, help="where to write; it is left as it was")
    arguments.add_argument("--device", default="cuda:0")
    arguments.add_argument("--gib", type=float, default=4, help="the size of the weights")
    arguments.add_argument("--repeats", type=int, default=5)
    return arguments


def setup_from(arguments: argparse.Namespace) -> Setup:
    return Setup(arguments.sample, arguments.device, int(arguments.gib * 2**30), arguments.repeats)


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    """The parent never starts CUDA, so each child starts it afresh, with nothing pinned or cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def files_of(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


def evict(files: Iterable[Path]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(size: int, times: Sequence[float]) -> str:
    """The median in GB/s, and the range."""
    slowest, median, fastest = (size / t / 1e9 for t in (max(times), statistics.median(times), min(times)))
    return f"{median:6.2f}" if len(times) == 1 else f"{median:6.2f} ({slowest:.2f} to {fastest:.2f})"
