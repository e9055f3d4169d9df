"""Read a large model from a loopback hub, and compare every byte.

The hub has the Hub's anonymous quota. The first run is calm. In the second, signed addresses lapse, other
programs have used nearly all of the quota, and the hub and its storage go away for a while.
"""

import argparse
import json
import os
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

import weightpack

SHARDS, TENSOR_LEN = 5, 250_000_000
QUOTA, WINDOW = 3000, 300


class Model:
    """Shards whose bytes are made as they are asked for: the sample, repeated with an odd period."""

    def __init__(self, sample: Path, size: float) -> None:
        values = np.fromfile(sample, np.uint16)
        self.period = memoryview(values[: (len(values) - 1) | 1].tobytes())
        count = max(1, round(size / SHARDS / TENSOR_LEN))
        self.shard_len = count * TENSOR_LEN
        self.headers, places = {}, {}
        for shard in range(SHARDS):
            file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
            entries = {}
            for number in range(count):
                offsets = [number * TENSOR_LEN, (number + 1) * TENSOR_LEN]
                name = str(shard * count + number)
                entries[name] = {"dtype": "U8", "shape": [TENSOR_LEN], "data_offsets": offsets}
                places[name] = file
            text = json.dumps(entries).encode()
            self.headers[file] = len(text).to_bytes(8, "little") + text
        self.shards = list(self.headers)
        self.headers["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()

    def size(self, file: str) -> int:
        return len(self.headers[file]) + self.shard_len * (file in self.shards)

    def weights(self, start: int, end: int) -> Iterator[memoryview]:
        """A range of all the shards' weights, end to end."""
        while start < end:
            piece = self.period[start % len(self.period) :][: end - start]
            start += len(piece)
            yield piece

    def read(self, file: str, start: int, end: int) -> Iterator[memoryview]:
        header = self.headers[file]
        yield memoryview(header)[start:end]
        if file in self.shards:
            origin = self.shards.index(file) * self.shard_len - len(header)
            yield from self.weights(origin + max(start, len(header)), origin + end)


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model: Model, lifetime: float, outage: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.lifetime, self.outage = model, lifetime, outage
        self.resolved: Counter[str] = Counter()
        self.lapsed = self.limited = 0
        self.back_at: float | None = None
        self.quota, self.window_end = (SHARDS + 2, 0.0) if outage else (QUOTA, 0.0)
        self.lock = threading.Lock()

    def is_down(self) -> bool:
        return self.back_at is not None and time.monotonic() < self.back_at

    def wait_for_quota(self) -> int:
        """Counts a call to the resolver, or gives the seconds until it will be allowed."""
        with self.lock:
            now = time.monotonic()
            if not self.window_end:
                self.window_end = now + (20 if self.outage else WINDOW)
            elif now >= self.window_end:
                self.quota, self.window_end = QUOTA, now + WINDOW
            self.quota -= 1
            return 0 if self.quota >= 0 else int(self.window_end - now) + 1

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Connections break on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def reply(self, status: int, body: bytes = b"", **headers: object) -> None:
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        hub, model = self.server, self.server.model
        path, _, query = self.path.partition("?")
        file = path.rpartition("/")[2]
        if hub.is_down():
            self.connection.shutdown(socket.SHUT_RDWR)
        elif "/revision/" in path:
            self.reply(200, b'{"sha": "c1"}')
        elif "/tree/" in path:
            files = [{"type": "file", "path": name, "size": model.size(name)} for name in model.headers]
            self.reply(200, json.dumps(files).encode())
        elif "/resolve/" in path and (wait := hub.wait_for_quota()):
            hub.limited += 1
            self.reply(429, RateLimit=f'"resolvers";r=0;t={wait}')
        elif "/resolve/" in path:
            hub.resolved[file] += 1
            self.reply(302, Location=f"/signed/{file}?{time.monotonic() + hub.lifetime}", X_Linked_Etag='"1"')
        elif float(query) < time.monotonic():
            hub.lapsed += 1
            self.reply(403)
        else:
            self.send_range(file)

    do_HEAD = do_GET

    def send_range(self, file: str) -> None:
        hub, model, size = self.server, self.server.model, self.server.model.size(file)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        end = min(last + 1, size)
        self.reply(
            206, Content_Length=end - first, Content_Range=f"bytes {first}-{end - 1}/{size}", ETag='"1"'
        )
        if hub.back_at is None and file == model.shards[SHARDS // 2] and first > size // 2:
            hub.back_at = time.monotonic() + hub.outage
        if hub.is_down():
            self.connection.shutdown(socket.SHUT_RDWR)
        for piece in model.read(file, first, end):
            self.wfile.write(piece)

    def log_message(self, *arguments: Any) -> None:
        pass


def read_and_compare(title: str, hub: Hub) -> None:
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    started, compared = time.monotonic(), 0
    with weightpack.safe_open("hf://owner/model", "np") as file:
        for name in sorted(file.keys(), key=int):
            found, start = file.get_tensor(name), int(name) * TENSOR_LEN
            for piece in hub.model.weights(start, start + TENSOR_LEN):
                if found[: len(piece)].tobytes() != piece.tobytes():
                    raise RuntimeError(f"tensor {name} differs")
                found, compared = found[len(piece) :], compared + len(piece)
    print(
        f"{title}: {compared / 1e9:.1f} GB exact in {time.monotonic() - started:.0f} s; at most "
        f"{max(hub.resolved.values())} resolver calls a file; {hub.lapsed} requests found their address "
        f"lapsed, and {hub.limited} met the quota"
    )
    hub.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights")
    parser.add_argument("--gb", type=float, default=20, help="the size of the model")
    parser.add_argument("--lifetime", type=float, default=2, help="the seconds for which an address holds")
    parser.add_argument("--outage", type=float, default=60, help="its seconds")
    arguments = parser.parse_args()
    model = Model(arguments.sample, arguments.gb * 1e9)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HF_HOME=home, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", HF_HUB_OFFLINE="0")
        read_and_compare("Calm", Hub(model, lifetime=3600, outage=0))
        read_and_compare("Troubled", Hub(model, arguments.lifetime, arguments.outage))


if __name__ == "__main__":
    main()
