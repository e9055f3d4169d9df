"""The orthonormal DCT-II and its inverse, with the values of SciPy's `norm="ortho"`.

An array of float32 or float64 is transformed where it is, on the CPU or on its GPU, and its leading axes are
a batch. For PyTorch and CuPy the work is queued on the current stream. Gradients do not flow through it.

Three options choose a GPU's kernels: `fft_threshold` is the length from which a side takes the FFT, `direct`
forces the direct method for all sides, and `specialise` compiles kernels for the size if NVRTC is there.
"""

from functools import lru_cache
from typing import Any, TypedDict, TypeVar, Unpack

from ._core.errors import bad_argument
from ._frameworks import framework_of, memory_of
from ._frameworks.base import Memory, Unsuitable
from ._native import DctPlan

__all__ = ["dct", "dct2", "idct", "idct2"]

_Array = TypeVar("_Array")
_plan = lru_cache(maxsize=32)(DctPlan)


class _Kernels(TypedDict, total=False):
    fft_threshold: int
    direct: bool
    specialise: bool


def dct(x: _Array, *, out: _Array | None = None, **kernels: Unpack[_Kernels]) -> _Array:
    """Transforms the last axis, into a new array or into `out`, which may be `x`."""
    return _transform(x, out, 1, False, **kernels)


def idct(x: _Array, *, out: _Array | None = None, **kernels: Unpack[_Kernels]) -> _Array:
    """Undoes `dct`."""
    return _transform(x, out, 1, True, **kernels)


def dct2(x: _Array, *, out: _Array | None = None, **kernels: Unpack[_Kernels]) -> _Array:
    """Transforms the last two axes, into a new array or into `out`, which may be `x`."""
    return _transform(x, out, 2, False, **kernels)


def idct2(x: _Array, *, out: _Array | None = None, **kernels: Unpack[_Kernels]) -> _Array:
    """Undoes `dct2`."""
    return _transform(x, out, 2, True, **kernels)


def _transform(
    x: _Array,
    out: Any,
    axes: int,
    inverse: bool,
    *,
    fft_threshold: int | None = None,
    direct: bool = False,
    specialise: bool = False,
) -> _Array:
    try:
        source = memory_of(x, writable=False)
        if source.dtype not in ("F32", "F64") or len(source.shape) < axes:
            raise Unsuitable(f"it is {_kind(source)}, and F32 or F64 with {axes} or more axes is needed")
        if out is None:
            framework, device = framework_of(x)
            (result,), (region,) = framework.allocate([framework.layout(source.dtype, source.shape)], device)
            target = Memory(source.dtype, source.shape, region, result, is_ordered=source.is_ordered)
        else:
            result, target = out, memory_of(out, writable=True)
        if _kind(source) != _kind(target):
            raise Unsuitable(f"it is {_kind(source)}, and its output {_kind(target)}")
    except Unsuitable as cause:
        raise bad_argument(None, None, f"the array cannot be transformed: {cause}") from None

    (rows, cols), (_, size, queue) = (1, *source.shape[-axes:])[-2:], source.region
    plan = _plan(rows, cols, source.dtype == "F64", queue and queue[0], (fft_threshold, direct, specialise))
    if size > 0:
        is_ordered = source.is_ordered and target.is_ordered and queue == target.region[2]
        plan.run(source.region, target.region, inverse, wait=not is_ordered)
    if target.write_back:
        target.write_back()
    finished: _Array = framework.deliver(result, device) if out is None else result
    return finished


def _kind(memory: Memory) -> str:
    queue = memory.region[2]
    return f"{memory.dtype} {list(memory.shape)} on {f'cuda:{queue[0]}' if queue else 'the CPU'}"
