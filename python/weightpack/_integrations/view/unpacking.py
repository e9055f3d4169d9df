"""Putting a plain file or link in the place of a packed one."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..._core import WeightpackError, check_removable, unlist, warn
from .state import ARCHIVE, MANIFEST, chain, hidden, is_there, packed_link, with_real_folder


def _create_like(path: str, like: os.stat_result) -> None:
    """An empty file with the other's mode and, where the system allows, its owner and group."""
    with hidden():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        if hasattr(os, "chown"):
            for owner, group in (-1, like.st_gid), (like.st_uid, -1):
                with suppress(OSError):
                    os.chown(path, owner, group)
        # Another group must not gain the rights of the one that could not be kept.
        lost = 0 if os.stat(path).st_gid == like.st_gid else stat.S_IRWXG & ~(like.st_mode << 3)
        # Some file systems have no modes.
        with suppress(OSError):
            os.chmod(path, like.st_mode & 0o777 & ~lost)


@contextmanager
def work_file(beside: str, like: os.stat_result) -> Iterator[str]:
    """A file for the block to fill and rename. No command takes one that a kill has left for content."""
    work = os.path.join(os.path.dirname(beside), f".weightpack-{uuid.uuid4().hex}.partial")
    try:
        _create_like(work, like)
        yield work
    finally:
        with suppress(FileNotFoundError):
            os.remove(work)


@contextmanager
def plain_copy(original: str, beside: str) -> Iterator[str]:
    """A work file that holds the original, with its mode and dates."""
    found = os.stat(original)
    with work_file(beside, found) as work:
        mode = stat.S_IMODE(os.stat(work).st_mode)
        if not mode & stat.S_IWUSR:
            os.chmod(work, mode | stat.S_IWUSR)
        shutil.copyfile(original, work)
        with open(work, "ab") as file:
            os.fsync(file.fileno())
        with suppress(OSError):
            os.utime(work, ns=(found.st_atime_ns, found.st_mtime_ns))
            os.chmod(work, mode)
        yield work


def _make_plain(path: str, keeps_content: bool) -> None:
    if (target := packed_link(path)) is not None:
        with hidden():
            os.symlink(target, path)
    elif keeps_content:
        with plain_copy(path, path) as work, hidden():
            os.replace(work, path)
    else:
        _create_like(path, os.stat(path))


@contextmanager
def made_plain(names: list[str], keeps_content: bool) -> Iterator[None]:
    """The block finds these originals and packed links on the disk, so the system does to them what it would
    have done before packing. If it fails, they stay packed."""
    made = []
    try:
        for name in names:
            # Each rank of a job may do the same.
            with suppress(FileExistsError):
                _make_plain(name, keeps_content)
                made.append(name)
        yield
    except BaseException:
        for name in made:
            with hidden(), suppress(OSError):
                if is_there(name + ARCHIVE):
                    os.remove(name)
        raise
    if names:
        retire(names)


def retire(names: list[str]) -> None:
    """Removes the archives of files that have been replaced or removed, unless another needs them. The packed
    links that lead to them become plain."""
    links = _packed_links_to(names)
    with hidden():
        for link, target in links.items():
            # One in a folder that cannot be changed stays packed.
            with suppress(OSError):
                os.symlink(target, link)
        stored = [name + ARCHIVE for name in (*filter(is_there, links), *names)]
        try:
            check_removable(stored)
        except WeightpackError as refusal:
            cause = f"it has been written, and will not load until its archive has gone: {refusal}"
            warn(names[-1], None, cause)
            return
        unlist(stored)
        for file in stored:
            with suppress(FileNotFoundError):
                os.remove(file)


def check_may_retire(names: list[str]) -> None:
    check_removable(name + ARCHIVE for name in (*_packed_links_to(names), *names))


def _packed_links_to(names: list[str]) -> dict[str, str]:
    """Those in the same packed folder, each with what it says. The view still follows any other."""
    wanted = set(map(with_real_folder, names))
    return {
        link: target
        for root in {_outermost(os.path.dirname(name)) for name in wanted}
        for link in _links_in(root)
        if link not in wanted and (target := packed_link(link)) and not wanted.isdisjoint(chain(link))
    }


def _has_manifest(folder: str) -> bool:
    return is_there(os.path.join(folder, MANIFEST))


def _outermost(folder: str) -> str:
    """Of the packed folders around this one, whose path is absolute."""
    outer = os.path.dirname(folder)
    return _outermost(outer) if outer != folder and _has_manifest(outer) else folder


def _links_in(folder: str) -> Iterator[str]:
    """The original names of the links to archives, here and in the packed folders below."""
    try:
        with hidden(), os.scandir(folder) as found:
            entries = list(found)
    except OSError:
        return
    for entry in entries:
        if entry.is_symlink():
            if entry.name.endswith(ARCHIVE):
                yield entry.path.removesuffix(ARCHIVE)
        elif entry.is_dir() and _has_manifest(entry.path):
            yield from _links_in(entry.path)
