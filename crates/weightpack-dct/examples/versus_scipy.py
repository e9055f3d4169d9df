"""Time the CPU DCT beside SciPy's and measure its error against SciPy in f64.

    cargo build --release -p weightpack-dct --example time_dct
    python crates/weightpack-dct/examples/versus_scipy.py target/release/examples/time_dct 576x576

Both sides work in place with a warm plan. They take turns, and the best time of each counts.
The exit status is 1 if an error is over its limit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.fft  # type: ignore[import-untyped]

DTYPES = {"f32": ("<f4", 1e-6), "f64": ("<f8", 1e-14)}
ROUNDS = 3
PEERS = {"forward": scipy.fft.dctn, "inverse": scipy.fft.idctn}


def compare(program: str, rows: int, cols: int, name: str, direction: str, threads: int) -> bool:
    """Print one row of the table and say whether the error is within its limit."""
    dtype, limit = DTYPES[name]
    peer = PEERS[direction]
    data = np.random.default_rng(0).standard_normal((rows, cols)).astype(dtype)
    repeats = min(200, max(2, 20_000_000 // data.size))
    ours = theirs = float("inf")
    work = data.copy()

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "input"), Path(folder, "output")
        data.tofile(source)
        arguments = [name, direction, rows, cols, repeats, source, target]
        environment = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
        for _ in range(ROUNDS):
            printed = subprocess.check_output([program, *map(str, arguments)], env=environment)
            ours = min(ours, float(printed))
            for _ in range(repeats):
                work[:] = data
                start = time.perf_counter()
                peer(work, norm="ortho", overwrite_x=True, workers=threads)
                theirs = min(theirs, time.perf_counter() - start)
        result = np.fromfile(target, dtype).reshape(rows, cols)

    exact = peer(data.astype(np.float64), norm="ortho")
    error = float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
    print(
        f"| {rows} x {cols} | {name} | {direction} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} "
        f"| {theirs / ours:.2f} | {error:.1e} |",
        flush=True,
    )
    return error < limit


def main() -> int:
    """Run every size, type and direction."""
    parser = argparse.ArgumentParser(description="Time the CPU DCT beside SciPy's.")
    parser.add_argument("program", help="the time_dct example, built for release")
    parser.add_argument("sizes", nargs="+", metavar="ROWSxCOLS")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    print(f"SciPy {scipy.__version__}, threads: {args.threads}")
    print("| Size | Type | Direction | weightpack, ms | SciPy, ms | Speed-up | Relative RMS error |")
    passed = True
    for size in args.sizes:
        rows, cols = map(int, size.split("x"))
        for name in DTYPES:
            for direction in PEERS:
                passed &= compare(args.program, rows, cols, name, direction, args.threads)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
