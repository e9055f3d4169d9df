"""The array libraries. Each is imported when first used."""

import sys
from collections.abc import Collection
from typing import Any

from .base import Framework, Memory, Unsuitable
from .protocols import through_cuda_array_interface, through_dlpack


def framework_named(name: str) -> Framework:
    if name in ("pt", "torch", "pytorch"):
        from .torch import Torch

        return Torch()
    if name in ("np", "numpy"):
        from .numpy import Numpy

        return Numpy()
    if name == "cupy":
        from .cupy import Cupy

        return Cupy()
    if name in ("jax", "flax"):
        from .jax import Jax

        return Jax()
    raise Unsuitable(f"the framework is {name!r}, and not one of pt, numpy, cupy and jax")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def framework_of(array: Any) -> tuple[Framework, Any]:
    """The library that can make another such array, and the array's device."""
    if _is_instance(array, "numpy", "ndarray"):
        return framework_named("numpy"), "cpu"
    for module, class_name in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if _is_instance(array, module, class_name):
            framework = framework_named(module)
            return framework, framework.device(array.device)
    raise Unsuitable(f"a {type(array).__name__} cannot be allocated, so an output must be given")


def usual_memories(arrays: Collection[Any], *, writable: bool) -> list[Memory | None]:
    """The bytes of many arrays at once. `memory_of` must be asked about each for which there are none."""
    if not any(_is_instance(array, "torch", "Tensor") for array in arrays):
        return [None] * len(arrays)
    from . import torch

    return torch.usual_memories(arrays, writable)


def memory_of(array: Any, *, writable: bool) -> Memory:
    """The bytes of an array of any library, to save or to load into."""
    if _is_instance(array, "torch", "Tensor"):
        from . import torch

        return torch.memory_of(array, writable)
    if _is_instance(array, "numpy", "ndarray") or _is_instance(array, "numpy", "generic"):
        from . import numpy

        return numpy.memory_of(array, writable)
    if _is_instance(array, "jax", "Array"):
        from . import jax

        return jax.memory_of(array, writable)
    if _is_instance(array, "cupy", "ndarray"):
        from . import cupy

        return cupy.memory_of(array, writable)
    if hasattr(array, "__dlpack__"):
        return through_dlpack(array, writable)
    if hasattr(array, "__cuda_array_interface__"):
        return through_cuda_array_interface(array, writable)
    raise Unsuitable(f"it is a {type(array).__name__}, and not an array")
