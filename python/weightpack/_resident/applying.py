"""Applying an update to a model that has compressed weights.

They are decoded, updated and compressed again a batch at a time, into host memory. Only when all that has
worked does the model change, and it is then placed anew.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.nn import Module

from .._core.errors import bad_argument, warn
from .._core.loading import BATCH
from .._core.open import safe_open
from .._core.signals import signals_deferred
from .._frameworks import sharing
from .._frameworks.copies import original_of
from .._native import Packed
from .moving import lift, movable_weights, settings_on, stored_of, succeed
from .packing import Packer
from .placing import place_again
from .state import RESIDENT_MODELS
from .stored import Stored
from .weight import CompressedWeight


class _Weight:
    """A compressed weight, with its names in the update and the copies of it that the caller passed."""

    def __init__(self, tensor: CompressedWeight) -> None:
        self.tensor = tensor
        self.names: list[str] = []
        self.copies: list[torch.Tensor] = []

    def decode(self) -> torch.Tensor:
        return self.tensor.decoded().detach()


@torch.inference_mode(False)
@torch.no_grad()
def apply(
    file: safe_open,
    compressed: Mapping[str, torch.Tensor],
    plain: Mapping[str, torch.Tensor],
    model: Module | None,
) -> None:
    """`model` is the one that has the tensors, if the caller named it."""
    weights = _weights(compressed, set(file.offset_keys()))
    models = _models_of(weights, [model] if model is not None else [])
    packed = _updated(file, weights)
    with signals_deferred():
        file.apply(plain)
        for weight, values in zip(weights, packed, strict=True):
            old = stored_of(weight.tensor)
            new = CompressedWeight.of(Stored(values, old.like(), old.device))
            succeed(old, new, settings_on(old.device, old), [weight.tensor])
        del old, packed
        for weight in weights:
            for copy in weight.copies:
                sharing.assign(copy, weight.decode())
        for owner in models:
            _place_anew(owner)


def _weights(compressed: Mapping[str, torch.Tensor], in_update: set[str]) -> list[_Weight]:
    weights: dict[int, _Weight] = {}
    for name, given in compressed.items():
        tensor = given if isinstance(given, CompressedWeight) else original_of(given)
        if not isinstance(tensor, CompressedWeight) or not tensor.is_whole:
            cause = "it is a view of a compressed weight, or a copy of one that is gone; pass the model"
            raise bad_argument(None, name, cause)
        if not stored_of(tensor).is_movable:
            raise bad_argument(None, name, "a server holds this compressed weight; use weightpack.sync")
        if stored_of(tensor).may_be_captured:
            cause = "a compressed weight cannot be changed once a CUDA graph may have captured it"
            raise bad_argument(None, name, cause)
        weight = weights.setdefault(id(tensor), _Weight(tensor))
        weight.names.append(name)
        if given is not tensor:
            weight.copies.append(given)
    for weight in weights.values():
        # Of tied names the update needs only one. If it has none, asking for them says so.
        weight.names = [name for name in weight.names if name in in_update] or weight.names
    return list(weights.values())


def _models_of(weights: list[_Weight], given: list[Module]) -> list[Module]:
    """The models that were compressed with these weights, or failing those the one that was given."""
    homeless = {id(weight.tensor): weight for weight in weights}
    largest_first = sorted(RESIDENT_MODELS, key=lambda model: -len(movable_weights(model)))
    models = []
    for model in largest_first + given:
        if found := homeless.keys() & map(id, movable_weights(model)):
            models.append(model)
            homeless = {key: weight for key, weight in homeless.items() if key not in found}
    if homeless:
        name = next(iter(homeless.values())).names[0]
        raise bad_argument(None, name, "the model of this compressed weight is not known; pass the model")
    return models


def _batches(weights: Iterable[_Weight]) -> Iterator[list[_Weight]]:
    batch: list[_Weight] = []
    size = 0
    for weight in weights:
        if batch and size + weight.tensor.nbytes > BATCH:
            yield batch
            batch, size = [], 0
        batch.append(weight)
        size += weight.tensor.nbytes
    yield batch


def _updated(file: safe_open, weights: list[_Weight]) -> list[Packed]:
    """Each weight's new values, compressed."""
    packer = Packer(torch.device("cpu"))
    packed: list[Packed] = []
    try:
        for batch in _batches(weights):
            values = [weight.decode() for weight in batch]
            pairs = zip(batch, values, strict=True)
            file.apply({name: decoded for weight, decoded in pairs for name in weight.names})
            packed += map(packer.encode, values)
            del values, pairs
    finally:
        packer.close()
    return packed


def _place_anew(model: Module) -> None:
    """Weights share buffers and memory with their neighbours, so those that did not change move too."""
    others = [
        weight
        for weight in movable_weights(model)
        if isinstance(weight, CompressedWeight)
        and weight.is_whole
        and stored_of(weight).is_placed
        and not stored_of(weight).may_be_captured
    ]
    try:
        lift(others, lambda stored: settings_on(stored.device, stored))
        place_again(model)
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        # An error would say that the model still has its old weights.
        warn(None, None, f"the update is applied, but its weights stay in host memory and are slow: {error}")
