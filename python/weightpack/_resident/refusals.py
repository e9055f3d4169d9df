"""What a compressed weight gives to those who ask for memory that it does not have."""

from typing import Any, NoReturn

import torch

from .._core.errors import misuse


def refuse(use: str) -> NoReturn:
    raise misuse(None, None, f"a compressed weight cannot be {use}; clone() gives an ordinary copy")


def refuse_memory(*_arguments: Any, **_options: Any) -> NoReturn:
    refuse("reached through its memory")


class ClosedStorage:
    """As much of a storage as compilers use: its identity and size. PyTorch's own would follow its null
    pointer, so this is no subclass of that, and nothing that needs a storage takes it."""

    def __init__(self, storage: torch.UntypedStorage, size: int) -> None:
        self._size = size
        self._cdata, self._weak_ref, self.device = storage._cdata, storage._weak_ref, storage.device

    def nbytes(self) -> int:
        return self._size

    def _fix_weakref(self) -> None:
        """PyTorch calls this on whatever it takes from a weak reference."""

    size = __len__ = nbytes
    __getitem__ = __setitem__ = __iter__ = __reduce_ex__ = refuse_memory

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(torch.UntypedStorage, name, None)):
            raise AttributeError(name)
        return refuse_memory
