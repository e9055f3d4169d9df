"""From models to resident models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from .._native import Packed
from .internals import watch_conversions
from .moving import convert, lift, movable_weights, stored_of
from .packing import Packer
from .placing import place, place_again, unplaced
from .planning import least_group_size
from .settings import Settings
from .weight import CompressedWeight


def compress(models: Sequence[Module], settings: Settings, packer: Packer) -> None:
    """Compresses and places models. Weights that are compressed already move, if they are held otherwise."""
    for model in models:
        _lift_and_adopt(model, settings, packer)
    place(models, settings)


def _lift_and_adopt(model: Module, settings: Settings, packer: Packer) -> None:
    watch_conversions(convert)
    lift([weight for weight in movable_weights(model) if _must_move(weight, settings)], lambda _: settings)
    packer.adopt(model)


def _must_move(weight: torch.Tensor, settings: Settings) -> bool:
    assert isinstance(weight, CompressedWeight)
    stored = stored_of(weight)
    # Only tiles that could not be taken back are in a home, and yet not placed.
    is_ready = stored.settings == settings if stored.is_placed else isinstance(stored.source, Packed)
    return weight.is_whole and not (is_ready and stored.device == settings.device)


def stream(model: Module, device: Any, by_layer: bool) -> None:
    """Has a model that is compressed already stream to a device from host memory, with none of it left raw on
    the GPU. `by_layer` gives it the smallest buffers. If it is later moved, it is held as its user asked."""
    weights = [stored_of(weight) for weight in movable_weights(model)]
    asked = weights[0].asked
    group_size = least_group_size(weights) if by_layer else None
    # They would keep their old bytes alive.
    del weights
    mode = "cpu" if torch.device(device).type == "cpu" else "host"
    settings = Settings.checked(mode, device, group_size=group_size)
    _lift_and_adopt(model, settings, Packer(settings.device))
    for stored in unplaced(model):
        stored.settings, stored.asked = settings, asked
    model.to(settings.device)
    place_again(model)
