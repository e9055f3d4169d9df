"""Time the GPU's 2-D DCT beside torch.fft, matrix products and CuPy, and then batches of HCT tensors.

Needs a GPU, PyTorch and SciPy. Every method's output is checked against SciPy in f64. Times are the
median of five rounds of calls queued back to back, between CUDA events, with the data on the device.
"""

import argparse
import importlib
import importlib.util
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.fft
import torch

ROOT = Path(__file__).resolve().parent.parent
SIZES = ["576x576", "1024x1024", "4096x4096", "4096x14336", "8192x8192"]
BATCHES = "32x4096x4096 512x576x576 zstd 32x4096x4096 512x576x576 bare bf16 32x4096x4096 f32 host 8x4096x4096"
DIRECTIONS = ["forward", "inverse"]
OURS = ["auto", "specialised"]
Transform = Callable[[torch.Tensor], Any]


def milliseconds(transform: Transform, data: torch.Tensor) -> float:
    def run(calls: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            transform(data)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / calls

    calls = int(min(max(2 / run(2), 1), 50))
    return statistics.median(run(calls) for _ in range(5))


def scales(n: int) -> torch.Tensor:
    result = torch.full((n,), math.sqrt(2 / n), dtype=torch.float64, device="cuda")
    result[0] = math.sqrt(1 / n)
    return result


def by_products(rows: int, cols: int, dtype: torch.dtype) -> list[Transform]:
    def basis(n: int) -> torch.Tensor:
        k = torch.arange(n, device="cuda")
        angles = (torch.outer(k, 2 * k + 1) % (4 * n)).double() * (math.pi / (2 * n))
        return (angles.cos() * scales(n)[:, None]).to(dtype)

    left, right = basis(rows), basis(cols)
    return [lambda x: left @ x @ right.T, lambda x: left.T @ x @ right]


class RealFft:
    """The DCT along the last axis, from a real FFT of the reordered values."""

    def __init__(self, n: int, dtype: torch.dtype) -> None:
        k = torch.arange(n, device="cuda")
        self.n, self.half = n, n // 2 + 1
        self.order = torch.cat([k[::2], k[1::2].flip(0)])
        self.disorder = self.order.argsort()
        turns = torch.polar(scales(n), k.double() * (-math.pi / (2 * n)))[: self.half]
        self.turns, self.unturns = turns.to(dtype.to_complex()), (1 / turns).to(dtype.to_complex())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bins = torch.fft.rfft(x[:, self.order]) * self.turns
        return torch.cat([bins.real, -bins.imag[:, 1 : self.n - self.half + 1].flip(1)], 1)

    def inverse(self, x: torch.Tensor) -> torch.Tensor:
        mirrored = torch.nn.functional.pad(-x[:, self.n - self.half + 1 :].flip(1), (1, 0))
        values: torch.Tensor = torch.fft.irfft(
            torch.complex(x[:, : self.half], mirrored) * self.unturns, self.n
        )
        return values[:, self.disorder]


def by_fft(rows: int, cols: int, dtype: torch.dtype) -> list[Transform]:
    first, second = RealFft(cols, dtype), RealFft(rows, dtype)
    return [
        lambda x: second.forward(first.forward(x).T).T.contiguous(),
        lambda x: second.inverse(first.inverse(x).T).T.contiguous(),
    ]


def by_cupy(rows: int, cols: int, dtype: torch.dtype) -> list[Transform]:
    cupy, fft = importlib.import_module("cupy"), importlib.import_module("cupyx.scipy.fft")
    return [
        lambda x: fft.dctn(cupy.asarray(x), norm="ortho"),
        lambda x: fft.idctn(cupy.asarray(x), norm="ortho"),
    ]


def relative_error(output: Any, expected: torch.Tensor) -> float:
    output = torch.as_tensor(output, device="cuda").double().reshape(expected.shape)
    return float((output - expected).norm() / expected.norm())


def compare(program: Path, size: str, kind: str) -> bool:
    """Print a line for each direction, and return whether our errors are within their bound."""
    rows, cols = map(int, size.split("x"))
    data = torch.randn(rows, cols, device="cuda", dtype=torch.float32 if kind == "f32" else torch.float64)
    host, wide = data.cpu().numpy(), data.double().cpu().numpy()
    peers = {"torch.fft": by_fft, "products": by_products}
    if importlib.util.find_spec("cupy"):
        peers["CuPy"] = by_cupy
    transforms = {name: make(rows, cols, data.dtype) for name, make in peers.items()}
    accurate = True
    with tempfile.TemporaryDirectory() as folder:
        host.tofile(f"{folder}/{size}.{kind}.input")
        command = [str(program), "dct", "--files", folder, kind]
        command += [word for name in OURS for word in (name, size)]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        for index, (direction, reference) in enumerate(
            zip(DIRECTIONS, [scipy.fft.dctn, scipy.fft.idctn], strict=True)
        ):
            expected = torch.from_numpy(reference(wide, norm="ortho", workers=-1)).cuda()
            cells, best = [], math.inf
            for name, pair in transforms.items():
                error, time = relative_error(pair[index](data), expected), milliseconds(pair[index], data)
                if not error < 1e-4:
                    sys.exit(f"{name} is wrong at {size}: its error is {error:.1e}")
                cells.append(f"{name} {time:.3f} ({error:.1e})")
                best = min(best, time)
            for name, line in zip(OURS, lines, strict=False):
                words, output = (
                    line.split(),
                    np.fromfile(f"{folder}/{size}.{kind}.{name}.{direction}", host.dtype),
                )
                error, time = relative_error(output, expected), float(words[words.index(direction) + 1])
                accurate &= error < (1e-6 if kind == "f32" else 1e-14)
                if name == "auto" or "SpecialisedFft" in line:
                    cells.append(f"{name} {time:.4f} ({error:.1e}) {best / time:.1f}x")
            print(f"{size} {kind} {direction}: {', '.join(cells)}", flush=True)
    return accurate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="weightpack-bench; by default cargo builds it")
    parser.add_argument("--type", choices=["f32", "f64"], default="f32")
    parser.add_argument("--batches", default=BATCHES, help="the arguments of weightpack-bench hct")
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="ROWSxCOLS")
    args = parser.parse_args()
    if not args.program:
        subprocess.run(["cargo", "build", "--release", "-p", "weightpack-bench"], cwd=ROOT, check=True)
    program = (args.program or ROOT / "target/release/weightpack-bench").resolve()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: ms (error), and speed over the best")
    accurate = [compare(program, size, args.type) for size in args.sizes]
    subprocess.run([str(program), "hct", *args.batches.split()], check=True)
    if not all(accurate):
        sys.exit("an error is over its bound")


if __name__ == "__main__":
    main()
