"""Stands in for `safetensors.torch`."""

import sys
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from ._core import saving
from ._core.errors import WeightpackError, bad_argument
from ._core.files import CodecName
from ._core.open import safe_open
from ._core.reports import Report
from ._core.sources import Base, Data, Path, Source, name_of
from ._frameworks.aliases import aliases
from ._frameworks.copies import is_copy
from ._integrations.checkpoints.state import load_state, save_state
from ._integrations.checkpoints.trainers import pack_checkpoints

__all__ = [
    "apply_file",
    "load",
    "load_file",
    "load_into",
    "load_model",
    "load_state",
    "pack_checkpoints",
    "save",
    "save_file",
    "save_model",
    "save_state",
]

_Device: TypeAlias = str | int | torch.device
_Placement: TypeAlias = _Device | Callable[[str], _Device]


class _MismatchError(WeightpackError, RuntimeError):
    """A model's names are not a file's. PyTorch and safetensors raise `RuntimeError` for that."""


def load_file(
    filename: Source,
    device: _Placement = "cpu",
    *,
    base: Base | None = None,
    threads: int = 0,
    backend: str = "pread",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, torch.Tensor]:
    """Loads all tensors of a packed or plain checkpoint. The other arguments are those of `safe_open`.

    With `group`, every rank of it makes this call and gets all the tensors. Each reads an Nth of the stored
    bytes, and gets the rest from the others.
    """
    if group is not None:
        from ._integrations.group import load_together

        return load_together(filename, device, base, threads, group)
    with safe_open(filename, "pt", device, base=base, threads=threads, backend=backend) as file:
        return file.get_tensors()


def load(data: Data, device: _Placement = "cpu", *, base: Base | None = None) -> dict[str, torch.Tensor]:
    """Loads all tensors from the bytes of a packed or plain file."""
    return load_file(data, device, base=base)


def load_into(
    tensors: Mapping[str, torch.Tensor] | torch.nn.Module,
    filename: Source,
    *,
    base: Base | None = None,
    threads: int = 0,
) -> None:
    """Loads the named tensors into existing ones, or into a module's `state_dict()`, with no second copy.

    Dtypes and shapes must be the file's. A name that the file lacks is an error, unless its tensor is part
    of one that is loaded. So are two values for tied tensors. These, and a damaged file, are found before
    anything is written.
    """
    targets = _targets(tensors, keep_vars=False)
    with safe_open(filename, "pt", base=base, threads=threads) as file:
        file.load_into(_untied(targets, file))


def apply_file(
    tensors: Mapping[str, torch.Tensor] | torch.nn.Module, filename: Source, *, threads: int = 0
) -> None:
    """Turns a base's tensors into those of an update or a fine-tune, in place, reading only the differences.

    It is `load_into` for tensors, or a module, that hold the base. They go by the new version's names, and
    may be compressed. Damage, a wrong base or a failure to read leaves them all as they were.
    """
    model = tensors if isinstance(tensors, torch.nn.Module) else None
    tensors = _targets(tensors, keep_vars=True)
    compressed = {name: tensor for name, tensor in tensors.items() if _is_compressed(tensor)}
    with safe_open(filename, "pt", threads=threads) as file:
        plain = _untied({name: tensors[name] for name in tensors if name not in compressed}, file)
        if compressed:
            from ._resident import applying

            applying.apply(file, compressed, plain, model)
        else:
            file.apply(plain)


def _targets(given: object, *, keep_vars: bool) -> Mapping[str, torch.Tensor]:
    if isinstance(given, torch.nn.Module):
        return given.state_dict(keep_vars=keep_vars)
    if not isinstance(given, Mapping):
        cause = (
            f"the first argument must be a dictionary of tensors or a module, not a {type(given).__name__}"
        )
        raise bad_argument(None, None, cause)
    return given


def _is_compressed(tensor: object) -> bool:
    """Whether it is a compressed weight, or the copy of one in a `state_dict`."""
    if type(tensor) is torch.Tensor:
        return tensor.layout is torch.strided and is_copy(tensor)
    # No weight is compressed before that module is imported, which takes long.
    module = sys.modules.get("weightpack._resident.weight")
    return module is not None and isinstance(tensor, module.CompressedWeight)


def _untied(tensors: Mapping[str, torch.Tensor], file: safe_open) -> dict[str, torch.Tensor]:
    stored = set(file.offset_keys())
    if stored.issuperset(tensors):
        return dict(tensors)
    tied = aliases(tensors, prefer=stored)
    return {
        name: tensor for name, tensor in tensors.items() if name in stored or tied.get(name) not in stored
    }


def load_model(
    model: torch.nn.Module,
    filename: Source,
    strict: bool = True,
    device: _Placement = "cpu",
    *,
    base: Base | None = None,
    threads: int = 0,
    backend: str = "pread",
) -> tuple[list[str], list[str]]:
    """Loads a checkpoint on `device` and passes it to `model.load_state_dict`.

    Returns the names that the file lacks and those that the model lacks; with `strict`, any is an error. Of
    tied tensors, the file needs only one.
    """
    stored = load_file(filename, device, base=base, threads=threads, backend=backend)
    lacking, unexpected = model.load_state_dict(stored, strict=False)
    state = model.state_dict()
    tied = aliases(state, prefer=stored)
    missing = [name for name in lacking if tied.get(name) not in stored]
    # The model has one value for tied tensors, so it cannot take a file that gives them two.
    for name, kept in tied.items():
        if name in stored and kept in stored and not all(_holds(state[n], stored[n]) for n in (name, kept)):
            unexpected.append(name)
    if strict and (missing or unexpected):
        cause = f"it does not fit {type(model).__name__}: missing {missing}, unexpected {unexpected}"
        raise _MismatchError._about(name_of(filename), None, cause)
    return missing, unexpected


def _holds(target: torch.Tensor, source: torch.Tensor) -> bool:
    first, second = (
        tensor.reshape(-1).view(torch.uint8) for tensor in (target.contiguous(), source.to(target))
    )
    return torch.equal(first, second)


def save_file(
    tensors: Mapping[str, torch.Tensor],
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
    only once the new one is complete. Tensors may be on any device, share memory, and have any strides.
    The options are those of `weightpack.compress`."""
    return saving.save_file(tensors, filename, metadata, codec, best, base, bits, threads)


def save(
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str] | None = None,
    *,
    base: Base | None = None,
    threads: int = 0,
) -> bytes:
    """The bytes of a packed file. With a `base`, such as a dictionary of the same tensors before a step of
    training, they are an update for `apply_file`."""
    return saving.save(tensors, metadata, base, threads)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves a model's `state_dict()`. Of tied tensors one is stored, and the metadata maps the others' names
    to it. `force_contiguous` has no effect, since any strides can be saved."""
    state = model.state_dict()
    tied = aliases(state)
    kept = {name: tensor for name, tensor in state.items() if name not in tied}
    save_file(kept, filename, {**tied, **(metadata or {})} if tied else metadata)
