"""onnxruntime, which opens a model in native code but can be given its bytes instead."""

import os
from pathlib import Path, PurePath
from typing import Any

from ..._core import FormatError, bad_argument
from ..hooks import Wrap
from .onnx_locations import Location, locations
from .state import ARCHIVE, MANIFEST, View, current, hidden

# The start of onnxruntime's own format, after a length. It has no external data.
_ORT_FORMAT = b"ORTM"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def _locations(path: Path, model: bytes) -> set[Location]:
    try:
        return set() if model[4:8] == _ORT_FORMAT else locations(model)
    except ValueError as cause:
        raise FormatError._about(os.fspath(path), None, f"it is not an ONNX model: {cause}") from None


def _check_can_be_served(path: Path, location: Location) -> None:
    """Given a model as bytes, onnxruntime would look in the current folder for any file that it lacks."""
    name = PurePath(location.name)
    if name.anchor or ".." in name.parts:
        raise bad_argument(os.fspath(path), None, f"its data is outside its folder, in {location.name}")
    if not location.is_in_main_graph:
        cause = "a packed model can have external data only for its main graph's dense tensors"
        raise bad_argument(os.fspath(path), None, f"{cause}; use weightpack mount")


def _is_among_archives(view: View, path: Path) -> bool:
    if view.is_packed(os.fspath(path)):
        return True
    with hidden():
        return path.is_file() and any(name.endswith((ARCHIVE, MANIFEST)) for name in os.listdir(path.parent))


def _serve(view: View, session: Any, path: Path, options: Any) -> tuple[bytes, Any] | None:
    """The model's bytes, and the options to go with them. There are none if no file of it is packed."""
    import onnxruntime

    if not _is_among_archives(view, path):
        return None
    model = path.read_bytes()
    found = _locations(path, model)
    names = sorted({location.name for location in found})
    external = [path.parent / name for name in names]
    if not any(view.is_packed(os.fspath(file)) for file in [path, *external]):
        return None
    for location in sorted(found):
        _check_can_be_served(path, location)
    if external:
        # Options keep the files that they are given, and would give them to the next model too.
        if options is not None:
            cause = "a packed model with external data cannot be given sess_options; use weightpack mount"
            raise bad_argument(os.fspath(path), None, cause)
        # The session reads these again if its providers are changed.
        session._weightpack_files = files = [file.read_bytes() for file in external]
        options = onnxruntime.SessionOptions()
        options.add_external_initializers_from_files_in_memory(names, files, list(map(len, files)))
        # A version that reads some tensors by itself must not do so from the current folder.
        options.add_session_config_entry(_DATA_FOLDER, os.path.abspath(path.parent))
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
