"""Keeping a share for as long as another checkpoint is a difference from it.

That other checkpoint leaves a claim beside the share: a small file that says where its own share is.
"""

import errno
import glob
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import NamedTuple

from ..sealed import Folder
from ..view import hidden

_NAME = re.compile(r"\.(.+\.wpk)\.needed-by-[0-9a-f]{32}")
# A save that has not finished in this many seconds has crashed.
_LONGEST_SAVE = 24 * 3600


class Claim(NamedTuple):
    name: str
    share: str


def among(names: Iterable[str]) -> list[Claim]:
    return [Claim(name, found[1]) for name in names if (found := _NAME.fullmatch(name))]


@contextmanager
def claiming(base: Folder, base_share: str, folder: Folder, share: str) -> Iterator[None]:
    """The block writes `share` as a difference from `base_share`."""
    name = f".{base_share}.needed-by-{uuid.uuid4().hex}"
    if base.is_local and folder.is_local:
        own, other = (os.path.realpath(place.address("")) for place in (folder, base))
        where = {"path": os.path.relpath(os.path.join(own, share), other)}
    elif not base.is_local and not folder.is_local:
        where = {"address": folder.name, "share": share}
    else:
        where = {}
    try:
        base.write(name, json.dumps({**where, "started": time.time()}).encode())
    except OSError as error:
        # Who cannot write there cannot replace the base either.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        is_claimed = False
    else:
        is_claimed = True
    try:
        yield
    except BaseException:
        with suppress(OSError):
            base.delete(name)
        raise
    if is_claimed:
        base.write(name, json.dumps(where).encode())


def delete_unclaimed(
    folder: Folder, shares: set[str], names: list[str], delete: Callable[[set[str]], set[str]]
) -> None:
    """`names` lists the folder. `delete` returns the shares that it has deleted."""
    claims = [claim for claim in among(names) if claim.share in shares]
    left = set(shares)
    # One of these may hold the last claim on another.
    while unclaimed := left - {c.share for c in claims if c.share in left and _is_live(folder, c)}:
        deleted = delete(unclaimed)
        for claim in claims:
            if claim.share in deleted:
                folder.delete(claim.name)
        left -= unclaimed


def _is_live(folder: Folder, claim: Claim) -> bool:
    """In doubt, it is."""
    try:
        where = json.loads(folder.read(claim.name))
        if time.time() < where.get("started", 0) + _LONGEST_SAVE:
            return True
        if "path" in where:
            return _exists_nearby(os.path.realpath(folder.address("")), where["path"])
        # An address that a file names is asked about only in the bucket that the caller has named.
        if where["address"].split("/")[:3] == folder.name.split("/")[:3] and not folder.is_local:
            return Folder(where["address"]).exists(where["share"])
    except FileNotFoundError:
        return False
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return True


def _exists_nearby(folder: str, relative: str) -> bool:
    """A checkpoint that has been renamed still finds its base, so a folder on the way may have any name."""
    *folders, share = PurePath(relative).parts
    # A new checkpoint was written in a work folder, which has had another name since.
    patterns = [["*" if part.endswith(".partial") else glob.escape(part) for part in folders]]
    patterns += [
        [*patterns[0][:n], "*", *patterns[0][n + 1 :]] for n, p in enumerate(folders) if p != os.pardir
    ]
    with hidden():
        return any(
            glob.glob(os.path.join(*pattern, share), root_dir=folder, include_hidden=True)
            for pattern in patterns
        )
