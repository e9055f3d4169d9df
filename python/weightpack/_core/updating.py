"""Loading into existing arrays, which then hold either all their new values or all their old ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

from .. import _native
from .._frameworks import sharing, usual_memories
from .._frameworks.base import Memory
from .._frameworks.sharing import Footprint
from .._native import Tensor
from .errors import ArgumentError, bad_argument
from .host_memory import host_memory
from .loading import Loader, batches, target_memory
from .signals import signals_deferred


class _Target(NamedTuple):
    tensor: Tensor
    array: Any
    memory: Memory
    # There is none if it is known to share no memory with another.
    footprint: Footprint | None


class Update:
    """With `hold_base`, the targets hold the base that the tensors are differences from."""

    def __init__(self, loader: Loader, *, hold_base: bool) -> None:
        self._loader, self._hold_base = loader, hold_base
        # What is loaded only to be checked does not count in the statistics.
        self._trial = Loader(loader.framework)

    def run(self, pairs: list[tuple[Tensor, Any]]) -> None:
        targets = self._without_twins(_targets(pairs))
        groups = sharing.overlapping((target.footprint, target) for target in targets if target.footprint)
        overlapping = [target for group in groups for target in group]
        written_apart = {target.tensor for target in overlapping}
        separate = [target for target in targets if target.tensor not in written_apart]
        self._check_source(separate)
        with signals_deferred(), self._writing_overlapping(overlapping):
            self._loader.fill([(target.tensor, target.memory) for target in separate], self._hold_base)

    def _check_source(self, targets: list[_Target]) -> None:
        if not self._hold_base:
            _native.check([target.tensor for target in targets])
        # Applying checks the update and the base in its targets before it writes, but for one device at a
        # time. A base in a file is confirmed only as it is read.
        devices = {target.memory.region[2] for target in targets}
        if len(devices) > 1 if self._hold_base else any(target.tensor.base for target in targets):
            arrays = {target.tensor: target.array for target in targets if sharing.footprint(target.array)}
            for batch in batches(arrays):
                self._load_copies(self._trial, [(tensor, arrays[tensor]) for tensor in batch])

    def _load_copies(self, loader: Loader, pairs: list[tuple[Tensor, Any]]) -> list[Any]:
        """What each array would hold after the load, in memory of its own."""
        copies = [(tensor, sharing.copy_of(array)) for tensor, array in pairs]
        loader.fill([(tensor, target_memory(tensor, copy)) for tensor, copy in copies], self._hold_base)
        return [copy for _, copy in copies]

    def _without_twins(self, targets: list[_Target]) -> list[_Target]:
        """Of targets that are one array, it keeps the first, if the file has the same values for them all."""
        kept: list[_Target] = []
        seen: dict[Footprint, _Target] = {}
        for target in targets:
            first = target if target.footprint is None else seen.setdefault(target.footprint, target)
            if first is target:
                kept.append(target)
                continue
            pairs = [(first.tensor, first.array), (target.tensor, first.array)]
            if not sharing.have_same_bits(*self._load_copies(self._trial, pairs)):
                raise _conflict(first, target)
        return kept

    @contextmanager
    def _writing_overlapping(self, targets: list[_Target]) -> Iterator[None]:
        """Such targets agree if each still has its values after all have been written. They get their old
        values back if not, or if the block fails."""
        new = self._load_copies(self._loader, [(target.tensor, target.array) for target in targets])
        old = [sharing.copy_of(target.array) for target in targets]
        try:
            for target, values in zip(targets, new, strict=True):
                sharing.assign(target.array, values)
            for target, values in zip(targets, new, strict=True):
                if not sharing.have_same_bits(sharing.copy_of(target.array), values):
                    raise _conflict(target, next(other for other in targets if _overlap(target, other)))
            yield
        except BaseException:
            for target, values in zip(targets, old, strict=True):
                sharing.assign(target.array, values)
            raise


def held_in_memory(pairs: list[tuple[Tensor, Any]]) -> list[tuple[Tensor, Any]]:
    """Reads an update before it is applied, if it fits in a quarter of the memory. A failure to read it then
    comes before anything is written."""
    excerpt = _native.Excerpt([tensor for tensor, _ in pairs])
    if not 0 < excerpt.nbytes <= host_memory() // 4:
        return pairs
    copy = memoryview(bytearray(excerpt.nbytes))
    excerpt.read(0, (_native.address_of(copy), len(copy), None))
    return [(tensor, array) for tensor, (_, array) in zip(excerpt.tensors_in(copy), pairs, strict=True)]


def refuse_to_overwrite_base(pairs: list[tuple[Tensor, Any]], base: Sequence[Any]) -> None:
    """Fails if a target shares memory with a base that is read while the targets are written."""
    kept = [(found.device, found.start, found.end) for found in map(sharing.footprint, base) if found]
    for tensor, array in pairs if kept else ():
        if found := sharing.footprint(array):
            device, start, end = found.device, found.start, found.end
            if any(device == other and start < last and first < end for other, first, last in kept):
                cause = "its target is part of the base; apply_file changes a base in place"
                raise bad_argument(tensor.file, tensor.name, cause)


def _targets(pairs: list[tuple[Tensor, Any]]) -> list[_Target]:
    """Most targets plainly need no footprint, which takes longer to find than an update does to apply."""
    usual = usual_memories([array for _, array in pairs], writable=True)
    targets = [
        _Target(tensor, array, target_memory(tensor, array, known), None)
        for (tensor, array), known in zip(pairs, usual, strict=True)
    ]
    regions = sorted(target.memory.region[:2] for target in targets)
    are_apart = all(start + size <= following for (start, size), (following, _) in pairwise(regions))
    if are_apart and not any(target.memory.write_back for target in targets):
        return targets
    return [_with_footprint(target) for target in targets]


def _with_footprint(target: _Target) -> _Target:
    tensor, array, memory, _ = target
    footprint = sharing.footprint(array)
    if footprint is not None and footprint.repeats_values:
        raise bad_argument(
            tensor.file, tensor.name, "its target is expanded, and has no room for all its values"
        )
    return _Target(tensor, array, memory, footprint)


def _overlap(first: _Target, second: _Target) -> bool:
    one, other = first.footprint, second.footprint
    return first is not second and one is not None and other is not None and one.overlaps(other)


def _conflict(first: _Target, second: _Target) -> ArgumentError:
    cause = f'its target overlaps that of "{second.tensor.name}", and the file gives them different values'
    return bad_argument(first.tensor.file, first.tensor.name, cause)
