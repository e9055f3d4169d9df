"""Time reading a large file through `weightpack mount`, beside `weightpack verify` on the same cores.

The archive is in the page cache, and each read has a new mount, so nothing decoded is. The two take turns.
"""

import argparse
import hashlib
import json
import mmap
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

TENSOR_LEN = 32 << 20


def write_model(path: Path, sample: bytes, size: int) -> str:
    """The sample is repeated with an odd period, so no two chunks are equal. It returns the file's hash."""
    header = {}
    for start in range(0, size, TENSOR_LEN):
        span = [start, start + TENSOR_LEN]
        header[f"w{start}"] = {"dtype": "BF16", "shape": [4096, 4096], "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    period = sample[: 2 * ((len(sample) // 2 - 1) | 1)]
    with open(path, "w+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, size, len(period)):
            file.write(period[: size - start])
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def mounted(program: str, archive: Path, peaks: list[int]) -> Iterator[Path]:
    """Gives the file's path, and adds the mount's peak memory in KiB to `peaks`."""
    folder = archive.with_name("shown")
    with subprocess.Popen([program, "mount", archive, folder], stdout=subprocess.PIPE) as mount:
        if mount.stdout is None or not mount.stdout.readline():
            raise RuntimeError("the archive could not be mounted")
        try:
            yield folder / archive.stem
            peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{mount.pid}/status").read_text())[0]))
        finally:
            mount.terminate()


def read(path: Path, length: int) -> None:
    buffer = mmap.mmap(-1, length)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def touch_mapped(path: Path) -> None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped[:: mmap.PAGESIZE]


def processor_seconds() -> float:
    """Those of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the weightpack command")
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("folder", type=Path, help="where to write; it is left as it was")
    parser.add_argument("--gib", type=int, default=4, help="the size of the weights")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    program, size = arguments.program, arguments.gib << 30
    readers: dict[str, Callable[[Path], None]] = {
        "mount, reads of 128 KiB": partial(read, length=128 << 10),
        "mount, reads of 1 MiB": partial(read, length=1 << 20),
        "mount, reads of 16 MiB": partial(read, length=16 << 20),
        "mount, mapped": touch_mapped,
    }
    times: dict[str, list[float]] = {name: [] for name in ("verify", *readers)}
    processor = dict.fromkeys(times, 0.0)
    peaks: list[int] = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        model, archive = Path(scratch, "m.safetensors"), Path(scratch, "m.safetensors.wpk")
        wanted = write_model(model, arguments.sample.read_bytes(), size)
        subprocess.run([program, "compress", "--quiet", "--in-place", model], check=True)
        with mounted(program, archive, peaks) as path, open(path, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != wanted:
                raise RuntimeError("the mount gave other bytes")
        for _ in range(arguments.repeats):
            processor["verify"] -= processor_seconds()
            report = subprocess.check_output([program, "verify", "--json", archive])
            processor["verify"] += processor_seconds()
            times["verify"].append(json.loads(report)["seconds"])
            for name, reader in readers.items():
                processor[name] -= processor_seconds()
                with mounted(program, archive, peaks) as path:
                    start = time.perf_counter()
                    reader(path)
                    times[name].append(time.perf_counter() - start)
                processor[name] += processor_seconds()
    print(f"{len(os.sched_getaffinity(0))} cores, Linux {os.uname().release}; medians and ranges in GB/s")
    for name, taken in times.items():
        slowest, median, fastest = (
            size / t / 1e9 for t in (max(taken), statistics.median(taken), min(taken))
        )
        ratio = statistics.median(times["verify"]) / statistics.median(taken)
        print(f"{name:26} {median:6.2f} ({slowest:.2f} to {fastest:.2f})  {ratio:.2f} times verify;", end=" ")
        print(f"{processor['verify'] / processor[name]:.2f} by processor time, the reader's included")
    print(f"the mount's peak memory: {max(peaks) / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
