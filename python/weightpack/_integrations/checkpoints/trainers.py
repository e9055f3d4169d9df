"""`pack_checkpoints`."""

from typing import Any

from ..._core import bad_argument
from .bases import Base


def pack_checkpoints(trainer: Any, *, base: Base = None, background: bool = False, threads: int = 0) -> None:
    """From now on this `Trainer`, of transformers or of Lightning, saves its checkpoints packed, and resumes
    from packed and plain ones. The options are those of `save_state`."""
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    if "transformers" in packages and hasattr(trainer, "args"):
        from .transformers import attach
    elif packages & {"lightning", "pytorch_lightning"} and hasattr(trainer, "strategy"):
        from .lightning import attach
    else:
        raise bad_argument(
            None, None, f"a {type(trainer).__name__} is no Trainer of transformers or Lightning"
        )
    attach(trainer, base, background, threads)
