"""Real object stores on loopback, a relay that can spoil their traffic, and a fence around the clouds."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import ROOT, unavailable

KEY, SECRET = "tester", "right-secret"
# It holds a port and never listens, so each connection to it is refused.
_NOBODY = socket.socket()
_NOBODY.bind(("127.0.0.1", 0))


def fence():
    """Hides the user's credentials, and points each store and metadata service at a dead port of our own."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "IDENTITY_", "SERVICE_ACCOUNT")):
            del os.environ[name]
    host = f"127.0.0.1:{_NOBODY.getsockname()[1]}"
    os.environ.update(dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "STORAGE_EMULATOR_HOST"], host))
    os.environ.update(dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull))
    urls = ["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"]
    os.environ.update(dict.fromkeys([*urls, "IDENTITY_ENDPOINT", "AZURE_AUTHORITY_HOST"], f"http://{host}"))


@contextmanager
def _running(program, arguments, folder, **environment):
    """Runs a server, with `{port}` in its arguments filled in, and gives its port."""
    places = [os.environ["PATH"], ROOT / ".cache/tools/bin", ROOT / ".cache/node/node_modules/.bin"]
    path = shutil.which(program, path=os.pathsep.join(map(str, places)))
    if path is None:
        unavailable(f"{program} is not installed; scripts/test installs it")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [path, *arguments.format(port=port).split()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, **quiet) as server:
        try:
            while True:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None, f"{program} stopped"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


@dataclass
class Minio:
    port: int

    def request(self, method, path, body=b""):
        """A signed request, made without weightpack."""
        command = ["curl", "-fsS", "--retry", "20", "--retry-delay", "1", "-X", method, "--data-binary", "@-"]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{KEY}:{SECRET}"]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        url = f"http://127.0.0.1:{self.port}/{path.removeprefix('s3://')}"
        return subprocess.run([*command, url], input=body, capture_output=True, check=True).stdout


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    arguments = "server --quiet --address 127.0.0.1:{port} --certs-dir certs data"
    with _running("minio", arguments, tmp_path_factory.mktemp("minio"), **environment) as port:
        yield Minio(port)


@pytest.fixture
def bucket(minio, monkeypatch):
    """The address of an empty bucket. The environment leads to it."""
    name = f"b{uuid.uuid4().hex[:12]}"
    minio.request("PUT", name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{minio.port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The port of an emulator whose account `tester` has the key `c2VjcmV0`."""
    arguments = "--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --silent"
    folder = tmp_path_factory.mktemp("azurite")
    with _running("azurite-blob", arguments, folder, AZURITE_ACCOUNTS="tester:c2VjcmV0") as port:
        yield port


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes

    def send(self, port):
        """The status, headers and body with which a server answers it."""
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request(self.method, self.path, self.body or None, dict(self.headers))
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        self.server.requests.append(request)
        reply = self.server.answer(request) if len(request.body) == length else None
        if reply is None:
            self.close_connection = True
            return
        status, headers, body = reply
        headers = {name.lower(): value for name, value in headers.items()}
        headers.pop("transfer-encoding", None)
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`answer` takes a request, and gives a status, headers and a body, or `None` to break the connection."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


@pytest.fixture
def relay(bucket, minio, monkeypatch):
    """It stands before the bucket, and passes each request on until its `answer` is replaced."""
    with Server(lambda request: request.send(minio.port)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
