"""Lightning's checkpoints, through `save_state` and `load_state`."""

import os
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..._core import Path, bad_argument, is_url, name_of
from ..lightning import serve_load_from_checkpoint
from . import background as saves
from .bases import Base, base_to_load_with
from .state import is_saved_state, load_state, remove_state, save_state


def _to_cpu(storage: Any, _location: str) -> Any:
    return storage


class PackedCheckpoints:
    """It has the methods of Lightning's `CheckpointIO`, of which each of Lightning's packages has its own.
    `earlier` is the one that it replaces, which still serves the checkpoints that are not ours."""

    def __init__(self, earlier: Any, base: Base, background: bool, threads: int) -> None:
        self._earlier, self._base, self._background, self._threads = earlier, base, background, threads
        self._last: Future[None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its trainer to start processes."""
        return vars(self) | {"_last": None}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise bad_argument(name_of(path), None, "storage_options have no meaning for a packed checkpoint")
        self.teardown()
        self._last = save_state(
            checkpoint, path, base=self._base, background=self._background, threads=self._threads
        )
        # A process that Lightning has spawned hands its weights to the parent in this file, as it exits.
        if os.path.basename(path) == ".temp.ckpt":
            self.teardown()

    def load_checkpoint(self, path: Path, map_location: Any = _to_cpu, **options: Any) -> Any:
        self.teardown()
        if not is_saved_state(path):
            return self._earlier.load_checkpoint(path, map_location, **options)
        base = self._base if is_url(path) else base_to_load_with(self._base)
        return load_state(path, map_location, base=base, threads=self._threads)

    def remove_checkpoint(self, path: Path) -> None:
        """Lightning removes an old checkpoint as soon as it has asked for a new one."""
        if self._last is None or self._last.done():
            self.teardown()
            self._remove(path, None)
        else:
            self._last = saves.start(partial(self._remove, path, self._last), name_of(path))

    def _remove(self, path: Path, save: Future[None] | None) -> None:
        if save is not None:
            # If the new checkpoint has failed, the old one stays.
            save.result()
        if is_saved_state(path) and not os.path.islink(path):
            remove_state(path)
        else:
            self._earlier.remove_checkpoint(path)

    def teardown(self) -> None:
        """Waits for the last save, and raises its failure."""
        last, self._last = self._last, None
        if last is not None:
            last.result()


def attach(trainer: Any, base: Base, background: bool, threads: int) -> None:
    strategy = trainer.strategy
    own_way = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy"}
    if own_way & {kind.__name__ for kind in type(strategy).__mro__}:
        cause = f"{type(strategy).__name__} writes its checkpoints itself, so they cannot be packed this way"
        raise bad_argument(None, None, cause)
    earlier = strategy.checkpoint_io
    if isinstance(earlier, PackedCheckpoints):
        earlier.teardown()
        earlier = earlier._earlier
    strategy.checkpoint_io = PackedCheckpoints(earlier, base, background, threads)
    serve_load_from_checkpoint()
