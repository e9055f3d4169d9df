"""What a checkpoint's shares are differences from: shares of an earlier checkpoint, or a model."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from ..._core import Checkpoint, Options, Path, bad_argument, is_url, open_base, open_checkpoint
from .shares import Kind, Shares

Base: TypeAlias = Path | Sequence[Path] | None
# In a share's metadata, the name of the share that it is a difference from.
BASE_SHARE = "weightpack.base_share"


def paths_of(base: Base) -> list[str]:
    paths = [] if base is None else [base] if isinstance(base, str | os.PathLike) else base
    if not isinstance(paths, list | tuple) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise bad_argument(None, None, f"a base is a path or an address, or a list of them, not {type(base)}")
    return [fixed(path) for path in paths]


def fixed(path: Path) -> str:
    """It names the same place after the process has changed its directory."""
    return os.fsdecode(path) if is_url(path) else os.path.abspath(os.fsdecode(path))


def base_to_load_with(base: Base) -> Base:
    """A trainer may resume from a checkpoint that has another base than the one that it now saves with. A
    local one is found by itself."""
    paths = paths_of(base)
    return paths if any(is_url(path) for path in paths) else None


class Bases:
    """A checkpoint's base and then, for those that cannot be found by a relative path, the bases of that."""

    def __init__(self, base: Base, kind: Kind) -> None:
        self.checkpoints: list[Shares] = []
        self.models: list[str] = []
        for path in paths_of(base):
            shares = Shares(path, kind)
            if not self.models and _holds_shares(shares):
                self.checkpoints.append(shares)
            else:
                self.models.append(path)

    def shares_by_tensor(self) -> dict[str, str]:
        """Where the nearest base has each tensor, if it is a checkpoint."""
        if not self.checkpoints:
            return {}
        nearest = self.checkpoints[0]
        shares = sorted(nearest.published())
        return {
            name: share for share in shares for name in Checkpoint.open(nearest.address_of(share)).names()
        }

    def chain_below(self, folder: Shares, share: str) -> list[str]:
        """The addresses of the bases that a share needs, nearest first, as far as they were given."""
        chain: list[str] = []
        while self.checkpoints:
            below = (Checkpoint.open(folder.address_of(share)).metadata() or {}).get(BASE_SHARE)
            if below is None:
                break
            is_named_well = folder.kind.share.fullmatch(below)
            holder = next(
                (
                    place
                    for place in self.checkpoints
                    if is_named_well and place.exists(place.stored_name(below))
                ),
                None,
            )
            if holder is None or holder.address_of(below) in chain:
                # The load looks for the rest by their relative paths, and names a link that it lacks.
                return chain
            folder, share = holder, below
            chain.append(folder.address_of(share))
        return chain + self.models

    def open(self, folder: Shares, share: str, threads: int = 0) -> Checkpoint:
        base = open_chain(self.chain_below(folder, share))
        return open_checkpoint(folder.address_of(share), base, threads)


def open_chain(chain: list[str]) -> Any:
    """The first, as a base that has the rest as its own."""
    base: Any = None
    for address in reversed(chain):
        link: Any = open_base(address)
        base = link if base is None else link.with_options(Options(base=base))
    return base


def _holds_shares(shares: Shares) -> bool:
    if not shares.can_be_listed:
        return False
    try:
        return any(
            shares.kind.share.fullmatch(name) or name == shares.kind.index_name for name in shares.names()
        )
    except NotADirectoryError:
        return False
