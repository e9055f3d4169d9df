"""Compressing, decompressing and verifying files and folders."""

import os
from collections.abc import Iterable
from typing import Literal, TypeAlias

from .. import _native
from .._native import Options
from .reports import Report, report_from
from .sources import Base, Path, open_base

CodecName: TypeAlias = Literal["auto", "zstd", "lz4"]


def compress(
    source: Path,
    output: Path,
    *,
    codec: CodecName = "auto",
    best: bool = False,
    base: Base | None = None,
    bits: float | None = None,
    force: bool = False,
    threads: int = 0,
    accept: Path | Iterable[Path] = (),
    follow_links: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Report:
    """Packs a file, or makes a folder in which weight files are packed and the others copied.

    `best` takes longer for a smaller archive. `base` is a model to store differences from. `bits`, from
    3 to 8, is **lossy**: large matrices are rounded to that many bits for each weight.

    The output appears only when complete, and replaces nothing without `force`. A folder that was
    interrupted resumes from its finished files. The default of `threads` follows the number of cores.

    A link that leaves the folder is followed if it leads to weights or into a hub cache. Any other is an
    error without `follow_links`. So is a dead link that stands for weights, unless `accept` names it.

    `include` and `exclude` choose a folder's files by patterns such as `"*.json"`. Without `include`, a model
    on the Hub is taken in only one format. The output may be an address in an object store.
    """
    options = Options(
        codec=codec,
        best=best,
        base=open_base(base),
        bits=bits,
        force=force,
        threads=threads,
        accept=_names(accept),
        follow_links=follow_links,
        include=_names(include),
        exclude=_names(exclude),
    )
    return report_from(_native.compress(os.fsdecode(source), os.fsdecode(output), options))


def decompress(
    source: Path,
    output: Path,
    *,
    base: Base | None = None,
    device: object = "cpu",
    force: bool = False,
    threads: int = 0,
    accept: Path | Iterable[Path] = (),
    follow_links: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Report:
    """Undoes `compress`, and checks the result against the hash of the original.

    `device` is where it decodes: `"cpu"`, `"cuda:N"` or N, or `"cuda"` for the first GPU.

    A folder must have every file that was packed, unchanged. `accept` names those that were edited or
    removed on purpose, such as `"config.json"`. The other arguments are as in `compress`.
    """
    options = Options(
        base=open_base(base),
        device=_device_name(device),
        force=force,
        threads=threads,
        accept=_names(accept),
        follow_links=follow_links,
        include=_names(include),
        exclude=_names(exclude),
    )
    return report_from(_native.decompress(os.fsdecode(source), os.fsdecode(output), options))


def verify(
    source: Path,
    *,
    base: Base | None = None,
    device: object = "cpu",
    threads: int = 0,
    accept: Path | Iterable[Path] = (),
) -> Report:
    """Makes the checks of `decompress`, and writes nothing. It raises if one fails."""
    options = Options(
        base=open_base(base), device=_device_name(device), threads=threads, accept=_names(accept)
    )
    return report_from(_native.verify(os.fsdecode(source), options))


def _names(paths: Path | Iterable[Path]) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        return [os.fsdecode(paths)]
    return [os.fsdecode(path) for path in paths]


def _device_name(device: object) -> str:
    return f"cuda:{device}" if type(device) is int else str(device)
