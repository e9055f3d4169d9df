"""A checkpoint's folder: its tensors in several archives, called shares, and an index that names them.

No share's name is used twice, and the index is written last. So a save that fails leaves the one before it
whole.
"""

import json
import re
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from ..._core import FormatError, Path, WeightpackError, check_removable
from ..sealed import Folder, sealed
from ..view.state import MANIFEST
from . import claims
from .locking import SaveInProgress


class Kind(NamedTuple):
    """Checkpoints of both kinds may lie in one folder, since no file of one has a name of the other."""

    index_name: str
    prefix: str

    @property
    def share(self) -> re.Pattern[str]:
        return re.compile(self.prefix + r"-[0-9a-f]{32}\.safetensors\.wpk")


# Its index is a line of JSON that lists the shares, and then what `nesting` makes of the state.
STATE = Kind("weightpack.state", "state")
# Its index is PyTorch's metadata, pickled. PyTorch's own name for it would make its reader fail obscurely.
DISTRIBUTED = Kind("weightpack.metadata", "share")


class Shares(Folder):
    def __init__(self, path: Path, kind: Kind) -> None:
        super().__init__(path)
        self.kind = kind

    @property
    def can_be_listed(self) -> bool:
        """No checkpoint is looked for on the Hub or a web server."""
        return self.is_local or not self.name.startswith(("hf://", "http://", "https://"))

    def new_name(self) -> str:
        return f"{self.kind.prefix}-{uuid.uuid4().hex}.safetensors.wpk"

    def stored_name(self, share: str) -> str:
        """`decompress` leaves a share as the plain file that it stands for."""
        return _plain(share) if not self.exists(share) and self.exists(_plain(share)) else share

    def address_of(self, share: str) -> str:
        return self.address(self.stored_name(share))

    def _delete_shares(self, shares: set[str]) -> set[str]:
        """Returns those that it has deleted. `save_file` and `compress` leave no claim on their base, so the
        archives around a local share are asked too."""
        if not self._are_removable(shares):
            shares = {share for share in shares if self._are_removable({share})}
        for share in shares:
            self.delete(share)
            self.delete(_plain(share))
        return shares

    def _are_removable(self, shares: set[str]) -> bool:
        try:
            if self.is_local:
                check_removable(self.address(name) for share in shares for name in (share, _plain(share)))
        except WeightpackError:
            return False
        return True

    def published(self) -> set[str]:
        """The shares of the checkpoint that is here. Nothing is unpickled, since the index may have classes
        of the user's. A pickle holds each string as it is."""
        index = self.read_sealed(self.kind.index_name)
        listing = index.partition(b"\n")[0] if self.kind == STATE else index
        return set(self.kind.share.findall(listing.decode("latin-1")))

    def publish(self, index: bytes, shares: Iterable[str], save: SaveInProgress | None) -> None:
        """Makes these shares the checkpoint, and removes those of earlier ones."""
        ours = set(shares)
        for name in ours:
            if not self.exists(name):
                raise FormatError._about(self.describe(name), None, "this part of the new checkpoint is gone")
        # The save that published these has finished, so no one will publish them again.
        replaced = self._published_if_whole() or set()
        self.write(self.kind.index_name, sealed(index))
        self._sweep(replaced - ours, save)

    def withdraw(self) -> None:
        """Removes the checkpoint, but for the shares that are another's base."""
        replaced = self._published_if_whole() or set()
        self.delete(self.kind.index_name)
        self._sweep(replaced, None)

    def _published_if_whole(self) -> set[str] | None:
        try:
            return self.published()
        except (FileNotFoundError, FormatError):
            return None

    def _sweep(self, finished: set[str], save: SaveInProgress | None) -> None:
        # One that `compress` has left describes an earlier checkpoint. The index stands in for it.
        self.delete(MANIFEST)
        with ExitStack() as stack:
            is_alone = save is not None and stack.enter_context(save.finish())
            current = self._published_if_whole()
            names = list(self.names())
            # Only a finished share can have been claimed. Any other may be of a save that is running.
            unused = finished | {claim.share for claim in claims.among(names)}
            if is_alone and current is not None:
                unused |= set(names)
            ours = {name for name in unused if self.kind.share.fullmatch(name)}
            claims.delete_unclaimed(self, ours - (current or set()), names, self._delete_shares)


def _plain(share: str) -> str:
    return share.removesuffix(".wpk")


def state_index(shares: list[str], outline: bytes) -> bytes:
    return json.dumps({"version": 1, "shares": shares}).encode() + b"\n" + outline
