"""onnxruntime, which opens a model in native code but can be given its bytes instead."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from ..._core import bad_argument
from ..hooks import Wrap
from .state import ARCHIVE, View, current, hidden

# How protobuf writes the entry that names a tensor's external file: the key, and the length of the value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


def _external_files(model: bytes, folder: Path) -> list[str]:
    """onnxruntime then refuses the model if it names any other, such as one outside the folder."""
    names = {
        os.fsdecode(model[found.end() : found.end() + found[1][0]]) for found in _LOCATION.finditer(model)
    }
    inside = [name for name in names if not (name.startswith("/") or ".." in PurePosixPath(name).parts)]
    return sorted(name for name in inside if os.path.isfile(folder / name))


def _is_among_archives(view: View, path: Path) -> bool:
    if view.is_packed(os.fspath(path)):
        return True
    with hidden():
        return path.is_file() and any(name.endswith(ARCHIVE) for name in os.listdir(path.parent))


def _serve(view: View, session: Any, path: Path, options: Any) -> tuple[bytes, Any] | None:
    """The model's bytes, and the options to go with them. There are none if no file of it is packed."""
    import onnxruntime

    if not _is_among_archives(view, path):
        return None
    model = path.read_bytes()
    names = _external_files(model, path.parent)
    external = [path.parent / name for name in names]
    if not any(view.is_packed(os.fspath(file)) for file in [path, *external]):
        return None
    if external:
        # Options keep the files that they are given, and would give them to the next model too.
        if options is not None:
            cause = "a packed model with external data cannot be given sess_options; use weightpack mount"
            raise bad_argument(os.fspath(path), None, cause)
        # The session reads these again if its providers are changed.
        session._weightpack_files = files = [file.read_bytes() for file in external]
        options = onnxruntime.SessionOptions()
        options.add_external_initializers_from_files_in_memory(names, files, list(map(len, files)))
    return model, options


def _inference_session(real: Any) -> Any:
    def start(session: Any, path_or_bytes: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
        view = current()
        if view is not None and isinstance(path_or_bytes, str | os.PathLike):
            served = _serve(view, session, Path(path_or_bytes), sess_options)
            if served is not None:
                path_or_bytes, sess_options = served
        real(session, path_or_bytes, sess_options, *others, **named)

    return start


HOOKS: dict[str, dict[str, Wrap]] = {
    "onnxruntime.capi.onnxruntime_inference_collection": {"InferenceSession.__init__": _inference_session}
}
