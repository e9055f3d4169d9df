"""Compressing, decompressing and verifying files and folders."""

import os
from typing import Literal, NamedTuple

from . import _native
from ._errors import warn
from ._sources import Path, Source, open_base


class Report(NamedTuple):
    """What was done: the number of files, and their size unpacked and packed. Of the unpacked size, it gives
    the share that was meant for a GPU and decoded on the CPU, the share that a GPU encoded, and the share
    packed as a difference from a base. For a lossy archive, it gives the rounded weights' relative RMS
    error."""

    files: int
    bytes: int
    stored_bytes: int
    bytes_decoded_on_cpu: int
    bytes_encoded_on_gpu: int
    bytes_from_base: int
    relative_error: float | None


def report_from(fields: tuple[int, int, int, int, int, int, float | None, list[str]]) -> Report:
    for line in fields[-1]:
        warn(line)
    return Report(*fields[:-1])


def compress(
    source: Path,
    output: Path,
    *,
    codec: Literal["auto", "zstd", "lz4"] = "auto",
    best: bool = False,
    base: Source | None = None,
    bits: float | None = None,
    force: bool = False,
    threads: int = 0,
) -> Report:
    """Packs a file, or makes a folder in which weight files are packed and the others copied.

    `best` takes longer for a smaller archive. `base` is a model to store differences from. `bits`, from
    3 to 8, is **lossy**: large matrices are rounded to that many bits for each weight.

    The output appears only when complete, and replaces nothing without `force`. The default of `threads`
    follows the number of cores.
    """
    modes = best, open_base(base), bits
    return report_from(
        _native.compress(os.fsdecode(source), os.fsdecode(output), codec, force, threads, modes)
    )


def decompress(
    source: Path,
    output: Path,
    *,
    base: Source | None = None,
    device: str = "cpu",
    force: bool = False,
    threads: int = 0,
) -> Report:
    """Undoes `compress`, and checks the result against the hash of the original."""
    return report_from(
        _native.decompress(
            os.fsdecode(source), os.fsdecode(output), str(device), force, threads, open_base(base)
        )
    )


def verify(source: Path, *, base: Source | None = None, device: str = "cpu", threads: int = 0) -> Report:
    """Decodes and checks an archive, or all those in a folder, and writes nothing. It raises if one fails."""
    return report_from(_native.verify(os.fsdecode(source), str(device), threads, open_base(base)))
