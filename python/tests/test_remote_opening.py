"""Opening a remote file costs a few requests, wherever its format puts the headers."""

import io
import resource
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
import torch
from torch.utils.serialization import config

from stores import Server
from support import assert_same
from weightpack import FormatError, compress, safe_open
from weightpack.numpy import load_file


def pytorch(path, arrays, **options):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path, **options)


def deflated_pytorch(path, arrays):
    pytorch(stored := io.BytesIO(), arrays)
    with zipfile.ZipFile(stored) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED, compresslevel=0)


def page_aligned_pytorch(path, arrays):
    with config.patch("save.storage_alignment", 4096):
        pytorch(path, arrays)


def onnx_model(path, arrays):
    initialisers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initialisers)), path)


def tar_of_arrays(path, arrays):
    with tarfile.open(path, "w") as tar:
        for name, array in arrays.items():
            np.save(file := io.BytesIO(), array)
            member = tarfile.TarInfo(name)
            member.size = file.tell()
            tar.addfile(member, io.BytesIO(file.getvalue()))


def tar_of_pytorch(path, arrays):
    pytorch(f"{path}.pt", arrays)
    with tarfile.open(path, "w") as tar:
        tar.add(f"{path}.pt", "model_weights.ckpt")


WRITERS = {
    "m.npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "deflated.pt": deflated_pytorch,
    "m.onnx": onnx_model,
}
# Their shapes are in one place.
WITH_INDEX = {
    "m.pt": pytorch,
    "aligned.pt": page_aligned_pytorch,
    "deflated.pt": deflated_pytorch,
    "old.pt": lambda path, arrays: pytorch(path, arrays, _use_new_zipfile_serialization=False),
    "m.nemo": tar_of_pytorch,
}
WITHOUT_INDEX = {"m.npz": WRITERS["m.npz"], "m.onnx": onnx_model, "m.tar": tar_of_arrays}


def serving(data, longest=None, several=None):
    """A server with ranges, which sends no more than `longest` bytes of one.

    `several` answers a request for more than one, from their parts. Without it, the first alone is sent.
    """

    def part(text):
        first, last = map(int, text.split("-"))
        body = memoryview(data)[first : last + 1][:longest]
        return f"bytes {first}-{first + len(body) - 1}/{len(data)}", body

    def answer(request):
        parts = [part(text) for text in request.headers["Range"].removeprefix("bytes=").split(",")]
        if several and len(parts) > 1:
            return several(parts)
        return 206, {"ETag": '"1"', "Content-Range": parts[0][0]}, parts[0][1]

    return Server(answer)


def multipart(parts, tag='"1"'):
    body = b"".join(f"\r\n--B\r\nContent-Range: {where}\r\n\r\n".encode() + part for where, part in parts)
    return 206, {"ETag": tag, "Content-Type": "multipart/byteranges; boundary=B"}, body + b"\r\n--B--\r\n"


def bytes_asked_for(server):
    texts = ",".join(request.headers["Range"].removeprefix("bytes=") for request in server.requests)
    return sum(int(last) - int(first) for first, last in (text.split("-") for text in texts.split(",")))


def shapes(source):
    with safe_open(source, "np") as file:
        names = file.keys()
        return {name.removesuffix("/tensor"): file.get_slice(name).get_shape() for name in names}


def layers(count):
    """Each has two tensors that are too long to be read through, and a small one."""
    sizes = {"up": (1100, 1024), "norm": (64,), "down": (1024, 1200)}
    return {f"{n}.{name}": np.zeros(size, np.float32) for n in range(count) for name, size in sizes.items()}


def irregular_arrays(count):
    """Each is too long to be read through, and no two lengths are alike."""
    generator = np.random.default_rng(0)
    return {f"t{n}": generator.random(1_100_000 + 700 * n * n, np.float32) for n in range(count)}


def shapes_of(arrays):
    return {name: list(array.shape) for name, array in arrays.items()}


