"""What a `TorchFunctionMode` needs to know of the calls that it sees."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

# The properties and methods of a tensor that need none of its values.
QUESTIONS = {"shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "nbytes", "element_size"}
QUESTIONS |= {"dtype", "is_floating_point", "requires_grad", "__hash__"}
QUESTIONS |= {"device", "is_cuda", "is_cpu", "is_meta"}


def name_of(func: Any) -> str:
    """That of the function, or of the property that it gets."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_among(value)
        elif isinstance(value, torch.Tensor):
            yield value
