"""Which view is current, and which stored file serves each original name."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from ..._core import Checkpoint, Folder, Options, WeightpackError
from ..hooks import setting
from . import mirrors

ARCHIVE = ".wpk"
MANIFEST = ".weightpack-manifest"
_COMPRESSED = (".zst", ".lz4")
# Endings that make a folder worth asking the core about. It decides what the folder holds.
_SIGNS = (ARCHIVE, MANIFEST, *(f".safetensors{suffix}" for suffix in _COMPRESSED))
_HUB_SNAPSHOT = re.compile(r"[/\\]snapshots[/\\][0-9a-f]{40}([/\\]|$)")
# An archive of `save_state` or of a distributed checkpoint, whose index has this very name.
_SHARE = re.compile(r"(state|share)-[0-9a-f]{32}\.safetensors\.wpk")

# As many links as Linux follows.
_MAX_LINKS = 40

_real_lstat, _real_readlink = os.lstat, os.readlink


def is_there(path: str) -> bool:
    try:
        _real_lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _has_stored_form(path: str) -> bool:
    suffixes = (ARCHIVE, *_COMPRESSED) if path.endswith(".safetensors") else (ARCHIVE,)
    return any(is_there(path + suffix) for suffix in suffixes)


def stands_for_no_file(name: str, has_manifest: bool) -> bool:
    """Whether it is an archive that goes by its own name, as a checkpoint's share or `update.wpk` does."""
    if not name.endswith(ARCHIVE):
        return False
    extension = os.path.splitext(name.removesuffix(ARCHIVE))[1].lstrip(".0123456789")
    return _SHARE.fullmatch(name) is not None or not (extension or has_manifest)


def _stands_for_a_file(archive: str) -> bool:
    folder, name = os.path.split(archive)
    return name.endswith(ARCHIVE) and not stands_for_no_file(name, is_there(os.path.join(folder, MANIFEST)))


def has_archive(path: str) -> bool:
    return is_there(path + ARCHIVE) and _stands_for_a_file(path + ARCHIVE)


def _link_on_disk(path: str) -> str | None:
    try:
        return _real_readlink(path)
    except (OSError, ValueError):
        return None


def packed_link(path: str) -> str | None:
    """What a link said before packing made `best.pt -> 1.pt` into `best.pt.wpk -> 1.pt.wpk`. A link to an
    archive that goes by its own name, as a blob of the Hub's cache does, passes for the file itself."""
    target = _link_on_disk(path + ARCHIVE)
    if target is None or is_there(path) or not has_archive(path):
        return None
    is_to_original = _stands_for_a_file(os.path.join(os.path.dirname(path), target))
    return target.removesuffix(ARCHIVE) if is_to_original else None


def with_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    with hidden():
        return os.path.join(os.path.realpath(folder), name)


def chain(path: str) -> list[str]:
    """The path, and each name that it leads to through plain and packed links."""
    names = [path]
    while len(names) <= _MAX_LINKS and (target := _link_on_disk(path) or packed_link(path)):
        path = with_real_folder(os.path.join(os.path.dirname(path), target))
        names.append(path)
    return names


def followed(path: str) -> str:
    """The name that a file is served under. That is its own, unless it is a link that leads nowhere on the
    disk: a plain one to an original, or a packed one to a file that has become plain."""
    *links, end = chain(path)
    if not links:
        return path
    packed = [link for link in links if not is_there(link)]
    if is_there(end) or not _has_stored_form(end):
        return end if packed else path
    with hidden():
        return next((link for link in packed if os.path.exists(link + ARCHIVE)), end)


def as_path(argument: Any) -> str | None:
    """The path that a file function was given, unless that is a descriptor or a file object."""
    return os.fsdecode(argument) if isinstance(argument, str | bytes | os.PathLike) else None


