"""Reading the file that an archive stands for, without writing it anywhere."""

import errno
import io
import mmap
import os
from typing import Any

from .. import _native
from .._native import Checkpoint, Options, Tensor


class OriginalFile(io.RawIOBase):
    """The original of an archive, as a seekable binary file. Each read decodes the chunks that it touches."""

    mode = "rb"

    def __init__(self, archive: str, name: str, base: Checkpoint | None = None) -> None:
        self._in_memory: io.FileIO | None = None
        self.name, self._position = name, 0
        self._content = Tensor.whole_file(archive, Options(base=base))
        self.size = self._content.nbytes

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._in_memory is not None:
            return self._in_memory.seek(offset, whence)
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}.get(whence)
        if origin is None or origin + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._in_memory is not None:
            return self._in_memory.readinto(buffer) or 0
        with memoryview(buffer).cast("B") as target:
            if target.readonly:
                raise TypeError("readinto() needs a writable buffer")
            length = min(len(target), self.size - self._position)
            if length <= 0:
                return 0
            self.decode(self._position, target[:length])
        self._position += length
        return length

    def readall(self) -> bytes:
        """The inherited one would decode a whole chunk for every few kilobytes."""
        rest = bytearray(max(self.size - self.tell(), 0))
        self.readinto(rest)
        return bytes(rest)

    def fileno(self) -> int:
        """For callers that map the file, as GGUF readers do. It decodes all of it into an anonymous file in
        memory. That file has the position from then on, since the caller may move it."""
        if self._in_memory is None:
            descriptor = _native.memory_file(self.size)
            if descriptor is None:
                raise io.UnsupportedOperation(f"{self.name} is packed, and only Linux can map such a file")
            file = io.FileIO(descriptor, "r+")
            if self.size:
                # An error's traceback can keep the view alive, so the map is left to close by itself.
                self.decode(0, memoryview(mmap.mmap(descriptor, self.size)))
            file.seek(self._position)
            self._in_memory = file
        return self._in_memory.fileno()

    def close(self) -> None:
        if self._in_memory is not None:
            self._in_memory.close()
        super().close()

    def part(self, start: int, length: int) -> Tensor:
        """A range of its bytes, which can be loaded on any device."""
        return self._content.rows(start, start + length)

    def decode(self, start: int, target: memoryview) -> None:
        """Fills writable memory with the bytes from `start` on."""
        part = self.part(start, len(target))
        _native.load([part], [(_native.address_of(target), len(target), None)])
