"""Compressing, decompressing and verifying files and folders."""

import os
from typing import Literal, TypeAlias

from .. import _native
from .._native import Options
from .reports import Report, report_from
from .sources import Path, Source, open_base

CodecName: TypeAlias = Literal["auto", "zstd", "lz4"]


def compress(
    source: Path,
    output: Path,
    *,
    codec: CodecName = "auto",
    best: bool = False,
    base: Source | None = None,
    bits: float | None = None,
    force: bool = False,
    threads: int = 0,
) -> Report:
    """Packs a file, or makes a folder in which weight files are packed and the others copied.

    `best` takes longer for a smaller archive. `base` is a model to store differences from. `bits`, from
    3 to 8, is **lossy**: large matrices are rounded to that many bits for each weight.

    The output appears only when complete, and replaces nothing without `force`. A folder that was
    interrupted resumes from its finished files. The default of `threads` follows the number of cores.
    """
    options = Options(codec=codec, best=best, base=open_base(base), bits=bits, force=force, threads=threads)
    return report_from(_native.compress(os.fsdecode(source), os.fsdecode(output), options))


def decompress(
    source: Path,
    output: Path,
    *,
    base: Source | None = None,
    device: object = "cpu",
    force: bool = False,
    threads: int = 0,
) -> Report:
    """Undoes `compress`, and checks the result against the hash of the original.

    `device` is where it decodes: `"cpu"`, `"cuda:N"` or N, or `"cuda"` for the first GPU.
    """
    options = Options(base=open_base(base), device=_device_name(device), force=force, threads=threads)
    return report_from(_native.decompress(os.fsdecode(source), os.fsdecode(output), options))


def verify(source: Path, *, base: Source | None = None, device: object = "cpu", threads: int = 0) -> Report:
    """Decodes and checks an archive, or all those in a folder, and writes nothing. It raises if one fails."""
    options = Options(base=open_base(base), device=_device_name(device), threads=threads)
    return report_from(_native.verify(os.fsdecode(source), options))


def _device_name(device: object) -> str:
    return f"cuda:{device}" if type(device) is int else str(device)
