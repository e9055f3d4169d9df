"""`save_state` and `load_state`."""

import errno
import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path as LocalPath
from typing import IO, Any

import torch

from ..._core import (
    FormatError,
    OpenCheckpoint,
    Path,
    TooNewError,
    bad_argument,
    check_removable,
    is_url,
    name_of,
    refuse_mistyped_url,
    signals_deferred,
    sync_folder,
)
from ..threads import cores, in_parallel
from ..view import hidden
from . import background as saves
from .bases import Base, Bases, fixed, paths_of
from .locking import LOCK, SaveInProgress
from .nesting import MapLocation, Outline, restore
from .shares import STATE, Shares, state_index
from .snapshot import Snapshot
from .unpickling import Refused, load_restricted
from .writing import write_shares


def save_state(
    state: Any, path: Path, *, base: Base = None, background: bool = False, threads: int = 0
) -> Future[None]:
    """Stands in for `torch.save`, for any nesting of tensors and plain values. `path` becomes a folder of
    archives, which are written at once, or is a prefix in an object store. Whatever was saved there before
    stays whole until the new state is complete.

    `base` is state that was saved earlier, or a model; only the differences from it are stored. With
    `background`, the call returns once the state has been copied, and the result says when it has been
    written. Each save and load first waits for the one that is in the background.
    """
    if not isinstance(path, str | os.PathLike):
        raise bad_argument(
            name_of(path), None, "state is saved as a folder, so a path or an address is needed"
        )
    saves.wait()
    write = prepare(state, path, base, threads, copies=background)
    if background:
        return saves.start(write, name_of(path))
    write()
    done: Future[None] = Future()
    done.set_result(None)
    return done


def prepare(state: Any, path: Path, base: Base, threads: int, *, copies: bool) -> Callable[[], None]:
    """Returns the work of saving. With `copies`, the state may change before that is done."""
    if not os.fsdecode(path):
        raise bad_argument(None, None, "the path to save to is empty")
    target, base_paths = fixed(path), paths_of(base)
    outline = Outline(state, name_of(path))
    snapshot = Snapshot(list(outline.tensors.values())) if copies else None
    try:
        outline_bytes = outline.to_bytes()
    finally:
        if snapshot is not None:
            snapshot.release()
    tensors = (
        outline.tensors if snapshot is None else dict(zip(outline.tensors, snapshot.tensors, strict=True))
    )

    def write() -> None:
        if snapshot is not None:
            snapshot.wait()
        bases = Bases(base_paths, STATE)
        with hidden(), _folder_for(target, bases) as (folder, save):
            shares = sorted(set(write_shares(folder, tensors, bases, threads).values()))
            folder.publish(state_index(shares, outline_bytes), shares, save)

    return write


@contextmanager
def _folder_for(path: str, bases: Bases) -> Iterator[tuple[Shares, SaveInProgress | None]]:
    """A new local folder gets its name only when it is complete, since trainers resume from the newest."""
    if is_url(path):
        yield Shares(path, STATE), None
        return
    target = LocalPath(os.path.realpath(path))
    if target.is_dir():
        yield Shares(target, STATE), SaveInProgress(target)
        return
    if target.exists() and not target.is_file():
        raise bad_argument(path, None, "it exists, and is neither a folder nor a regular file")
    if any(os.path.realpath(model) == str(target) for model in bases.models):
        raise bad_argument(path, None, "it is the base, which must be kept")
    # Some network file systems keep their locks on each machine.
    prefix = f".weightpack-state-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
    _remove_abandoned(target.parent, prefix)
    work = target.with_name(f"{prefix}{uuid.uuid4().hex}.partial")
    Shares(work, STATE).make()
    save = SaveInProgress(work)
    try:
        yield Shares(work, STATE), None
        try:
            with _replacing_file(target):
                work.rename(target)
        except OSError:
            # If another save has just made the folder, it counts as the later of the two.
            if not (target / STATE.index_name).exists():
                raise
        # The new name must reach the disk before an older checkpoint is removed.
        sync_folder(target.parent)
    finally:
        save.close()
        shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _replacing_file(target: LocalPath) -> Iterator[None]:
    """A folder cannot be renamed over a file. So that steps aside for the block, and returns if it fails."""
    if not target.is_file():
        yield
        return
    check_removable([target])
    aside = target.with_name(f".weightpack-replaced-{uuid.uuid4().hex}")
    with signals_deferred():
        try:
            # Another save may have taken it.
            with suppress(FileNotFoundError):
                target.rename(aside)
            yield
        finally:
            if target.exists():
                aside.unlink(missing_ok=True)
            elif aside.exists():
                aside.rename(target)


