"""The Hub's client, answering for the original files of a packed repository.

It fetches archives into its cache as it would any file, and returns the originals' paths, which the other
hooks then serve. Every request is the client's own, so its token, proxy and offline settings hold.
"""

import copy
import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from ..._core import open_checkpoint
from ..hooks import Wrap
from .packed_cache import is_inside_client, link_either_form, shown_to_client
from .state import ARCHIVE, MANIFEST, current, hidden

# To look for an archive of each of these would double the requests for every model.
_NEVER_PACKED = (ARCHIVE, ".jinja", ".json", ".md", ".model", ".py", ".txt", ".yaml", ".yml")


class _SnapshotHeaders(dict[str, str]):
    """`snapshot_download` hands its headers on to the downloads in its threads, which inherit no view. By
    this type they know that their caller has one."""


def _applies(options: dict[str, Any]) -> bool:
    if is_inside_client() or isinstance(options.get("headers"), _SnapshotHeaders):
        return False
    return current() is not None and options.get("repo_type") in (None, "model")


def _as_client(options: dict[str, Any]) -> AbstractContextManager[None]:
    """A caller with no view could not open the original of a packed file, and so must download it."""
    has_view = current() is not None or isinstance(options.get("headers"), _SnapshotHeaders)
    return shown_to_client() if has_view else hidden()


def _may_be_packed(filename: str, options: dict[str, Any]) -> bool:
    return _applies(options) and not str(filename).endswith(_NEVER_PACKED)


def _wants_manifests(options: dict[str, Any]) -> bool:
    """A manifest shows up archives that an earlier upload left behind. Outside the cache it would also make
    those that were not asked for count as lost."""
    return options.get("local_dir") is None and not options.get("local_files_only")


def _cached(repo_id: str, filename: str, options: dict[str, Any]) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    subfolder, revision = options.get("subfolder"), options.get("revision")
    found = try_to_load_from_cache(
        repo_id,
        f"{subfolder}/{filename}" if subfolder else filename,
        cache_dir=options.get("cache_dir"),
        revision=getattr(revision, "resolved", revision),
    )
    return found if isinstance(found, str) else None


def _download(real: Any) -> Any:
    def hf_hub_download(repo_id: str, filename: str, **options: Any) -> Any:
        from huggingface_hub.errors import EntryNotFoundError

        may_be_packed = _may_be_packed(filename, options) and not options.get("dry_run")
        with _as_client(options):
            if not may_be_packed:
                return real(repo_id, filename, **options)
            cached = {name: _cached(repo_id, name, options) for name in (filename, filename + ARCHIVE)}
            # What is cached comes first, so that a load without a network does not wait for the other.
            first, second = sorted(cached, key=lambda name: cached[name] is None)
            try:
                path = real(repo_id, first, **options)
            except EntryNotFoundError as absence:
                try:
                    path = real(repo_id, second, **options)
                except EntryNotFoundError:
                    raise absence from None
            else:
                if path != cached[first]:
                    # A repository may hold both. Opening the file then checks that they agree.
                    with suppress(EntryNotFoundError):
                        real(repo_id, second, **options)
            if path.endswith(ARCHIVE) and path not in cached.values() and _wants_manifests(options):
                with suppress(EntryNotFoundError):
                    real(repo_id, posixpath.join(posixpath.dirname(filename), MANIFEST), **options)
        return path.removesuffix(ARCHIVE)

    return hf_hub_download


def _from_cache(real: Any) -> Any:
    def try_to_load_from_cache(repo_id: str, filename: str, *arguments: Any, **options: Any) -> Any:
        options |= zip(("cache_dir", "revision", "repo_type"), arguments, strict=False)
        may_be_packed = _may_be_packed(filename, options)
        with _as_client(options):
            plain = real(repo_id, filename, **options)
            if isinstance(plain, str) or not may_be_packed:
                return plain
            archive = real(repo_id, filename + ARCHIVE, **options)
        if isinstance(archive, str):
            return archive.removesuffix(ARCHIVE)
        # A file is known to be absent only if both of its forms are. `None` means that it is not known.
        return None if archive is None else plain

    return try_to_load_from_cache