def random_arrays(count, values):
    generator = np.random.default_rng(0)
    return {f"t{n}": generator.standard_normal(values if n % 2 else 16, np.float32) for n in range(count)}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_hundreds_of_tensors_are_listed_by_a_few_requests(name, is_packed, tmp_path):
    arrays, path = random_arrays(300, 12_000), tmp_path / name
    WRITERS[name](path, arrays)
    if is_packed:
        compress(path, path := tmp_path / "packed.wpk")
    with serving(path.read_bytes()) as server:
        with safe_open(f"{server.url}/{path.name}", "np") as file:
            assert sorted(file.keys()) == sorted(arrays)
        assert len(server.requests) <= 16
        assert_same(load_file(f"{server.url}/{path.name}"), arrays)


def test_a_server_that_cuts_long_ranges_short_gives_the_same_tensors(tmp_path):
    np.savez(tmp_path / "m.npz", **(arrays := random_arrays(40, 30_000)))
    with serving((tmp_path / "m.npz").read_bytes(), 300_000) as server:
        assert_same(load_file(f"{server.url}/m.npz"), arrays)


@pytest.mark.parametrize("name", WITH_INDEX)
def test_large_tensors_cost_no_request_where_there_is_an_index(name, tmp_path):
    WITH_INDEX[name](tmp_path / name, arrays := layers(6))
    with serving((tmp_path / name).read_bytes()) as server:
        assert shapes(f"{server.url}/{name}") == shapes_of(arrays)
    assert len(server.requests) <= 5
    assert bytes_asked_for(server) < 1 << 20


@pytest.mark.parametrize("name", WITHOUT_INDEX)
def test_headers_between_large_tensors_come_together(name, tmp_path):
    WITHOUT_INDEX[name](tmp_path / name, arrays := layers(16))
    data = (tmp_path / name).read_bytes()
    with serving(data, several=multipart) as server:
        assert shapes(f"{server.url}/{name}") == shapes_of(arrays)
    assert len(server.requests) <= (6 if name == "m.npz" else 12)
    assert bytes_asked_for(server) < 3 << 20


@pytest.mark.parametrize("name", WITHOUT_INDEX)
def test_a_file_whose_headers_need_many_requests_is_downloaded_once(name, tmp_path, capfd):
    arrays = irregular_arrays(20)
    WITHOUT_INDEX[name](tmp_path / name, arrays)
    data = (tmp_path / name).read_bytes()
    with serving(data) as server:
        with safe_open(f"{server.url}/{name}", "np") as file:
            requests = len(server.requests)
            loaded = {key: file.get_tensor(key) for key in file.keys()}
        assert len(server.requests) == requests <= 16
    assert bytes_asked_for(server) < len(data) + (1 << 20)
    assert_same(loaded, load_file(tmp_path / name))
    assert f"{name}: its headers lie between its tensors" in capfd.readouterr().err


@pytest.mark.parametrize("name", WITHOUT_INDEX)
def test_with_no_room_for_a_download_each_header_is_fetched(name, tmp_path, monkeypatch):
    WITHOUT_INDEX[name](tmp_path / name, arrays := layers(16))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with serving((tmp_path / name).read_bytes()) as server:
        assert shapes(f"{server.url}/{name}") == shapes_of(arrays)
    assert len(server.requests) <= 32 + 6
    assert bytes_asked_for(server) < 3 << 20


def test_a_disk_that_fills_during_the_download_does_not_stop_the_opening(tmp_path):
    np.savez(tmp_path / "m.npz", **(arrays := layers(8)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with serving((tmp_path / "m.npz").read_bytes()) as server:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20, limits[1]))
        try:
            assert shapes(f"{server.url}/m.npz") == shapes_of(arrays)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert bytes_asked_for(server) > 20 << 20
    assert len(server.requests) > 16


def test_a_change_during_the_download_is_an_error(tmp_path):
    np.savez(tmp_path / "m.npz", **irregular_arrays(20))
    data = (tmp_path / "m.npz").read_bytes()

    def answer(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split(",")[0].split("-"))
        is_last_part = last - first > 1 << 20 and last == len(data) - 1
        headers = {
            "ETag": '"2"' if is_last_part else '"1"',
            "Content-Range": f"bytes {first}-{last}/{len(data)}",
        }
        return 206, headers, data[first : last + 1]

    with Server(answer) as server, pytest.raises(OSError, match="changed while being read"):
        shapes(f"{server.url}/m.npz")


