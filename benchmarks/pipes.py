"""The memory that a large model takes on its way through `compress -` and `decompress -`.

The model is made as it is piped in, and compared as it comes out, so only weightpack's temporary files need
room: 1.7 times the model, in TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

SIDE = 4096
MATRIX = 2 * SIDE * SIDE
# A child's peak counts its parent's memory from before `exec`, so the parent is a new, small process.
MEASURE = (
    "import os, sys;"
    "_, status, used = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0);"
    "open(sys.argv[1], 'w').write(f'{used.ru_maxrss / 1024:.0f} MiB, {used.ru_utime + used.ru_stime:.0f} s');"
    "sys.exit(status != 0)"
)


def model(sample: bytes, count: int) -> Iterator[bytes]:
    """The sample repeats with an odd number of values, so that no two chunks are equal."""
    entries = {
        f"layer.{n}.weight": {
            "dtype": "BF16",
            "shape": [SIDE, SIDE],
            "data_offsets": [n * MATRIX, (n + 1) * MATRIX],
        }
        for n in range(count)
    }
    header, period = json.dumps(entries).encode(), sample[: (len(sample) - 2) // 4 * 4 + 2]
    yield len(header).to_bytes(8, "little") + header
    for start in range(0, count * MATRIX, len(period)):
        yield period[: count * MATRIX - start]


def feed(pipe: IO[bytes], pieces: Iterator[bytes]) -> None:
    with pipe:
        pipe.writelines(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the weightpack command")
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("--gib", type=int, default=10)
    parser.add_argument("--threads", default="16")
    arguments = parser.parse_args()
    sample, count = arguments.sample.read_bytes(), (arguments.gib << 30) // MATRIX
    with tempfile.TemporaryDirectory() as folder:

        def start(verb: str, stdin: int | IO[bytes] | None) -> "subprocess.Popen[bytes]":
            line = [arguments.program, verb, "-", "--threads", arguments.threads]
            measured = [sys.executable, "-Sc", MEASURE, f"{folder}/{verb}", *line]
            return subprocess.Popen(measured, stdin=stdin, stdout=subprocess.PIPE)

        packing = start("compress", subprocess.PIPE)
        restoring = start("decompress", packing.stdout)
        threading.Thread(target=feed, args=(packing.stdin, model(sample, count)), daemon=True).start()
        output = restoring.stdout
        assert output is not None
        is_same = all(output.read(len(piece)) == piece for piece in model(sample, count))
        if not is_same or output.read(1) or packing.wait() or restoring.wait():
            raise RuntimeError("the model did not come back as it was")
        for verb in "compress", "decompress":
            print(f"{arguments.gib} GiB, {verb}: peak and processor time {Path(folder, verb).read_text()}")


if __name__ == "__main__":
    main()
