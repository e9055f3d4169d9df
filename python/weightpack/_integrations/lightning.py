"""Lightning's `load_from_checkpoint`, which reads a checkpoint with no trainer to ask."""

from typing import Any

from . import hooks

_MODULES = ("lightning.fabric.utilities.cloud_io", "lightning_fabric.utilities.cloud_io")


def _with_saved_state(real: Any) -> Any:
    def load(path_or_url: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        from .checkpoints import background
        from .checkpoints.state import is_saved_state, load_state

        background.wait()
        if is_saved_state(path_or_url):
            return load_state(path_or_url, map_location)
        return real(path_or_url, map_location, *arguments, **options)

    return load


# It imports neither Lightning nor PyTorch.
serve_load_from_checkpoint = hooks.once({module: {"_load": _with_saved_state} for module in _MODULES})