@pytest.mark.parametrize("protocol", [2, 4])
def test_an_archive_of_pickled_arrays_has_their_headers_too(protocol, tmp_path):
    torch.save(arrays := irregular_arrays(20), tmp_path / "m.pt", pickle_protocol=protocol)
    compress(tmp_path / "m.pt", tmp_path / "m.wpk")
    with serving((tmp_path / "m.wpk").read_bytes()) as server:
        assert shapes(f"{server.url}/m.wpk") == shapes_of(arrays)
        assert len(server.requests) <= 6
        assert bytes_asked_for(server) < 2 << 20
        assert_same(load_file(f"{server.url}/m.wpk"), arrays)


@pytest.mark.parametrize("name", WITHOUT_INDEX)
def test_packing_from_a_server_gives_the_same_archive_with_no_download(name, tmp_path, capfd):
    WITHOUT_INDEX[name](tmp_path / name, layers(16))
    with serving((tmp_path / name).read_bytes()) as server:
        compress(f"{server.url}/{name}", tmp_path / "remote.wpk")
    compress(tmp_path / name, tmp_path / "m.wpk")
    assert (tmp_path / "m.wpk").read_bytes() == (tmp_path / "remote.wpk").read_bytes()
    assert "downloaded" not in capfd.readouterr().err


def test_files_end_to_end_are_known_by_the_last_two():
    parts = [io.BytesIO() for _ in range(30)]
    for part in parts:
        torch.save(torch.zeros(1100, 1024), part)
    with (
        serving(b"".join(part.getvalue() for part in parts)) as server,
        pytest.raises(FormatError, match="end to end"),
    ):
        load_file(f"{server.url}/0.distcp")
    assert len(server.requests) <= 8
    assert bytes_asked_for(server) < 1 << 20


@pytest.mark.parametrize("name", WITHOUT_INDEX)
def test_an_archive_has_its_headers_in_its_index(name, tmp_path):
    arrays = {f"t{n}": np.random.default_rng(n).random(400_000 + 999 * n, np.float32) for n in range(12)}
    WITHOUT_INDEX[name](tmp_path / name, arrays)
    compress(tmp_path / name, tmp_path / "m.wpk")
    with serving((tmp_path / "m.wpk").read_bytes()) as server:
        assert shapes(f"{server.url}/m.wpk") == shapes_of(arrays)
        assert len(server.requests) <= 4
        assert bytes_asked_for(server) < 1 << 20
        assert_same(load_file(f"{server.url}/m.wpk"), load_file(tmp_path / name))


def zeroed(parts):
    return [(where, bytes(len(part))) for where, part in parts]


@pytest.mark.parametrize(
    "several",
    [
        lambda parts: None,
        lambda parts: (416, {}, b""),
        lambda parts: (200, {"ETag": '"1"'}, bytes(1 << 20)),
        lambda parts: multipart(parts[::-2]),
        lambda parts: multipart(zeroed(parts), '"2"'),
        lambda parts: multipart([(where, part[1:]) for where, part in parts]),
    ],
    ids=["hangs up", "refuses", "ignores", "sends some", "sends another version", "miscounts"],
)
def test_a_server_that_mishandles_several_ranges_gives_the_same_tensors(several, tmp_path):
    np.savez(tmp_path / "m.npz", **(arrays := random_arrays(40, 30_000)))
    with serving((tmp_path / "m.npz").read_bytes(), several=several) as server:
        assert_same(load_file(f"{server.url}/m.npz"), arrays)
    assert any("," in request.headers["Range"] for request in server.requests)


def test_a_gap_between_members_is_not_taken_for_values(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as file:
        for name, array in random_arrays(12, 30_000).items():
            np.save(member := io.BytesIO(), array)
            file.writestr(f"{name}.npy", member.getvalue())
        del file.filelist[8]
    with (
        serving((tmp_path / "m.npz").read_bytes()) as server,
        pytest.raises(FormatError, match="does not end"),
    ):
        load_file(f"{server.url}/m.npz")
