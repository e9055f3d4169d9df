"""`torch.load`, with each storage decoded on the device that it is bound for.

PyTorch reads the pickle itself, with all its own checks. We stand in for the mapped file that it can slice
storages from, and give it a `_Record` for each. It then asks its deserialisers to put that on a device.
"""

import io
import os
from contextvars import ContextVar
from functools import cache
from typing import Any, BinaryIO

from ..._core import FormatError, Loader, OriginalFile, ReadAhead, Tensor
from ..hooks import Wrap, setting
from .changes import opening_to_write
from .state import View, as_path, current

# The file that `torch.load` is reading.
_reading: ContextVar["_Storages | None"] = ContextVar("weightpack.reading", default=None)


class _Storages:
    def __init__(self, view: View, file: OriginalFile, sizes: dict[str, int]) -> None:
        """`sizes` has the records that hold storages, by the names that PyTorch knows them by."""
        from ..._frameworks.torch import Torch

        self._view, self._file, self._sizes = view, file, sizes
        self._loader = Loader(Torch())

    def locate(self, zip_file: Any) -> None:
        places = sorted((zip_file.get_record_offset(name), size) for name, size in self._sizes.items())
        self._records = {start: self._file.part(start, size) for start, size in places}
        self._ahead = ReadAhead(self._loader, self._records.values())

    def __getitem__(self, place: slice) -> "_Record":
        record = self._records.get(place.start)
        if record is None or record.nbytes != place.stop - place.start:
            raise FormatError._about(self._file.name, None, "a storage does not have the size of its record")
        return _Record(self, record)

    def load(self, record: Tensor, device: Any) -> Any:
        with self._view.serving():
            if device.type == "cpu":
                return self._loader.load([record], device)[0].untyped_storage()
            return self._ahead.take(record, device).to(device).untyped_storage()


class _Record:
    """A storage that has not been read yet."""

    def __init__(self, storages: _Storages, record: Tensor) -> None:
        self._storages, self._record = storages, record
        self._swapped_dtype: Any = None

    def byteswap(self, dtype: Any) -> None:
        self._swapped_dtype = dtype

    def restore(self, location: str) -> Any:
        import torch

        if location.startswith("cuda") and torch.cuda.is_available() and self._swapped_dtype is None:
            index = torch.device(location).index
            index = torch.cuda.current_device() if index is None else index
            if index < torch.cuda.device_count():
                return self._storages.load(self._record, torch.device("cuda", index))
        storage = self._storages.load(self._record, torch.device("cpu"))
        if self._swapped_dtype is not None:
            storage.byteswap(self._swapped_dtype)
        # PyTorch moves it to any other device, or says why it cannot.
        return torch.serialization.default_restore_location(storage, location)


@cache
def _register_deserialiser() -> None:
    import torch

    def restore(storage: Any, location: str) -> Any:
        return storage.restore(location) if isinstance(storage, _Record) else None

    # PyTorch's own start at a priority of 10.
    torch.serialization.register_package(3, lambda _: None, restore)


def _storage_sizes(file: BinaryIO) -> dict[str, int] | None:
    """There are none unless it is a ZIP file whose storages are in it as they are."""
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    finally:
        file.seek(0)
    records = {entry.filename.partition("/")[2]: entry for entry in entries if not entry.is_dir()}
    storages = {name: entry for name, entry in records.items() if name.startswith("data/")}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in storages.values()):
        return None
    return {name: entry.file_size for name, entry in storages.items()}


def _load(real: Any) -> Any:
    def load(f: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        view, path = current(), as_path(f)
        if view is None or path is None:
            return real(f, map_location, *arguments, **options)
        if (original := view.original(path)) != path:
            f = path = original
        is_packed, is_for_gpu = view.is_packed(path), str(map_location).startswith("cuda")
        if is_packed:
            # PyTorch maps a file by its name. Otherwise it reads through `open`.
            options["mmap"] = False
        # A function is given each storage itself, and so needs real ones.
        wants_values = not callable(map_location) and str(map_location) != "meta"
        is_ours = (is_packed and wants_values) or (is_for_gpu and os.path.isfile(path))
        if not is_ours or path.endswith(".safetensors"):
            return real(f, map_location, *arguments, **options)
        with open(path, "rb") if is_packed else io.BufferedReader(OriginalFile(path, path)) as file:
            sizes = _storage_sizes(file) if isinstance(file.raw, OriginalFile) else None
            if not sizes:
                return real(f, map_location, *arguments, **options)
            assert isinstance(file.raw, OriginalFile)
            _register_deserialiser()
            with setting(_reading, _Storages(view, file.raw, sizes)):
                return real(file, map_location, *arguments, **options | {"mmap": False})

    return load


def _load_zip(real: Any) -> Any:
    def _load(zip_file: Any, *arguments: Any, **options: Any) -> Any:
        if (storages := _reading.get()) is not None:
            # The pickle may call `torch.load` in turn, for another file.
            _reading.set(None)
            storages.locate(zip_file)
            options["overall_storage"] = storages
        return real(zip_file, *arguments, **options)

    return _load


def _open_writer(real: Any) -> Any:
    """This is where `torch.save` empties its file, in native code."""

    def _open_zipfile_writer(name_or_buffer: Any, *arguments: Any, **options: Any) -> Any:
        with opening_to_write(name_or_buffer, keeps_content=False):
            return real(name_or_buffer, *arguments, **options)

    return _open_zipfile_writer


HOOKS: dict[str, dict[str, Wrap]] = {
    "torch.serialization": {"load": _load, "_load": _load_zip, "_open_zipfile_writer": _open_writer}
}
