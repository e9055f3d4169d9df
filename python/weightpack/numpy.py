"""Stands in for `safetensors.numpy`. Saving also takes arrays of CuPy and JAX, straight from the GPU."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ._core import saving
from ._core.files import CodecName
from ._core.open import safe_open
from ._core.reports import Report
from ._core.sources import Base, Data, Path, Source

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(
    filename: Source, *, base: Base | None = None, threads: int = 0, backend: str = "pread"
) -> dict[str, NDArray[Any]]:
    """Loads all tensors of a packed or plain checkpoint. The arguments are those of `safe_open`."""
    with safe_open(filename, "numpy", base=base, threads=threads, backend=backend) as file:
        return file.get_tensors()


def load(data: Data, *, base: Base | None = None) -> dict[str, NDArray[Any]]:
    """Loads all tensors from the bytes of a packed or plain file."""
    return load_file(data, base=base)


def save_file(
    tensor_dict: Mapping[str, Any],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    codec: CodecName = "auto",
    best: bool = False,
    base: Base | None = None,
    bits: float | None = None,
    threads: int = 0,
) -> Report:
    """Writes a packed file, or a plain one if the name ends in `.safetensors`. An existing file is replaced
    only once the new one is complete. The options are those of `weightpack.compress`."""
    return saving.save_file(tensor_dict, filename, metadata, codec, best, base, bits, threads)


def save(
    tensor_dict: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    *,
    base: Base | None = None,
    threads: int = 0,
) -> bytes:
    """The bytes of a packed file, which with a `base` has only the differences from that."""
    return saving.save(tensor_dict, metadata, base, threads)