def _remove_abandoned(parent: LocalPath, prefix: str) -> None:
    for work in parent.glob(f"{prefix}*.partial"):
        with suppress(OSError):
            # A save takes its lock before it writes anything else.
            if any(file.name != LOCK for file in work.iterdir()):
                with SaveInProgress(work).finish() as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(work)


def load_state(
    path: Path | IO[bytes], map_location: MapLocation = None, *, base: Base = None, threads: int = 0
) -> Any:
    """Stands in for `torch.load`, and runs no code from the checkpoint. It reads what `save_state` has
    written, and local files of `torch.save`. Tensors return to their devices, unless `map_location` says
    otherwise.

    A local base is found by the relative path that was recorded. Any other must be given as `base`: for a
    chain, as a list with the nearest first.
    """
    saves.wait()
    if not isinstance(path, str | os.PathLike) or (not is_url(path) and os.path.isfile(path)):
        try:
            return load_restricted(path, map_location)
        except Refused as cause:
            raise FormatError._about(name_of(path), None, cause) from None
    folder, bases = Shares(path, STATE), Bases(base, STATE)
    if folder.is_local:
        refuse_mistyped_url(path)
    shares, outline = _read_index(folder)
    load = partial(_load_tensors, folder, shares, bases, threads)
    return restore(outline, folder.describe(STATE.index_name), map_location, load)


def _read_index(folder: Shares) -> tuple[list[str], bytes]:
    try:
        line, _, outline = folder.read_sealed(STATE.index_name).partition(b"\n")
    except FileNotFoundError:
        cause = f"no state has been saved here, or its save did not finish: there is no {STATE.index_name}"
        raise FileNotFoundError(errno.ENOENT, cause, folder.name) from None
    file = folder.describe(STATE.index_name)
    try:
        listing = json.loads(line)
        if listing["version"] > 1:
            raise TooNewError._about(file, None, "a later version of weightpack wrote it")
        # Any other name could lead out of the folder.
        if all(STATE.share.fullmatch(name) for name in listing["shares"]):
            return listing["shares"], outline
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise FormatError._about(file, None, "it does not describe saved state")


def _load_tensors(
    folder: Shares, shares: list[str], bases: Bases, threads: int, devices: dict[str, Any]
) -> dict[str, torch.Tensor]:
    # Local shares are read in turn, each by all threads. A store's are opened at once, to hide its delay.
    opening = [partial(bases.open, folder, share, threads) for share in shares]
    tensors: dict[str, torch.Tensor] = {}
    for share, checkpoint in zip(
        shares, in_parallel(opening, 1 if folder.is_local else cores()), strict=True
    ):
        with OpenCheckpoint(folder.describe(share), checkpoint, "pt", devices.__getitem__) as file:
            tensors |= file.get_tensors(name for name in file.offset_keys() if name in devices)
    if missing := devices.keys() - tensors.keys():
        raise FormatError._about(folder.name, min(missing), "none of the archives has it")
    return tensors


def is_saved_state(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    folder = Shares(path, STATE)
    return folder.can_be_listed and folder.exists(STATE.index_name)


def remove_state(path: Path) -> None:
    """It leaves what another checkpoint needs as its base, and any file that is not ours."""
    folder = Shares(path, STATE)
    folder.withdraw()
    if folder.is_local and set(folder.names()) <= {LOCK}:
        folder.delete(LOCK)
        with suppress(OSError):
            os.rmdir(path)
