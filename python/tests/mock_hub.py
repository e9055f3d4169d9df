"""A Hugging Face Hub that answers the real client from folders, in this process and with no socket."""

import hashlib
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs

import huggingface_hub
from huggingface_hub.utils import _http


class Hub:
    def __init__(self):
        self.repositories = {}
        self.requests = []

    def publish(self, name, folder):
        """Makes a commit of what the folder holds now."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        self.repositories[name] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def downloads(self):
        """The files whose content has been asked for."""
        gets = (request.url.path for request in self.requests if request.method == "GET")
        return sorted(path.split("/", 5)[5] for path in gets if "/resolve/" in path)

    def answer(self, request, respond):
        self.requests.append(request)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", request.url.path)
        if not found or found[1] not in self.repositories:
            return respond(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, revision, path = found.groups()
        files = self.repositories[name]
        commit = hashlib.sha1(b"".join(key.encode() + data for key, data in files.items())).hexdigest()
        if revision not in (None, "main", commit):
            return respond(404, headers={"X-Error-Code": "RevisionNotFound"})
        absent = respond(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "resolve":
            return _file(request, files[path], commit, respond) if path in files else absent
        if action == "tree":
            entries = _tree(files, path, request.url.params.get("recursive", "").lower() == "true")
            return respond(200, json=entries) if entries else absent
        if action == "paths-info":
            wanted = parse_qs(request.read().decode())["paths"]
            return respond(200, json=[entry for entry in _tree(files, "", True) if entry["path"] in wanted])
        return respond(
            200, json={"id": name, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        )


def _file(request, data, commit, respond):
    headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
    status = 200
    if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
        status, data = 206, data[int(span[1]) : int(span[2] or len(data)) + 1]
    headers["Content-Length"] = str(len(data))
    return respond(status, headers=headers, content=data if request.method == "GET" else b"")


def _tree(files, folder, is_recursive):
    prefix, entries = f"{folder}/" if folder else "", {}
    for path, data in files.items():
        if path.startswith(prefix):
            first, _, rest = path.removeprefix(prefix).partition("/")
            if rest:
                entries[prefix + first] = {"type": "directory", "path": prefix + first, "oid": "0"}
            if is_recursive or not rest:
                entries[path] = {
                    "type": "file",
                    "path": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
    return list(entries.values())


@contextmanager
def serving():
    """The client keeps its own hooks, which include the offline switch, and sends everything here."""
    hub = Hub()

    def make_client():
        with _http.default_client_factory() as usual:
            httpx = sys.modules[type(usual).__module__.partition(".")[0]]
            transport = httpx.MockTransport(lambda request: hub.answer(request, httpx.Response))
            return httpx.Client(transport=transport, event_hooks=usual.event_hooks, trust_env=False)

    huggingface_hub.set_client_factory(make_client)
    try:
        yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
