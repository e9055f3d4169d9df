"""Moving and casting a model whose weights are compressed, and letting those take new values.

Each has two steps. The weights are lifted: each parameter gets a new `Stored`, whose bytes are in ordinary
memory. Then they are placed, as at first. Views and copies of the model keep the old bytes.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal

import torch
from torch.nn import Module

from .._core.errors import bad_argument
from .._native import Packed
from .internals import Convert, convert_as_usual, parameters_of
from .packing import Holders, Packer, holders_of, is_worthwhile, parameter_of, replace
from .placing import THREADS, place_again
from .settings import Settings
from .stored import Stored
from .tiles import Tiles
from .weight import CompressedWeight

# `torch.compile` replays a CUDA graph if its inputs are where they were. So that no other weight is ever
# taken for one that it has captured, the handles of those are never freed.
_RETIRED: list[torch.Tensor] = []
# While PyTorch converts a model module by module: those whose compressed weights have been seen to.
_converted: ContextVar[frozenset[Module]] = ContextVar("weightpack.converted", default=frozenset())


def stored_of(weight: torch.Tensor) -> Stored:
    assert isinstance(weight, CompressedWeight)
    assert weight.stored is not None
    return weight.stored


def _is_movable(weight: torch.Tensor | None) -> bool:
    return isinstance(weight, CompressedWeight) and weight.stored is not None and weight.stored.is_movable


def movable_weights(model: Module) -> list[torch.Tensor]:
    return [weight for weight in model.parameters() if _is_movable(weight)]


def settings_on(device: torch.device, stored: Stored) -> Settings:
    """On a GPU, a weight is held as its user last asked."""
    if stored.settings is not None and stored.settings.device == device:
        return stored.settings
    asked = stored.asked or Settings("cpu", device)
    if device.type == "cpu":
        return Settings("cpu", device, group_size=asked.group_size)
    return asked._replace(mode="gpu" if asked.mode == "cpu" else asked.mode, device=device)


def succeed(old: Stored, new: CompressedWeight, settings: Settings, weights: list[torch.Tensor]) -> None:
    stored_of(new).settings, stored_of(new).asked = settings, old.asked
    stored_of(new).name = old.name
    for weight in weights:
        assert isinstance(weight, CompressedWeight)
        weight.become(new)
    if old.may_be_captured:
        _RETIRED.append(old.handle)
    if not old.is_shared:
        # A ring holds the bytes of all its weights, until the last has left.
        old.leave_ring()


def lift(weights: Iterable[torch.Tensor], settings_for: Callable[[Stored], Settings]) -> None:
    """Readies whole weights to be placed again. Their bytes are not decoded, unless they are in tiles."""
    # These do not keep a `Stored` alive, so the old bytes are freed along the way.
    sharing: dict[int, list[torch.Tensor]] = {}
    for weight in weights:
        sharing.setdefault(id(stored_of(weight)), []).append(weight)
    packer = Packer(torch.device("cpu"))

    def lift_one(twins: list[torch.Tensor]) -> None:
        old = stored_of(twins[0])
        settings = settings_for(old)
        # Bytes that were staged while the model loaded are on the right GPU already.
        is_in_reach = settings.mode != "cpu" and (old.device.type == "cpu" or old.device == settings.device)
        packed = old.source if isinstance(old.source, Packed) and is_in_reach else packer.fetch(old)
        succeed(old, CompressedWeight.of(Stored(packed, old.like(), settings.device)), settings, twins)

    others = []
    for twins in sharing.values():
        # Each of these needs room for its raw values.
        if isinstance(stored_of(twins[0]).source, Tiles):
            lift_one(twins)
        else:
            others.append(twins)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lift_one, others))


def _effect(change: Convert, weight: torch.Tensor) -> torch.device | Literal["none", "other"]:
    """The device that a conversion moves the weight to, if it does nothing else. A tiny tensor of the same
    form shows that."""
    order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    probe = torch.empty_permuted(
        [min(extent, 2) for extent in weight.shape], order, dtype=weight.dtype, device=weight.device
    )
    changed = change(probe)
    if changed is probe:
        return "none"
    is_alike = (changed.dtype, changed.shape, changed.stride()) == (probe.dtype, probe.shape, probe.stride())
    is_move = changed.device != probe.device and changed.device.type in ("cpu", "cuda")
    return changed.device if is_alike and is_move else "other"


def _recompress(holders: Holders, change: Convert, packer: Packer) -> None:
    weight = parameter_of(holders)
    assert isinstance(weight, CompressedWeight)
    values = change(weight.decoded())
    if values.device.type not in ("cpu", "cuda") or not is_worthwhile(values):
        replace(holders, values)
        return
    old = stored_of(weight)
    new = CompressedWeight.of(Stored(packer.encode(values), values, values.device))
    succeed(old, new, settings_on(values.device, old), [weight])


def convert(model: Module, change: Convert, recurse: bool) -> None:
    """What `to`, `cuda`, `half` and the like do to any module, once the process has a compressed weight."""
    if model in _converted.get():
        _convert_the_rest(model, change, recurse)
        return
    compressed = [
        holders
        for holders in holders_of(model)
        if _is_movable(parameter_of(holders)) and (recurse or holders[0][0] is model)
    ]
    with torch.inference_mode(False), torch.no_grad():
        has_changed = _convert_compressed(compressed, change)
    token = _converted.set(frozenset(model.modules()))
    try:
        _convert_the_rest(model, change, recurse)
    finally:
        _converted.reset(token)
    if has_changed:
        place_again(model)


def _convert_the_rest(module: Module, change: Convert, recurse: bool) -> None:
    compressed = [name for name, weight in parameters_of(module).items() if _is_movable(weight)]
    convert_as_usual(module, change, recurse, passed_over=compressed)


def _convert_compressed(compressed: list[Holders], change: Convert) -> bool:
    """Lifts the weights that the conversion changes, and says whether there are any."""
    moving: dict[torch.device, list[torch.Tensor]] = {}
    others = []
    for holders in compressed:
        weight: torch.Tensor = parameter_of(holders)
        assert isinstance(weight, CompressedWeight)
        effect = _effect(change, weight)
        if effect == "none":
            # It may still ask for something, as `share_memory` does.
            change(weight)
        elif isinstance(effect, torch.device) and weight.is_whole:
            moving.setdefault(effect, []).append(weight)
        else:
            others.append(holders)
    grads = []
    for holders in compressed:
        grads.append(parameter_of(holders).grad)
        parameter_of(holders).grad = None
    try:
        for device, weights in moving.items():
            lift(weights, partial(settings_on, device))
        packer = Packer(torch.device("cpu"))
        for holders in others:
            _recompress(holders, change, packer)
    finally:
        for holders, grad in zip(compressed, grads, strict=True):
            if grad is not None:
                weight = parameter_of(holders)
                weight.grad = grad.to(weight.device, weight.dtype)
    return bool(moving or others)


@contextmanager
def rewriting(model: Module) -> Iterator[None]:
    """Within the block, the model's compressed weights may be written to. Each write decodes one, and
    compresses it again."""
    weights = [
        weight
        for weight in movable_weights(model)
        if isinstance(weight, CompressedWeight) and weight.is_whole and stored_of(weight).encode is None
    ]
    if not weights:
        yield
        return
    if any(stored_of(weight).may_be_captured for weight in weights):
        cause = "a compressed weight cannot be changed once a CUDA graph may have captured it; merge first"
        raise bad_argument(None, None, cause)
    packers: dict[Settings, Packer] = {}
    try:
        lift(weights, lambda stored: settings_on(stored.device, stored))
        for stored in map(stored_of, weights):
            settings = settings_on(stored.device, stored)
            packer = packers.setdefault(settings, Packer(stored.device, stages=settings.mode == "gpu"))
            stored.encode = packer.encode
        torch.cuda.empty_cache()
        yield
    finally:
        for weight in weights:
            stored_of(weight).encode = None
        for packer in packers.values():
            packer.close()
        place_again(model)
