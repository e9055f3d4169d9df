"""JAX."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from . import numpy
from .base import Framework, Layout, Memory, NoGpu, Region, Unsuitable, cuda_ordinal
from .protocols import through_dlpack


def _is_cuda(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


class Jax(Framework):
    usual_device = None

    def device(self, device: Any) -> Any:
        if device is None:
            device = jax.config.jax_default_device or jax.local_devices()[0]
        if isinstance(device, jax.Device):
            return device
        if device == "cpu":
            return jax.local_devices(backend="cpu")[0]
        ordinal = cuda_ordinal("cuda" if device == "gpu" else device) or 0
        try:
            return jax.local_devices(backend="cuda")[ordinal]
        except (RuntimeError, IndexError) as error:
            raise NoGpu(f"JAX has no cuda:{ordinal}: {error}") from None

    def layout(self, dtype: str, shape: Sequence[int]) -> Layout:
        found = numpy.dtype_named(dtype)
        if jax.dtypes.canonicalize_dtype(found) != found:
            raise Unsuitable(f"JAX has no {dtype} unless jax_enable_x64 is set")
        return Layout(found, shape)

    def allocate(self, layouts: Sequence[Layout], device: Any) -> tuple[list[Any], list[Region]]:
        if not _is_cuda(device):
            return numpy.Numpy().allocate(layouts, "cpu")
        # JAX takes most of a GPU for its own pool, so a model fits nowhere else. Nothing has read these
        # arrays or shares their buffers yet, so filling them breaks no promise of immutability.
        with jax.ensure_compile_time_eval():
            arrays = [jax.numpy.zeros(shape, dtype, device=device) for dtype, shape in layouts]
        return arrays, [through_dlpack(array, writable=False).region for array in arrays]

    def deliver(self, array: Any, device: Any) -> Any:
        return jax.device_put(array, device) if isinstance(array, np.ndarray) else array

    def select(self, array: Any, index: tuple[Any, ...]) -> Any:
        # JAX clamps an index that is out of range, so NumPy checks it, on an array that takes no memory.
        np.broadcast_to(np.empty((), []), array.shape)[index]
        return array[tuple(np.asarray(item) if isinstance(item, list) else item for item in index)]


def memory_of(array: Any, writable: bool) -> Memory:
    if writable:
        raise Unsuitable("a JAX array cannot be changed")
    device, *others = array.devices()
    if not others and _is_cuda(device):
        # An array in another layout goes by way of the host.
        with contextlib.suppress(Unsuitable):
            return through_dlpack(array, writable)
    return numpy.memory_of(np.asarray(array), writable)
