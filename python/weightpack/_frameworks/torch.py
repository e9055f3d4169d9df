"""PyTorch."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from .base import ML_DTYPES, USUAL_DTYPES, Framework, Layout, Memory, NoGpu, Queue, Region, Unsuitable
from .copies import is_copy
from .indexing import axes_of

_ATTRIBUTES = USUAL_DTYPES | ML_DTYPES | {"F4": "float4_e2m1fn_x2"}
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, attribute) for name, attribute in _ATTRIBUTES.items() if hasattr(torch, attribute)
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
# A tensor of at least the first size takes its place in a segment of at most the second.
_LARGE, _SEGMENT = 1 << 20, 1 << 30


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every operation supports and none rounds."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def _is_cuda(device: torch.device) -> bool:
    # Builds for AMD call their GPUs "cuda" too.
    return device.type == "cuda" and torch.version.hip is None


def _queue(device: torch.device) -> Queue | None:
    return (device.index, torch.cuda.current_stream(device).cuda_stream) if _is_cuda(device) else None


def _reserve(sizes: list[int], device: torch.device) -> None:
    """Has PyTorch's allocator fetch a few large segments, which it then splits between the tensors. Left to
    itself it calls the driver for each tensor, and that takes longer than filling them."""
    large = [size for size in sizes if _LARGE <= size <= _SEGMENT // 2]
    if len(large) < 4:
        return
    # `memory_reserved` and its like first flatten all these figures, which takes as long as a small load.
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[kind]["all"]["current"] for kind in ("reserved_bytes", "allocated_bytes"))
    if reserved - allocated >= sum(large):
        return
    segments = [0]
    for size in large:
        if segments[-1] + size > _SEGMENT:
            segments.append(0)
        segments[-1] += -(-size // 512) * 512
    try:
        held = [torch.empty(size, dtype=torch.uint8, device=device) for size in segments]
    except torch.cuda.OutOfMemoryError:
        # The tensors may still fit one by one.
        return
    held.clear()


class Torch(Framework):
    def device(self, device: Any) -> torch.device:
        try:
            found = torch.device("cuda", device) if type(device) is int else torch.device(device)
        except (RuntimeError, TypeError):
            raise Unsuitable(f"{device!r} is not a device") from None
        if found.type != "cuda":
            return found
        if not torch.cuda.is_available():
            raise NoGpu(f"{found} was asked for, and PyTorch {torch.__version__} has no usable GPU")
        if found.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        if found.index >= torch.cuda.device_count():
            raise NoGpu(f"there is no {found}: PyTorch sees {torch.cuda.device_count()}")
        return found

    def layout(self, dtype: str, shape: Sequence[int]) -> Layout:
        if dtype not in DTYPES:
            raise Unsuitable(f"PyTorch {torch.__version__} has no {dtype}")
        if dtype != "F4":
            return Layout(DTYPES[dtype], shape)
        if shape[-1] % 2:
            raise Unsuitable(f"PyTorch keeps F4 in pairs, and its rows have {shape[-1]} values")
        return Layout(DTYPES[dtype], [*shape[:-1], shape[-1] // 2])

    def allocate(self, layouts: Sequence[Layout], device: torch.device) -> tuple[list[Any], list[Region]]:
        queue = _queue(device)
        if queue is None:
            device = _CPU
        else:
            _reserve([math.prod(shape) * dtype.itemsize for dtype, shape in layouts], device)
        tensors = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in layouts]
        return tensors, [(tensor.data_ptr(), tensor.nbytes, queue) for tensor in tensors]

    def state(self, device: torch.device) -> Hashable:
        return _queue(device), torch.is_inference_mode_enabled()

    def spare_bytes(self, device: torch.device) -> int | None:
        return torch.cuda.mem_get_info(device)[0] if _is_cuda(device) else None

    def deliver(self, array: torch.Tensor, device: torch.device) -> torch.Tensor:
        return array if array.device == device else array.to(device)

    def select(self, array: torch.Tensor, index: tuple[Any, ...]) -> torch.Tensor:
        # PyTorch takes no negative steps, so those axes are reversed first.
        bits, forwards = bits_of(array), list(index)
        for place, (item, axis) in enumerate(zip(index, axes_of(index, array.ndim), strict=True)):
            if isinstance(item, slice) and item.step is not None and item.step < 0 and axis < array.ndim:
                last = array.shape[axis] - 1
                start, stop, step = item.indices(last + 1)
                bits, forwards[place] = bits.flip(axis), slice(last - start, last - stop, -step)
        # Lists in the index become tensors, which would otherwise be made on the default device.
        with array.device:
            part = bits[tuple(forwards)]
        if not part.is_contiguous() or part.nbytes < part.untyped_storage().nbytes():
            part = part.clone(memory_format=torch.contiguous_format)
        return part.view(array.dtype)


def _check_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsuitable("it is sparse or nested; make it dense first")
    if tensor.is_meta:
        raise Unsuitable("it is on the meta device, and so has no values")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsuitable(f"a {type(tensor).__name__} does not hold its own values; pass a plain tensor")
    if tensor.dtype not in NAMES:
        raise Unsuitable(f"the format has no {tensor.dtype}")
    if (count := tensor.numel()) > 0:
        last = count - 1
        if not tensor.is_contiguous():
            last = sum(
                (extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        if (tensor.storage_offset() + last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise Unsuitable("its storage has been freed")


def usual_memories(arrays: Iterable[Any], writable: bool) -> list[Memory | None]:
    """As `memory_of`, for those that are plain, contiguous tensors on the CPU or a GPU. It takes a fraction
    of the time, which counts where an update takes milliseconds."""
    queues: dict[torch.device, Queue | None] = {_CPU: None}
    memories: list[Memory | None] = []
    for tensor in arrays:
        memories.append(None)
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            continue
        dtype, device = NAMES.get(tensor.dtype), tensor.device
        if device not in queues and _is_cuda(device):
            queues[device] = _queue(device)
        if dtype is None or dtype == "F4" or device not in queues:
            continue
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            continue
        storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        if address + size > storage.data_ptr() + storage.nbytes() or (writable and is_copy(tensor)):
            continue
        if writable and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
        memories[-1] = Memory(dtype, tensor.shape, (address, size, queues[device]), storage, None, True)
    return memories


def memory_of(tensor: torch.Tensor, writable: bool) -> Memory:
    _check_dense(tensor)
    if writable and is_copy(tensor):
        raise Unsuitable("it is a copy of a compressed weight, so loading into it would not change the model")
    dtype, shape, tensor = NAMES[tensor.dtype], list(tensor.shape), tensor.detach()
    if dtype == "F4":
        shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
    device = tensor.device if _is_cuda(tensor.device) else _CPU
    is_lazy = tensor.is_conj() or tensor.is_neg()
    plain, write_back = tensor, None
    if is_lazy or not tensor.is_contiguous() or tensor.device != device:
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        original, copy = (tensor, plain) if is_lazy else (bits_of(tensor), bits_of(plain))
        copy.copy_(original)
        if writable:

            def write_back() -> None:
                with torch.inference_mode(original.is_inference()):
                    original.copy_(copy)

    elif writable and not tensor.is_inference():
        # So that autograd refuses a backward pass that needs the old values.
        torch.autograd.graph.increment_version(tensor)
    return Memory(dtype, shape, (plain.data_ptr(), plain.nbytes, _queue(device)), plain, write_back, True)
