"""Lightning's `load_from_checkpoint`, which reads a checkpoint with no trainer to ask."""

from functools import cache
from typing import Any

from . import hooks


@cache
def serve_load_from_checkpoint() -> None:
    """It imports neither Lightning nor PyTorch."""
    modules = ("lightning.fabric.utilities.cloud_io", "lightning_fabric.utilities.cloud_io")
    hooks.install({module: {"_load": _with_saved_state} for module in modules})


def _with_saved_state(real: Any) -> Any:
    def load(path_or_url: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        from .checkpoints import background
        from .checkpoints.state import is_saved_state, load_state

        background.wait()
        if is_saved_state(path_or_url):
            return load_state(path_or_url, map_location)
        return real(path_or_url, map_location, *arguments, **options)

    return load
