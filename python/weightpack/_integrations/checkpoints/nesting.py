"""Taking the tensors out of nested state, and putting them back.

What is left is the outline, which `torch.save` writes and only a restricted `torch.load` reads. In each
tensor's place it has a slot: a dictionary that describes the tensor, and that is also in the list of slots.
A pickle keeps an object's identity, so nothing of the user's can be taken for one.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from ..._core import FormatError, bad_argument
from ..._frameworks.sharing import footprint
from ..._frameworks.torch import NAMES
from ..._resident.weight import CompressedWeight
from .unpickling import Refused, load_restricted

Device: TypeAlias = str | torch.device
MapLocation: TypeAlias = Device | Mapping[str, str] | Callable[[Any, str], Any] | None


def rebuilt(state: Any, replace: Callable[[Any, str], Any]) -> Any:
    """A copy of nested dictionaries, lists and tuples. `replace` gets each value and its path, and returns
    the value itself or what is to stand for it."""
    seen: dict[int, Any] = {}

    def visit(value: Any, path: str) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if (replacement := replace(value, path)) is not value:
            seen[id(value)] = replacement
            return replacement
        prefix = f"{path}." if path else ""
        if type(value) in (dict, OrderedDict):
            seen[id(value)] = entries = type(value)()
            entries.update((key, visit(item, f"{prefix}{key}")) for key, item in value.items())
            if type(value) is OrderedDict:
                # A module's state has the versions of its layers there.
                vars(entries).update(vars(value))
            return entries
        if type(value) is list:
            items: list[Any] = []
            seen[id(value)] = items
            items.extend(visit(item, f"{prefix}{number}") for number, item in enumerate(value))
            return items
        if type(value) is tuple:
            seen[id(value)] = tuple(visit(item, f"{prefix}{number}") for number, item in enumerate(value))
            return seen[id(value)]
        return value

    return visit(state, "")


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor that has values."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def is_divided(tensor: Any) -> bool:
    """Whether it is a `DTensor` or a `ShardedTensor`. Asking so imports nothing."""
    return hasattr(type(tensor), "to_local") or hasattr(type(tensor), "local_shards")


def is_archivable(dtype: torch.dtype) -> bool:
    """Whether an archive has the type, and counts its values as PyTorch does."""
    return NAMES.get(dtype) not in (None, "F4")


class Outline:
    """The state without its tensors. They are in `tensors`, each with its axes in the order of its memory."""

    def __init__(self, state: Any, file: str) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._file = file
        self._slots: list[dict[str, Any]] = []
        self._names: dict[object, str] = {}
        try:
            self._state = rebuilt(state, self._take)
        except RecursionError:
            raise bad_argument(file, None, "the state is nested too deeply") from None

    def _take(self, value: Any, path: str) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, CompressedWeight):
            value = value.detach().clone()
        if is_divided(value):
            cause = "it is divided among ranks; save it with torch.distributed.checkpoint and our Writer"
            raise bad_argument(self._file, path, cause)
        if not is_dense(value) or not is_archivable(value.dtype):
            return value
        axes = None if value.is_contiguous() else sorted(range(value.ndim), key=value.stride, reverse=True)
        if axes is not None and not value.permute(axes).is_contiguous():
            axes = None
        memory = footprint(value) or id(value)
        if memory not in self._names:
            name = self._names[memory] = self._free_name(path)
            self.tensors[name] = value.detach() if axes is None else value.detach().permute(axes)
        slot = {
            "name": self._names[memory],
            "axes": axes,
            "device": str(value.device),
            "requires_grad": value.requires_grad,
            "is_parameter": isinstance(value, torch.nn.Parameter),
        }
        self._slots.append(slot)
        return slot

    def _free_name(self, path: str) -> str:
        name = path.encode(errors="backslashreplace").decode() or "tensor"
        is_taken = name in self.tensors or name == "__metadata__"
        while is_taken:
            name += f"#{len(self.tensors)}"
            is_taken = name in self.tensors
        return name

    def to_bytes(self) -> bytes:
        """It fails now for a value that would not load later."""
        saved = io.BytesIO()
        try:
            torch.save({"state": self._state, "slots": self._slots}, saved)
            load_restricted(saved.getvalue(), "cpu")
        except (Refused, pickle.PicklingError, TypeError, AttributeError, RecursionError) as cause:
            raise bad_argument(self._file, None, f"a value is not plain data: {cause}") from None
        return saved.getvalue()


def restore(
    outline: bytes, file: str, map_location: MapLocation, load: Callable[[dict[str, Any]], dict[str, Any]]
) -> Any:
    """`load` gets the device for each tensor's name, and returns the tensors."""
    try:
        saved = load_restricted(outline, map_location)
    except Refused as cause:
        raise FormatError._about(file, None, f"it cannot be loaded without running code: {cause}") from None
    try:
        state, slots = saved["state"], {id(slot): _Slot(**slot) for slot in saved["slots"]}
    except (LookupError, TypeError):
        raise FormatError._about(file, None, "it does not describe saved state") from None
    devices = {device: _mapped(device, map_location) for device in {slot.device for slot in slots.values()}}
    tensors = load({slot.name: devices[slot.device] for slot in slots.values()})

    def put_back(value: Any, _path: str) -> Any:
        slot = slots.get(id(value))
        return value if slot is None else slot.arrange(tensors[slot.name])

    return rebuilt(state, put_back)


class _Slot(NamedTuple):
    name: str
    # The tensor's axes in the order that they are stored in, unless that is their own.
    axes: list[int] | None
    device: str
    requires_grad: bool
    is_parameter: bool

    def arrange(self, stored: torch.Tensor) -> torch.Tensor:
        tensor = stored.detach() if self.axes is None else stored.movedim(list(range(stored.ndim)), self.axes)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


def _mapped(device: str, map_location: MapLocation) -> Device:
    if map_location is None:
        return device
    if isinstance(map_location, Mapping):
        return map_location.get(device, device)
    if callable(map_location):
        # As for `torch.load`, it moves a storage, or returns nothing to leave the choice to us.
        moved = map_location(torch.UntypedStorage(0, device="cpu"), device)
        return device if moved is None else moved.device
    return map_location
