"""The server's side."""

import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ..._core import Path, bad_argument
from ..._frameworks.copies import is_copy
from ..._frameworks.sharing import Footprint, footprint, overlapping
from ..checkpoints.bases import fixed
from .following import Follower
from .layout import Layout
from .log import Log
from .patching import Patching
from .placement import Placement, Slot, Weight
from .shards import Shard, State, shards_of, spec_of, tensors_of
from .ties import Part


class Subscriber:
    """Keeps one model's weights at the versions that a `Publisher` writes to a place.

    The model is a module, whose `state_dict()` must have the published names, or a dictionary of any of
    them. Its tensors may be on any device, and may be `DTensor`s. A call that fails leaves them as they were.
    """

    def __init__(self, place: Path) -> None:
        self._follower = Follower(Log(fixed(place)))
        self._lock = threading.RLock()
        # The tensors that the follower's versions are about, and what they were like when it last saw them.
        self._stamp: list[Any] = []
        self._fetched_for: State = {}

    @property
    def version(self) -> int | None:
        """The version that the model holds, if any."""
        held = self._follower.held
        return None if held is None else held.record.version

    def update(self, model: State, version: int | None = None) -> int | None:
        """Brings the model to the newest version, or to `version`, and returns the one that it then holds.
        It is `fetch` and then `apply`."""
        with self._lock:
            self.fetch(model, version)
            return self.apply()

    def fetch(self, model: State, version: int | None = None) -> int | None:
        """Downloads, checks and decodes an update. It only reads the model, which may serve meanwhile.
        Returns the version that `apply` will give, or `None` if there is nothing to apply."""
        place = self._follower.log.name
        tensors = tensors_of(model, place)
        shards = _shards_of(tensors, place)
        with self._lock, torch.no_grad():
            if (stamp := _stamp_of(shards)) != self._stamp:
                self._follower.forget()
                self._stamp = stamp
            is_whole = isinstance(model, torch.nn.Module)
            self._follower.fetch(partial(_patching, tensors, shards, is_whole, place), version)
            ready = self._follower.ready
            self._fetched_for = {} if ready is None else model
            return None if ready is None else ready.result.record.version

    def apply(self) -> int | None:
        """Writes what `fetch` has made ready, and returns the version that the model holds. This is the only
        time at which the model must not be running."""
        with self._lock:
            if self._follower.ready is not None:
                place = self._follower.log.name
                # The model is asked again, since it has other tensors once it has been moved or cast.
                shards = _shards_of(tensors_of(self._fetched_for, place), place)
                self._fetched_for = {}
                if _stamp_of(shards) != self._stamp:
                    self._follower.forget()
                    cause = (
                        "the model's weights have been changed since the update was fetched; fetch it again"
                    )
                    raise bad_argument(place, None, cause)
                self._follower.apply()
                self._stamp = _stamp_of(shards)
            return self.version


def _shards_of(tensors: Mapping[str, Any], place: str) -> dict[str, list[Shard]]:
    for name, tensor in tensors.items():
        spec_of(name, tensor, place)
    return {name: shards_of(name, tensor, place) for name, tensor in tensors.items()}


def _stamp_of(shards: dict[str, list[Shard]]) -> list[Any]:
    """It differs for other tensors, and after PyTorch has written to these."""
    return [
        (name, box, footprint(values), weakref.ref(values.untyped_storage()), _writes_to(values))
        for name in sorted(shards)
        for box, values in shards[name]
    ]


def _writes_to(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _patching(
    tensors: Mapping[str, Any], shards: dict[str, list[Shard]], is_whole: bool, place: str, layout: Layout
) -> Patching:
    weights: dict[Footprint, Weight] = {}
    parts: dict[Footprint, Part] = {}
    slots: dict[str, list[Slot]] = {name: [] for name in tensors}
    for name, tensor in tensors.items():
        spec = spec_of(name, tensor, place)
        if layout.specs.get(name, spec) != spec:
            raise bad_argument(
                place, name, f"it is published as {layout.specs[name]}, and the model has {spec}"
            )
        for box, values in shards[name]:
            memory = footprint(values)
            if is_copy(values):
                raise bad_argument(
                    place, name, "it is compressed, and such a model cannot be updated in place"
                )
            if memory is None or memory.repeats_values or values.is_conj() or values.is_neg():
                raise bad_argument(place, name, "it has no memory of its own for each of its values")
            slots[name].append(
                Slot(box, weights.setdefault(memory, Weight(name, values)), 0, values.stride())
            )
            if name in layout.specs:
                parts.setdefault(memory, Part(layout.aliases.get(name, name), box, memory))
    published = {name: found for name, found in slots.items() if name in layout.specs}
    filled = {slot for found in published.values() for slot in found}
    for name in tensors:
        # Of tied weights, one is enough.
        if name not in published and not (slots[name] and filled.issuperset(slots[name])):
            raise bad_argument(place, name, "the model has it, and it is not published")
    if not published:
        raise bad_argument(place, None, "the model has no tensors")
    used = {layout.aliases.get(name, name) for name in published}
    for name in layout.specs if is_whole else ():
        if layout.aliases.get(name, name) not in used:
            raise bad_argument(place, name, "it is published, and the model lacks it")
    return Patching(Placement(layout, published), place, overlapping(parts.items()))
