"""Opening the weight files that vLLM has chosen, so that they give unread tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from ..._core import FormatError, OpenCheckpoint
from .. import hooks
from ..view import Opened, current, reading_with
from .unread import unread

_is_listing: ContextVar[bool] = ContextVar("weightpack.is_listing", default=False)


@contextmanager
def giving_unread_tensors() -> Iterator[None]:
    token = _is_listing.set(True)
    try:
        with reading_with(_UnreadFile):
            yield
    finally:
        _is_listing.reset(token)


class _UnreadFile(OpenCheckpoint):
    def __init__(self, file: Opened) -> None:
        super().__init__(file.path, file.checkpoint, "pt", "cpu")
        self._file = file

    def get_tensor(self, name: str) -> Any:
        return unread(self._file.checkpoint.tensor(name))


@cache
def hook_pytorch_files() -> None:
    """After this, `giving_unread_tensors` covers them too."""

    def unread_if_listing(real: Any) -> Any:
        def iterate(files: list[str], *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
            if not _is_listing.get():
                yield from real(files, *arguments, **options)
                return
            for path in files:
                state = _unread_state(path)
                yield from real([path], *arguments, **options) if state is None else state.items()

        return iterate

    hooks.install(
        {"vllm.model_executor.model_loader.weight_utils": {"pt_weights_iterator": unread_if_listing}}
    )


def _unread_state(path: str) -> dict[str, torch.Tensor] | None:
    """What `torch.load` gives for the file, unless that is more than a dictionary of plain tensors."""
    view = current()
    assert view is not None
    try:
        stored = {tensor.name: tensor for tensor in view.checkpoint(path).tensors()}
    except FormatError:
        # PyTorch reads older formats too, and will find any damage again.
        return None
    listed = torch.load(path, map_location="meta", weights_only=True)
    if not isinstance(listed, dict) or listed.keys() != stored.keys():
        return None
    state = {name: unread(stored[name]) for name in listed}
    for name, like in listed.items():
        is_dense = type(like) in (torch.Tensor, torch.nn.Parameter) and like.layout is torch.strided
        if not is_dense or (like.dtype, like.shape) != (state[name].dtype, state[name].shape):
            return None
    return state
