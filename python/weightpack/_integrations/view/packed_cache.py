"""What the Hub's client sees of a cache that `weightpack cache compress` has packed.

It is shown the originals of the archives that packing made, and so downloads none of them again. Archives
that are a repository's own files it sees as they are.
"""

import os
import re
from contextlib import AbstractContextManager
from typing import Any

from ..hooks import setting
from . import state
from .state import ARCHIVE, View, current, hidden

_IN_SNAPSHOT = re.compile(r"(.*[/\\]models--[^/\\]+[/\\])snapshots([/\\].+)")
_BLOB = re.compile(r".*[/\\]models--[^/\\]+[/\\]blobs[/\\][^/\\]+")


def _was_packed_here(path: str) -> bool:
    """A repository's own archive links to a blob with a plain name or, without links, has no mark."""
    archive = path + ARCHIVE
    with hidden():
        if not os.path.isfile(archive):
            return False
        if (found := _IN_SNAPSHOT.fullmatch(path)) is None:
            return _BLOB.fullmatch(path) is not None
        if os.path.islink(archive):
            return os.readlink(archive).endswith(ARCHIVE)
        return os.path.exists(f"{found[1]}.weightpack{found[2]}")


class _ClientView(View):
    def is_packed(self, path: str) -> bool:
        return _was_packed_here(path)

    def listing(self, directory: str, entries: list[str]) -> list[str]:
        return entries


_VIEW = _ClientView(is_one_load=False)


def is_inside_client() -> bool:
    return current() is _VIEW


def shown_to_client() -> AbstractContextManager[None]:
    return setting(state.in_this_thread, _VIEW)


def link_either_form(real: Any) -> Any:
    """A new revision that keeps a file of an older one is linked to the blob in the form that it has."""

    def _create_symlink(src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
        if not is_inside_client():
            return real(src, dst, *arguments, **options)
        with hidden():
            if not os.path.exists(src) and _was_packed_here(os.fspath(src)):
                return real(os.fspath(src) + ARCHIVE, os.fspath(dst) + ARCHIVE)
            return real(src, dst, *arguments, **options)

    return _create_symlink