def _snapshot(real: Any) -> Any:
    def snapshot_download(repo_id: str, **options: Any) -> Any:
        if _applies(options):
            for key in ("allow_patterns", "ignore_patterns"):
                if (given := options.get(key)) is not None:
                    patterns = [given] if isinstance(given, str) else list(given)
                    options[key] = patterns + [pattern + ARCHIVE for pattern in patterns]
            if options.get("allow_patterns") and _wants_manifests(options):
                options["allow_patterns"].append(f"*{MANIFEST}")
            options["headers"] = _SnapshotHeaders(options.get("headers") or {})
        with _as_client(options):
            return real(repo_id, **options)

    return snapshot_download


def _as_before_packing(entries: list[Any], path_of: Callable[[Any], str]) -> Iterator[Any]:
    """`entries` describe a repository's files and folders. Only files have an `rfilename`."""
    paths = set(map(path_of, entries))
    for entry in entries:
        path = path_of(entry)
        if not hasattr(entry, "rfilename") or not path.endswith((ARCHIVE, MANIFEST)):
            yield entry
        elif path.endswith(ARCHIVE) and (original := path.removesuffix(ARCHIVE)) not in paths:
            renamed = copy.copy(entry)
            for field in vars(entry).keys() & {"path", "rfilename"}:
                setattr(renamed, field, original)
            yield renamed


def _list_tree(real: Any) -> Any:
    def list_repo_tree(*arguments: Any, **options: Any) -> Any:
        entries = real(*arguments, **options)
        return _as_before_packing(list(entries), lambda entry: entry.path) if _applies(options) else entries

    return list_repo_tree


def _model_info(real: Any) -> Any:
    def model_info(*arguments: Any, **options: Any) -> Any:
        info = real(*arguments, **options)
        if _applies(options) and info.siblings:
            info.siblings = list(_as_before_packing(info.siblings, lambda entry: entry.rfilename))
        return info

    return model_info


def _file_exists(real: Any) -> Any:
    def file_exists(self: Any, repo_id: str, filename: str, **options: Any) -> Any:
        if real(self, repo_id, filename, **options):
            return True
        return _may_be_packed(filename, options) and real(self, repo_id, filename + ARCHIVE, **options)

    return file_exists


def _header(real: Any) -> Any:
    def parse_safetensors_file_metadata(self: Any, repo_id: str, filename: str, **options: Any) -> Any:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return real(self, repo_id, filename, **options)
        except EntryNotFoundError:
            where = {key: options.get(key) for key in ("revision", "token")}
            if not (_applies(options) and self.file_exists(repo_id, filename + ARCHIVE, **where)):
                raise
        with hidden():
            return _read_header(self, f"{repo_id}/{filename}{ARCHIVE}", **where)

    return parse_safetensors_file_metadata


def _read_header(api: Any, path: str, revision: Any, token: Any) -> Any:
    """It reads ranges, and fetches no weights."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.utils import SafetensorsFileMetadata, TensorInfo  # type: ignore[attr-defined]

    token = api.token if token is None else token
    hub = HfFileSystem(endpoint=api.endpoint, token=token, skip_instance_cache=True)
    with hub.open(path, "rb", revision=getattr(revision, "resolved", revision), block_size=1 << 20) as file:
        checkpoint = open_checkpoint(file)
        tensors, start = {}, 0
        for tensor in checkpoint.tensors():
            dtype: Any = tensor.dtype
            tensors[tensor.name] = TensorInfo(dtype, tensor.shape, (start, start + tensor.nbytes))
            start += tensor.nbytes
        return SafetensorsFileMetadata(checkpoint.metadata() or {}, tensors)


def _on_stored_files(real: Any) -> Any:
    def call(*arguments: Any, **options: Any) -> Any:
        with hidden():
            return real(*arguments, **options)

    return call


HOOKS: dict[str, dict[str, Wrap]] = {
    "huggingface_hub.file_download": {
        "_create_symlink": link_either_form,
        "hf_hub_download": _download,
        "try_to_load_from_cache": _from_cache,
    },
    "huggingface_hub._snapshot_download": {"snapshot_download": _snapshot},
    "huggingface_hub.hf_api": {
        "HfApi.file_exists": _file_exists,
        "HfApi.list_repo_tree": _list_tree,
        "HfApi.model_info": _model_info,
        "HfApi.parse_safetensors_file_metadata": _header,
        # A packed folder is uploaded packed, and the cache is measured and pruned as it is.
        "HfApi.upload_folder": _on_stored_files,
    },
    "huggingface_hub.utils._cache_manager": {"scan_cache_dir": _on_stored_files},
}
