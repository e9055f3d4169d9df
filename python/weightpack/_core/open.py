"""`safe_open`, and the slices that it hands out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from .._frameworks import framework_named
from .._frameworks.base import Unsuitable
from .._native import Checkpoint, Tensor
from .errors import bad_argument
from .loading import Loader
from .loops import LoopReader
from .reports import Stats
from .sources import Base, Data, Source, name_of, open_checkpoint
from .updating import Update, held_in_memory, refuse_to_overwrite_base


class TensorSlice:
    """A tensor in a file, from `get_slice`. Indexing it reads only the rows that the index touches."""

    def __init__(self, _tensor: Tensor, _loader: Loader, _device: Any) -> None:
        self._tensor, self._loader, self._device = _tensor, _loader, _device

    def get_shape(self) -> list[int]:
        """The shape that the file records."""
        return self._tensor.shape

    def get_dtype(self) -> str:
        """The dtype that the file records, such as `"BF16"`."""
        return self._tensor.dtype

    def get_blocks(self) -> tuple[str, list[int]] | None:
        """The type, such as `"Q4_0"`, and the shape in values, if it loads as the bytes of GGUF's blocks."""
        return self._tensor.blocks

    def __getitem__(self, index: Any) -> Any:
        return self._loader.load_part(self._tensor, index, self._device)

    def __repr__(self) -> str:
        return f"TensorSlice({self._tensor.name!r}, {self.get_dtype()}, {self.get_shape()})"


class safe_open:
    """Opens a packed or plain checkpoint, and reads its headers. Threads may share the result.

    `filename` is a file, a shard index, a model's folder, a URL, a binary file object, or bytes.
    `framework` is `"pt"`, `"numpy"`, `"cupy"` or `"jax"`. `device` is a device, or a function from a tensor's
    name to one; the default is the CPU, or for CuPy and JAX their own default. `base` is the model that an
    archive of differences needs, in any of those forms or as a dictionary of tensors; a local one is found
    without it. `threads` is the most that a load uses; the default follows the number of cores.
    `backend` has no effect, since nothing is ever mapped.
    """

    _is_in_memory = False
    _base_arrays: Sequence[Any] = ()
    _loop: LoopReader | None = None

    def __init__(
        self,
        filename: Source,
        framework: str,
        device: Any = None,
        *,
        base: Base | None = None,
        threads: int = 0,
        backend: str = "pread",
    ) -> None:
        name = name_of(filename)
        if backend not in ("mmap", "pread"):
            raise bad_argument(name, None, f"the backend is {backend!r}, and not mmap or pread")
        self._set_up(name, framework, device, lambda: open_checkpoint(filename, base, threads))
        self._is_in_memory = isinstance(filename, Data)
        if isinstance(base, Mapping):
            self._base_arrays = list(base.values())

    def _set_up(self, name: str, framework: str, device: Any, open_it: Callable[[], Checkpoint]) -> None:
        self._name, self._device = name, device
        try:
            self._loader = Loader(framework_named(framework))
        except Unsuitable as cause:
            raise bad_argument(self._name, None, cause) from None
        self._checkpoint: Checkpoint | None = open_it()
        if not callable(device):
            self._device = self._loader.device(device, self._name)
            self._loop = LoopReader(self._checkpoint, self._loader, self._device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the file. Loaded tensors own their memory, and slices keep the file open themselves."""
        self._checkpoint = None
        self._loop = None
        self._base_arrays = ()

    @property
    def stats(self) -> Stats:
        """What has been loaded so far."""
        return self._loader.stats

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their bytes."""
        return self._open().names()

    def metadata(self) -> dict[str, str] | None:
        """The header's free text, or that of the first shard."""
        return self._open().metadata()

    def get_tensor(self, name: str) -> Any:
        """Loads one tensor. A loop in the order of `keys` or `offset_keys` reads ahead."""
        tensor = self._open().tensor(name)
        if loop := self._loop:
            return loop.take(tensor)
        return self._loader.load([tensor], self._device_of(tensor))[0]

    def get_tensors(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """Loads all tensors, or those named, in one pass. That is faster than one at a time."""
        checkpoint = self._open()
        if isinstance(names, str):
            raise bad_argument(self._name, names, "a list of names is needed; get_tensor takes one")
        tensors = checkpoint.tensors() if names is None else [checkpoint.tensor(name) for name in names]
        by_device: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(self._device_of(tensor), []).append(tensor)
        arrays = dict.fromkeys(tensor.name for tensor in tensors)
        for device, group in by_device.items():
            arrays.update(
                zip((tensor.name for tensor in group), self._loader.load(group, device), strict=True)
            )
        return arrays

    def get_slice(self, name: str) -> TensorSlice:
        """A tensor to index, of which nothing has been read yet."""
        tensor = self._open().tensor(name)
        return TensorSlice(tensor, self._loader, self._device_of(tensor))

    def load_into(self, targets: Mapping[str, Any]) -> None:
        """Loads the named tensors into existing arrays of the same dtypes and shapes, wherever those are.

        A target is an array of PyTorch, NumPy or CuPy, or has DLPack or the CUDA array interface. None is
        written until all have been checked, and the file's checksums too. Targets may share memory if the
        file gives them the same values there.
        """
        pairs = self._pairs(targets)
        refuse_to_overwrite_base(pairs, self._base_arrays)
        Update(self._loader, hold_base=False).run(pairs)

    def apply(self, targets: Mapping[str, Any]) -> None:
        """As `load_into`, for targets that hold the base model's weights. Only the differences are read."""
        pairs = self._pairs(targets)
        Update(self._loader, hold_base=True).run(pairs if self._is_in_memory else held_in_memory(pairs))

    def _pairs(self, targets: Mapping[str, Any]) -> list[tuple[Tensor, Any]]:
        checkpoint = self._open()
        return [(checkpoint.tensor(name), array) for name, array in targets.items()]

    def _open(self) -> Checkpoint:
        if (checkpoint := self._checkpoint) is None:
            raise bad_argument(self._name, None, "the file is closed")
        return checkpoint

    def _device_of(self, tensor: Tensor) -> Any:
        if not callable(self._device):
            return self._device
        return self._loader.device(self._device(tensor.name), tensor.file, tensor.name)


class OpenCheckpoint(safe_open):
    """A `safe_open` of a checkpoint that is open already. Errors call it `name`."""

    def __init__(self, name: str, checkpoint: Checkpoint, framework: str, device: Any) -> None:
        self._set_up(name, framework, device, lambda: checkpoint)
