"""Time the tensor codec on one core beside its peers, memory to memory, in turns, keeping each one's best."""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import blosc2
import zstandard
from zipnn import ZipNN

ROUNDS = 3
RUNS = 15

Figures = dict[str, float]


def peers() -> dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]]:
    zipnn = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    return {
        "ZipNN": (zipnn.compress, zipnn.decompress),
        "Blosc2": (
            lambda data: blosc2.compress2(data, codec=blosc2.Codec.ZSTD, clevel=1, typesize=2, nthreads=1),
            lambda data: blosc2.decompress2(data, nthreads=1),
        ),
        "zstd -3": (zstandard.ZstdCompressor(3).compress, zstandard.ZstdDecompressor().decompress),
    }


def time_peer(sample: bytes, compress: Callable[[Any], Any], decompress: Callable[[Any], Any]) -> Figures:
    encode = decode = float("inf")
    for _ in range(RUNS):
        # ZipNN overwrites its input, so each run gets a copy, made off the clock.
        source = bytearray(sample)
        start = time.perf_counter()
        packed = compress(source)
        middle = time.perf_counter()
        restored = decompress(packed)
        end = time.perf_counter()
        if bytes(restored) != sample:
            raise RuntimeError("a peer's decoded bytes differ")
        encode, decode = min(encode, middle - start), min(decode, end - middle)
    gigabytes = len(sample) / 1e9
    return {"size": len(packed) / len(sample), "encode": gigabytes / encode, "decode": gigabytes / decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="the weightpack-bench program")
    parser.add_argument("sample", type=Path)
    parser.add_argument("--json", type=Path, help="a file to write the rows to")
    args = parser.parse_args()
    rounds: dict[str, list[Figures]] = {}
    for _ in range(ROUNDS):
        for name, codec in peers().items():
            rounds.setdefault(name, []).append(time_peer(args.sample.read_bytes(), *codec))
        for line in subprocess.check_output([args.bench, "cpu", args.sample]).splitlines():
            figures = json.loads(line)
            rounds.setdefault(f"weightpack, {figures.pop('name')}", []).append(figures)
    best = {name: {key: max(run[key] for run in runs) for key in runs[0]} for name, runs in rounds.items()}
    print(f"{'':32} {'size':>7} {'encode GB/s':>16} {'decode GB/s':>16}")
    for name, row in best.items():
        rates = [f"{row[way]:8.2f} ({row[way] / best['ZipNN'][way]:.2f}x)" for way in ("encode", "decode")]
        print(f"{name:32} {row['size']:7.2%}", *rates)
    if args.json:
        args.json.write_text(
            json.dumps([{"name": name, **row} for name, row in best.items()], indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
