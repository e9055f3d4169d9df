"""Opening a remote file costs a few requests, wherever its format puts the headers."""

import zipfile

import numpy as np
import onnx
import pytest
import torch

from stores import Server
from support import assert_same
from weightpack import compress, safe_open
from weightpack.numpy import load_file


def deflated_pytorch(path, arrays):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, f"{path}.stored")
    with zipfile.ZipFile(f"{path}.stored") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def onnx_model(path, arrays):
    initialisers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initialisers)), path)


WRITERS = {
    "m.npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "deflated.pt": deflated_pytorch,
    "m.onnx": onnx_model,
}


def serving(data, longest=None):
    """A server with ranges, which sends no more than `longest` bytes in a reply."""

    def answer(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1][:longest]
        return (
            206,
            {"ETag": '"1"', "Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"},
            body,
        )

    return Server(answer)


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


def test_large_tensors_are_not_downloaded_to_be_listed(tmp_path):
    np.savez(tmp_path / "m.npz", **{f"t{n}": np.zeros(5 << 20, np.uint8) for n in range(6)})
    with serving((tmp_path / "m.npz").read_bytes()) as server, safe_open(f"{server.url}/m.npz", "np"):
        ranges = [request.headers["Range"].removeprefix("bytes=").split("-") for request in server.requests]
    assert sum(int(last) - int(first) for first, last in ranges) < 1 << 20
