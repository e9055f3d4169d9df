"""The checkpoints of transformers' `Trainer`.

The Trainer runs its own code to save and to resume, and we take over only the large files. Each of the
model's becomes an archive of the same name, so the folder is an ordinary packed model. The optimizer's state
becomes a folder of `save_state`.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ..._core import bad_argument, check_removable, is_url, warn
from ...torch import save_file
from .. import hooks
from ..threads import in_parallel
from ..transformers import optimizer_file
from ..view import hidden, showing
from . import background as saves
from .bases import Base, base_to_load_with, open_chain, paths_of
from .snapshot import Snapshot
from .state import is_saved_state, load_state, prepare

_OPTIMIZER_FOLDER = "optimizer"
_FILES_AT_ONCE = 8


class _Save:
    """The files of one checkpoint that are still to be written. Until they are, its folder has a name that
    the Trainer does not resume from."""

    def __init__(self, folder: Path, bases: list[str], copies: bool, threads: int) -> None:
        self.folder = folder
        self.work = folder.with_name(f"tmp-{folder.name}")
        self.jobs: list[Callable[[], object]] = []
        self._bases, self._copies, self._threads = bases, copies, threads

    def set_aside(self) -> None:
        """Gives the folder that name, and removes those that earlier saves have left."""
        with hidden():
            for abandoned in self.folder.parent.glob("tmp-checkpoint-*"):
                shutil.rmtree(abandoned)
            self.folder.rename(self.work)

    def relative(self, path: Any) -> Path | None:
        if isinstance(path, str | os.PathLike) and (full := Path(os.path.abspath(path))).is_relative_to(
            self.folder
        ):
            return full.relative_to(self.folder)
        return None

    def add_weights(self, tensors: dict[str, torch.Tensor], name: Path, metadata: Any) -> None:
        snapshot = Snapshot(list(tensors.values())) if self._copies else None
        if snapshot is not None:
            snapshot.release()
        tensors = dict(zip(tensors, snapshot.tensors if snapshot else tensors.values(), strict=True))
        # An adapter's file has no counterpart in a base that is a whole model.
        is_model = name.name.startswith("model")
        bases = self._bases if is_model else [p for base in self._bases if (p := _packed_file(base, name))]

        def write() -> None:
            if snapshot is not None:
                snapshot.wait()
            path = self.work / f"{name}.wpk"
            save_file(tensors, path, metadata, base=open_chain(bases), threads=self._threads)

        self.jobs.append(write)

    def add_optimizer(self, state: Any) -> None:
        path, bases = self.work / _OPTIMIZER_FOLDER, _optimizers_in(self._bases)
        self.jobs.append(prepare(state, path, bases, self._threads, copies=self._copies))
        (self.folder / optimizer_file.NAME).write_bytes(optimizer_file.STAND_IN)


def _packed_file(folder: str, name: Path) -> str | None:
    with hidden():
        return next((str(p) for p in (Path(folder, f"{name}.wpk"), Path(folder, name)) if p.is_file()), None)


def _optimizers_in(bases: list[str]) -> list[str]:
    return [path for base in bases if is_saved_state(path := f"{base.rstrip('/')}/{_OPTIMIZER_FOLDER}")]


_saving: ContextVar[_Save | None] = ContextVar("saving", default=None)
_loading: ContextVar[Callable[[Path, Any], Any] | None] = ContextVar("loading", default=None)


@cache
def _install_hooks() -> None:
    """They act only in a thread that is saving or resuming."""

    def save_weights(real: Any) -> Any:
        def call(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> Any:
            if (save := _saving.get()) and (name := save.relative(filename)):
                return save.add_weights(tensors, name, metadata)
            return real(tensors, filename, metadata, **options)

        return call

    def save_optimizer(real: Any) -> Any:
        def call(obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
            if (save := _saving.get()) and save.relative(f) == Path(optimizer_file.NAME):
                return save.add_optimizer(obj)
            return real(obj, f, *arguments, **options)

        return call

    def load_optimizer(real: Any) -> Any:
        def call(f: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
            if (load := _loading.get()) and isinstance(f, str) and optimizer_file.is_stand_in(Path(f)):
                return load(Path(f).with_name(_OPTIMIZER_FOLDER), map_location)
            return real(f, map_location, *arguments, **options)

        return call

    hooks.install(
        {
            "safetensors.torch": {"save_file": save_weights},
            "torch": {"save": save_optimizer, "load": load_optimizer},
        }
    )


class _PackedCheckpoints:
    """Each of its public methods stands in for one of a trainer's, which it gets as `real`."""

    def __init__(self, trainer: Any, base: Base, background: bool, threads: int) -> None:
        self._trainer, self._bases = trainer, paths_of(base)
        self._background, self._threads = background, threads
        self._last: Future[None] | None = None

    def _wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def save(self, real: Any, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        self._wait()
        trainer, settings = self._trainer, self._trainer.args
        run = Path(os.path.abspath(trainer._get_output_dir(trial=trial)))
        folder = run / f"checkpoint-{trainer.state.global_step}"
        if any(os.path.realpath(base) == os.path.realpath(folder) for base in self._bases):
            raise bad_argument(str(folder), None, "it is the base, which must be kept")
        # A resumed run may save at a step again. The files are then replaced under another folder's name.
        with hidden():
            check_removable([*folder.glob("*.safetensors"), *folder.glob("*.safetensors.wpk")])
        save = _Save(folder, self._bases, self._background, self._threads)
        is_new = not folder.exists()
        # Each rank looks for the last checkpoint's folder, to see whether that is the best.
        trainer.accelerator.wait_for_everyone()
        # An older checkpoint may go only when this one is complete.
        limit, settings.save_total_limit = settings.save_total_limit, None
        token = _saving.set(save if settings.should_save else None)
        try:
            with hidden():
                real(model, trial, *arguments, **options)
        except BaseException:
            # It has no weights, and the Trainer would resume from it.
            if is_new and settings.should_save:
                with suppress(OSError):
                    save.set_aside()
            raise
        finally:
            _saving.reset(token)
            settings.save_total_limit = limit
        # Each rank writes its own random state there.
        trainer.accelerator.wait_for_everyone()
        if settings.should_save:
            self._finish(save, run)

    def _finish(self, save: _Save, run: Path) -> None:
        from transformers.trainer_utils import rotate_checkpoints

        settings, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        best = best and os.path.abspath(best)
        with hidden():
            # It was written while the limit was lifted.
            if (save.folder / "training_args.bin").exists():
                torch.save(settings, save.folder / "training_args.bin")
        save.set_aside()

        def write() -> None:
            with hidden():
                in_parallel(save.jobs, _FILES_AT_ONCE)
                # These are of an earlier save at this step, with other weights.
                for archive in save.work.rglob("*.safetensors.wpk"):
                    archive.with_suffix("").unlink(missing_ok=True)
                save.work.rename(save.folder)
                rotate_checkpoints(str(run), settings.save_total_limit, best, use_mtime=True)

        if self._background:
            self._last = saves.start(write, str(save.folder))
        else:
            write()

    def after_saves(self, real: Any, *arguments: Any, **options: Any) -> Any:
        self._wait()
        self._trainer.accelerator.wait_for_everyone()
        return real(*arguments, **options)

    def train(self, real: Any, *arguments: Any, **options: Any) -> Any:
        self._wait()
        try:
            return real(*arguments, **options)
        finally:
            self._wait()

    def load(self, real: Any, *arguments: Any, **options: Any) -> Any:
        with self._resuming():
            return real(*arguments, **options)

    @contextmanager
    def _resuming(self) -> Iterator[None]:
        bases = paths_of(base_to_load_with(self._bases))

        def load_optimizer(folder: Path, map_location: Any) -> Any:
            return load_state(folder, map_location, base=_optimizers_in(bases), threads=self._threads)

        token = _loading.set(load_optimizer)
        try:
            with showing(open_chain(bases)):
                yield
        finally:
            _loading.reset(token)


def attach(trainer: Any, base: Base, background: bool, threads: int) -> None:
    settings = trainer.args
    if settings.push_to_hub and settings.hub_strategy != "end":
        cause = 'the Trainer cannot push packed checkpoints to the Hub; set hub_strategy="end"'
        raise bad_argument(None, None, cause)
    run = Path(os.path.realpath(settings.output_dir))
    for path in paths_of(base):
        if settings.save_total_limit and not is_url(path) and Path(os.path.realpath(path)).parent == run:
            raise bad_argument(
                path, None, "save_total_limit would remove this base; move it out of output_dir"
            )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        cause = (
            "DeepSpeed and FSDP write their own checkpoints, so only the model's safetensors will be packed"
        )
        warn(None, None, cause)
    checkpoints = _PackedCheckpoints(trainer, base, background, threads)
    methods = {
        "train": checkpoints.train,
        "_save_checkpoint": checkpoints.save,
        "_finalize_training": checkpoints.after_saves,
        "_load_from_checkpoint": checkpoints.load,
        "_load_optimizer_and_scheduler": checkpoints.load,
        "_load_best_model": checkpoints.load,
    }
    if lacking := [name for name in methods if not hasattr(type(trainer), name)]:
        raise bad_argument(None, None, f"this version of transformers has no Trainer.{lacking[0]}; update it")
    _install_hooks()
    for name, method in methods.items():
        setattr(trainer, name, partial(method, getattr(type(trainer), name).__get__(trainer)))