class View:
    """A view for one load keeps the folders that it has opened, and so can tell whether they changed."""

    def __init__(self, *, is_one_load: bool, base: Checkpoint | None = None) -> None:
        self.is_one_load, self.base = is_one_load, base
        # The mark of any rounded weights that were served.
        self.lossy: str | None = None
        self._folders: dict[str, Folder] = {}
        self._real_paths: dict[str, str] = {}
        self._with_weights: set[str] = set()
        self._in_stores: dict[str, tuple[Folder, mirrors.Behind]] = {}
        self._failure: Exception | None = None

    def is_packed(self, path: str) -> bool:
        """Whether it names an original that is stored in another form, or leads to a file through a packed
        link. A plain copy may be there too."""
        given, path = path, followed(path)
        directory, name = os.path.split(path)
        if not name:
            return False
        if _has_stored_form(path):
            return name in self._names(directory)
        if path != given and is_there(path):
            return True
        # A file that was packed and is lost must fail when it is opened. Were it simply absent, the library
        # would turn to other weights in the folder.
        may_be_lost = is_there(os.path.join(directory, MANIFEST)) and not is_there(path)
        return may_be_lost and name in self._names(directory)

    def original(self, path: str) -> str:
        """A loader that is given an archive by its own name loads the file that the archive holds."""
        stem = path.removesuffix(ARCHIVE)
        return stem if stem != path and not self.is_packed(path) and self.is_packed(stem) else path

    def listing(self, directory: str, entries: list[str]) -> list[str]:
        """What a directory with these entries held before packing."""
        if not any(entry.endswith(_SIGNS) for entry in entries):
            return entries
        has_manifest = MANIFEST in entries
        as_themselves = {entry for entry in entries if stands_for_no_file(entry, has_manifest)}
        names = self._names(directory) - {entry.removesuffix(ARCHIVE) for entry in as_themselves}
        stored = {name + suffix for name in names for suffix in (ARCHIVE, *_COMPRESSED)} - names
        kept = [entry for entry in entries if entry != MANIFEST and entry not in stored]
        return kept + sorted(names.difference(entries))

    def stored_weights(self, path: str) -> str:
        """The file that serves a weight file's name. It fails if that is lost, or is one of two that
        differ."""
        directory, name = os.path.split(followed(path))
        return self._folder_of_weights(directory).stored(name)

    def checkpoint(self, path: str) -> Checkpoint:
        """The tensors of that file."""
        directory, name = os.path.split(followed(path))
        checkpoint = self._folder_of_weights(directory).checkpoint(name)
        if self.is_one_load and self.lossy is None:
            self.lossy = (checkpoint.metadata() or {}).get("weightpack.lossy")
        return checkpoint.with_options(Options(base=self.base))

    def note_configuration(self, path: str) -> None:
        """A configuration or an index must be of the same moment as the weights beside it."""
        if self.is_one_load and is_there(path):
            directory, name = os.path.split(path)
            try:
                self._folder(directory).stored(name)
            except (OSError, WeightpackError):
                # Not every such file is in a model's folder. If this one is, its weights fail in turn.
                return

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Remembers the first failure to serve a file."""
        try:
            yield
        except (OSError, WeightpackError) as error:
            if self.is_one_load and self._failure is None:
                self._failure = error
            raise

    def raise_first_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def check_unchanged(self) -> None:
        for _, behind in self._in_stores.values():
            behind.check_unchanged()
        for directory in self._with_weights & self._folders.keys():
            self._folders[directory].check_unchanged()
            # The library reads plain files by its own path, which may go through a link such as `latest`.
            if os.path.realpath(directory) != self._real_paths[directory]:
                raise OSError(
                    errno.EIO, "it was pointed at another folder while it was being read", directory
                )

    def _folder_of_weights(self, directory: str) -> Folder:
        if (behind := mirrors.behind(directory)) is not None:
            if not self.is_one_load:
                return Folder.open(behind.address)
            if behind.address not in self._in_stores:
                self._in_stores[behind.address] = Folder.open(behind.address), behind
            return self._in_stores[behind.address][0]
        if self.is_one_load:
            self._with_weights.add(os.path.abspath(directory))
        return self._folder(directory)

    def _names(self, directory: str) -> set[str]:
        names = set(self._folder(directory).names())
        if _HUB_SNAPSHOT.search(os.path.abspath(directory)):
            # It holds what has been fetched so far, and so an absent file is not a lost one.
            paths = {name: os.path.join(directory, name) for name in names}
            return {name for name, path in paths.items() if is_there(path) or _has_stored_form(path)}
        return names

    def _folder(self, directory: str) -> Folder:
        key = os.path.abspath(directory)
        if key in self._folders:
            return self._folders[key]
        # A snapshot grows during a load, and is all of one commit.
        if not self.is_one_load or _HUB_SNAPSHOT.search(key):
            return Folder.open(directory or os.curdir)
        with hidden():
            self._real_paths[key] = os.path.realpath(key)
        self._folders[key] = Folder.open(directory or os.curdir)
        return self._folders[key]


everywhere: View | None = None
# Where it is set, it overrides `everywhere`, even with `None`.
in_this_thread: ContextVar[View | None] = ContextVar("weightpack.view")


def current() -> View | None:
    return in_this_thread.get(everywhere)


def hidden() -> AbstractContextManager[None]:
    """This thread sees files as they are on the disk."""
    return setting(in_this_thread, None)
