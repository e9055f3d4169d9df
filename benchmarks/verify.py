"""Time whole commands on the CPU, on a real model in the page cache.

`verify` on one thread runs beside `zstd -t` of level 1, in turns. Then `bench` loads it packed and plain.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from sample import SMOL, fetch


def seconds(command: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the weightpack command")
    parser.add_argument("--model", type=Path, help=f"a safetensors file in place of {SMOL}")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = args.model or fetch(SMOL)
    with tempfile.TemporaryDirectory() as scratch:
        archive, frames = Path(scratch, "model.wpk"), Path(scratch, "model.zst")
        subprocess.run([args.program, "compress", "--quiet", model, "-o", archive], check=True)
        subprocess.run(["zstd", "-q", "-1", "-T0", model.resolve(), "-o", frames], check=True)
        verify = [args.program, "verify", "--quiet", "--threads", "1", archive]
        times = [(seconds(verify), seconds(["zstd", "-q", "-t", frames])) for _ in range(args.rounds)]
    ours, theirs = (
        model.stat().st_size / statistics.median(column) / 1e9 for column in zip(*times, strict=True)
    )
    print(f"verify {ours:.2f} GB/s, zstd -t {theirs:.2f} GB/s: {ours / theirs:.2f} times", flush=True)

    bench = [args.program, "bench", "--device", "cpu", "--json", model]
    reports = [json.loads(subprocess.check_output(bench)) for _ in range(args.rounds)]
    packed, plain = (
        statistics.median(report[key] for report in reports) / 1e9
        for key in ("load_bytes_per_second", "plain_load_bytes_per_second")
    )
    print(f"load packed {packed:.2f} GB/s, plain {plain:.2f} GB/s: {packed / plain:.2f} times")


if __name__ == "__main__":
    main()
