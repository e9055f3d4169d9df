"""A local folder that stands for a model in an object store, since other libraries take only folders.

It has a copy of each small file, and an empty archive in place of each of the others. A view serves those
from the store, so weights never touch the disk.
"""

import errno
import hashlib
import json
import os
import posixpath
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..._core import Place, Prefix, bad_argument, is_url, name_of

_STORED_FORMS = (".wpk", ".zst", ".lz4")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", *_STORED_FORMS)
_REPLACING = ".weightpack-replacing"
# A change to one of these could change the model. A growing log cannot.
_DECISIVE = (*_WEIGHTS, ".json", ".weightpack-manifest", _REPLACING)
_MAX_COPIED_FILE, _MAX_COPIED, _MAX_FILES = 64 << 20, 2 << 30, 20_000


def is_in_store(name: object) -> bool:
    return isinstance(name, str) and is_url(name) and name_of(name).startswith(("s3:", "gs:", "az:"))


def _root() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(cache), "weightpack", "stores")


class Behind(NamedTuple):
    """The folder in a store that a local one stands for, and the versions of the files directly in it."""

    address: str
    versions: dict[str, str]

    def check_unchanged(self) -> None:
        """The weights must be of the same moment as the configuration, which was copied earlier."""
        now = {name: version for name, _, version in Prefix(self.address).tree() if "/" not in name}
        _check_same(self.address, self.versions, now)


def _check_same(address: str, then: dict[str, str], now: dict[str, str]) -> None:
    for name in sorted(then.keys() | now.keys()):
        if name.endswith(_DECISIVE) and then.get(name) != now.get(name):
            raise OSError(errno.EIO, "it changed while its folder was being read", f"{address}/{name}")


def behind(directory: str) -> Behind | None:
    """There is none unless the directory is in a mirror."""
    path, root = Path(os.path.abspath(directory)), _root()
    if root not in path.parents:
        return None
    mirror, *parts = path.relative_to(root).parts
    with open(root / f"{mirror}.record", encoding="utf-8") as file:
        record = json.load(file)
    folder = "/".join(parts)
    versions = {
        posixpath.basename(name): version
        for name, version in record["versions"].items()
        if posixpath.dirname(name) == folder
    }
    return Behind("/".join([record["address"], *parts]), versions)


def mirror_of(address: str) -> str:
    """The local folder for what the address holds now. Each state of it has a folder of its own."""
    address = name_of(address).rstrip("/")
    prefix = Prefix(address)
    listed = prefix.tree()
    versions = {name: version for name, _, version in listed}
    copied = {
        name: size for name, size, _ in listed if size <= _MAX_COPIED_FILE and not name.endswith(_WEIGHTS)
    }
    if not listed:
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", address)
    if _REPLACING in versions:
        cause = "its files are being replaced; if that write was stopped, run it again"
        raise OSError(errno.EBUSY, cause, address)
    if len(listed) > _MAX_FILES or sum(copied.values()) > _MAX_COPIED:
        cause = (
            f"it is over the limit of {_MAX_FILES} files, or of {_MAX_COPIED >> 30} GiB beside the weights"
        )
        raise bad_argument(address, None, f"{cause}; name the model's own folder")

    record = json.dumps({"address": address, "versions": versions}, sort_keys=True).encode()
    root = _root()
    mirror = root / hashlib.sha256(record).hexdigest()[:32]
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    Place(root).write(f"{mirror.name}.record", record)
    if mirror.is_dir():
        return str(mirror)

    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=root))
    try:
        prefix.download([*copied], partial)
        for name in versions.keys() - copied.keys():
            stand_in = partial / _stand_in(name)
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.touch()
        _check_same(address, versions, {name: version for name, _, version in prefix.tree()})
        partial.rename(mirror)
    except OSError:
        # Another process may have made the same folder meanwhile.
        if not mirror.is_dir():
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return str(mirror)


def _stand_in(name: str) -> str:
    """The name of the empty archive that makes a view list a stored file's original."""
    stem, ending = posixpath.splitext(name)
    is_stored_form = ending == ".wpk" or (ending in _STORED_FORMS and stem.endswith(_WEIGHTS))
    return f"{stem if is_stored_form else name}.wpk"
