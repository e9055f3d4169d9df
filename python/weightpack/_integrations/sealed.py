"""Small files that end with their own SHA-256, in a folder or an object store."""

import hashlib
from collections.abc import Iterator

from .._core import FormatError, Place
from .view import hidden

_DIGEST_LEN = 32


class Folder(Place):
    """Its archives go by their own names, even where `weightpack.enable` shows others the originals."""

    def names(self, folder: str = "") -> Iterator[str]:
        with hidden():
            return iter([entry.name for entry in self.list(folder)])

    def exists(self, name: str) -> bool:
        with hidden():
            return super().exists(name)

    def delete(self, name: str) -> None:
        with hidden():
            super().delete(name)

    def read_sealed(self, name: str) -> bytes:
        return unsealed(self.read(name), self.describe(name))

    def describe(self, name: str) -> str:
        """What errors call a file here."""
        return f"{self.name.rstrip('/')}/{name}"


def sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def unsealed(data: bytes, file: str) -> bytes:
    content = data[:-_DIGEST_LEN]
    if hashlib.sha256(content).digest() != data[-_DIGEST_LEN:]:
        raise FormatError._about(file, None, "the file is damaged: it fails its checksum")
    return content
