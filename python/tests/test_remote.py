"""Addresses in place of paths, against a server on this machine."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from support import assert_same
from weightpack import ArgumentError, compress, decompress, from_pretrained, safe_open
from weightpack.distributed import Reader
from weightpack.torch import load_file, save_file


@pytest.fixture
def requests():
    return []


@pytest.fixture
def address(tmp_path, monkeypatch, requests):
    class Ranges(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / self.path.partition("?")[0].lstrip("/")
            if not file.is_file():
                return self.send_error(404)
            requests.append(self.path)
            data = file.read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = data[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}")
            self.send_header("Content-Length", str(len(part)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(part)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_loading_from_a_server(address, path, saved, tmp_path, device):
    url = f"{address}/{path.name}"
    assert_same(load_file(url, device), saved)
    assert_same(safe_open(url, "pt", device).get_slice("big")[900:], saved["big"][900:])
    decompress(url, tmp_path / "copy")
    assert_same(load_file(tmp_path / "copy"), saved)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_opens_with_few_requests(address, requests, tmp_path, is_zip):
    tensors = {f"t{'x' * number}": torch.randn(number * 100) for number in range(100)}
    torch.save(tensors, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    compress(tmp_path / "m.pt", tmp_path / "m.pt.wpk")
    for name in "m.pt", "m.pt.wpk":
        requests.clear()
        with safe_open(f"{address}/{name}", "pt") as file:
            assert len(requests) <= 12
            assert_same(file.get_tensors(), tensors)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (load_file, FileNotFoundError),
        (lambda url: compress(__file__, url), ArgumentError),
        (lambda url: save_file({}, url), ArgumentError),
    ],
)
def test_errors_name_the_address_without_its_secrets(address, call, kind):
    with pytest.raises(kind, match=f"{address}/absent") as caught:
        call(address.replace("//", "//me:hunter2@") + "/absent?signature=hunter2hunter2")
    assert "hunter2" not in str(caught.value) + repr(caught.value)


@pytest.mark.parametrize("path", ["me:SECRET@host/m", "host/m?sig=SECRET", '"https://host/m?sig=SECRET"'])
def test_a_mistyped_address_of_a_folder_keeps_its_secrets(path):
    for read in Reader(path).read_metadata, lambda: from_pretrained(path, local_files_only=True):
        with pytest.raises(FileNotFoundError, match="host/m") as refusal:
            read()
        assert "SECRET" not in str(refusal.value)
