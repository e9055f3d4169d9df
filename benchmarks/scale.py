"""Whether time and memory grow faster than the job: the command line at a usual size, and at ten times that.

Each figure is one run of a new process, with the file written to the disk. Every restored file is compared.
"""

import argparse
import array
import filecmp
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

SIDE = 4096
MATRIX = 2 * SIDE * SIDE


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_mib: float


def cost(command: Sequence[object]) -> Cost:
    """A child's peak counts its parent's memory from before `exec`, so the parent is a new, small process."""
    program = (
        "import os, sys;"
        "_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024); sys.exit(status != 0)"
    )
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-Sc", program, *map(str, command), "--quiet"])
    processor_seconds, peak_mib = map(float, printed.split()[-2:])
    return Cost(time.perf_counter() - start, processor_seconds, peak_mib)


def write_model(path: Path, sample: bytes, count: int, shape: Sequence[int]) -> None:
    """The sample repeats with an odd number of values, so that no two chunks are equal."""
    size = 2 * shape[0] * shape[1]
    entries = {
        f"layer.{n}.weight": {"dtype": "BF16", "shape": shape, "data_offsets": [n * size, (n + 1) * size]}
        for n in range(count)
    }
    header, period = json.dumps(entries).encode(), sample[: (len(sample) - 2) // 4 * 4 + 2]
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for start in range(0, count * size, len(period)):
            file.write(period[: count * size - start])
        os.fsync(file.fileno())


def write_folder(path: Path, sample: bytes, count: int) -> None:
    path.mkdir()
    for number in range(count):
        write_model(path / f"{number}.safetensors", sample[: 1 << 16], 1, (64, 256))


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def round_trip(command: Sequence[object], source: Path, *flags: object) -> tuple[Cost, Cost]:
    program, *common = command
    packed, restored = source.with_name("packed"), source.with_name("restored")
    packing = cost([program, "compress", source, "-o", packed, *common, *flags])
    base = flags if "--base" in flags else ()
    restoring = cost([program, "decompress", packed, "-o", restored, *common, *base])
    pairs = (
        [(file, restored / file.name) for file in source.iterdir()]
        if source.is_dir()
        else [(source, restored)]
    )
    if "--bits" not in flags and not all(filecmp.cmp(*pair, shallow=False) for pair in pairs):
        raise RuntimeError(f"{source} did not come back as it was")
    remove(packed)
    remove(restored)
    return packing, restoring


def grow(
    command: Sequence[object], source: Path, unit: str, usual: int, write: Callable[[int], None]
) -> None:
    costs = []
    for count in usual, 10 * usual:
        write(count)
        costs.append(round_trip(command, source))
        remove(source)
    for verb, small, large in zip(("compress", "decompress"), *costs, strict=True):
        print(
            f"{usual} and {10 * usual} {unit}, {verb}: {small.seconds:.2f} and {large.seconds:.2f} s, "
            f"{large.seconds / small.seconds / 10:.2f} times as long for each "
            f"({large.processor_seconds / small.processor_seconds / 10:.2f} in processor time); "
            f"peaks of {small.peak_mib:.0f} and {large.peak_mib:.0f} MiB",
            flush=True,
        )


def modes(command: Sequence[object], source: Path, sample: bytes) -> None:
    base, nearby = source.with_name("base"), array.array("H", sample)
    nearby[::2] = array.array("H", (value ^ 3 for value in nearby[::2]))
    write_model(source, sample, 64, (SIDE, SIDE))
    write_model(base, nearby.tobytes(), 64, (SIDE, SIDE))
    for flags in ["--best"], ["--bits", "4.5"], ["--base", str(base)]:
        packing, restoring = round_trip(command, source, *flags)
        print(
            f"2 GiB with {flags[0]}: peaks of {packing.peak_mib:.0f} and {restoring.peak_mib:.0f} MiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the weightpack command")
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("folder", type=Path, help="where to write; it needs 27 GiB, and is left as it was")
    parser.add_argument("--threads", type=int, default=16)
    arguments = parser.parse_args()
    command, sample = [arguments.program, "--threads", arguments.threads], arguments.sample.read_bytes()
    print(f"{os.cpu_count()} cores, {arguments.threads} threads")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder, "model")
        per_gib = (1 << 30) // MATRIX
        grow(command, source, "GiB", 1, lambda gib: write_model(source, sample, gib * per_gib, (SIDE, SIDE)))
        grow(command, source, "tensors", 20_000, lambda count: write_model(source, sample, count, (16, 64)))
        grow(command, source, "files", 200, lambda count: write_folder(source, sample, count))
        modes(command, source, sample)


if __name__ == "__main__":
    main()
