"""Count the instructions that the tensor codec takes on aarch64, with NEON and without, under QEMU.

It needs no Arm processor. Each type is one chunk, made from the sample.
"""

import argparse
import random
import re
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

VALUES = 128 << 10
QEMU = "qemu-aarch64 -L /usr/aarch64-linux-gnu -d in_asm,exec,nochain"


class Case(NamedTuple):
    name: str
    width: int
    data: bytes


def cases(sample: bytes) -> Iterator[Case]:
    bits = struct.unpack_from(f"<{4 * VALUES}H", sample)
    weights = struct.unpack(f"<{len(bits)}f", struct.pack(f"<{len(bits)}I", *(word << 16 for word in bits)))
    largest, noise = max(map(abs, weights)), random.Random(0)

    def e4m3(weight: float) -> int:
        # Scaled so, an f32's exponent has FP8's bias.
        word = int.from_bytes(struct.pack("<f", weight / largest * 448 * 2.0**-120), "little")
        return word >> 24 & 0x80 | word >> 20 & 0x7F

    yield Case("bf16", 2, sample[: 2 * VALUES])
    yield Case("f16", 2, struct.pack(f"<{VALUES}e", *(w * noise.uniform(1, 1.01) for w in weights[:VALUES])))
    yield Case("f32", 4, struct.pack(f"<{VALUES}f", *(w * noise.uniform(1, 1.01) for w in weights[:VALUES])))
    yield Case("FP8", 1, bytes(map(e4m3, weights[: 2 * VALUES])))
    yield Case("int8", 1, bytes(round(weight / largest * 127) % 256 for weight in weights[: 2 * VALUES]))
    # Two to a byte, with a scale for each 32. Only 256 symbols code these well.
    nibbles = []
    for start in range(0, len(weights), 32):
        block = weights[start : start + 32]
        scale = 7 / max(map(abs, block))
        nibbles += [round(weight * scale) + 8 for weight in block]
    yield Case(
        "int4", 1, bytes(low | high << 4 for low, high in zip(nibbles[::2], nibbles[1::2], strict=True))
    )


def stretches(log: Iterable[str]) -> Iterator[Counter[str]]:
    """The instructions of each function, for each pair of calls of `trace_mark`.

    QEMU lists a run of instructions when it first meets it, and then logs its address at each execution.
    """
    lengths: dict[str, int] = {}
    listed, counts = 0, None
    for line in log:
        if line.startswith("0x"):
            listed += 1
        elif line.startswith("Trace"):
            _, _, translation, _, *names = line.split()
            function = "".join(names)
            if listed:
                lengths[translation], listed = listed, 0
            if "trace_mark" not in function:
                if counts is not None:
                    counts[function] += lengths[translation]
            elif counts is None:
                counts = Counter[str]()
            else:
                yield counts
                counts = None


def count(program: Path, case: Case) -> dict[str, Counter[str]]:
    """By the label that the program prints for each stretch."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(case.data)
        file.flush()
        command = [*QEMU.split(), str(program), file.name, str(case.width)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as qemu:
            counts = list(stretches(qemu.stderr or []))
            labels = qemu.communicate()[0].splitlines()
    if qemu.returncode != 0:
        raise RuntimeError(f"the program failed on {case.name}")
    return dict(zip(labels, counts, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", type=Path, help="the example `instructions`, built for aarch64")
    parser.add_argument("sample", type=Path)
    parser.add_argument("--only", nargs="+", metavar="TYPE")
    parser.add_argument("--functions", action="store_true", help="also show where the instructions go")
    args = parser.parse_args()
    print(f"{'for each byte':16}{'portable':>10}{'NEON':>10}{'ratio':>10}")
    for case in cases(args.sample.read_bytes()):
        if args.only and case.name not in args.only:
            continue
        counts = count(args.program, case)
        for way in ("decode", "encode"):
            portable, neon = (counts[f"{isa} {way}"].total() / len(case.data) for isa in ("portable", "neon"))
            print(f"{case.name:6}{way:10}{portable:10.2f}{neon:10.2f}{neon / portable:10.3f}", flush=True)
            if args.functions:
                for function, instructions in counts[f"neon {way}"].most_common(8):
                    name = "::".join(re.findall(r"\d+([a-z_]{3,})", function.rpartition("17h")[0])) or "libc"
                    print(f"{instructions / len(case.data):36.2f}  {name}")


if __name__ == "__main__":
    main()
