"""Bad input raises an ordinary exception that names the file, the tensor and the cause."""

import io
import pickle

import numpy as np
import pytest
import torch

from support import assert_same, damage, weights
from weightpack import (
    ArgumentError,
    FormatError,
    GpuError,
    MissingTensorError,
    SafetensorError,
    WeightpackError,
    safe_open,
)
from weightpack.torch import apply_file, load, load_file, load_into, save_file


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError) as caught:
        load_file(path)
    assert caught.value.filename == str(path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        save_file({}, path.parent / "nowhere" / "x")


@pytest.mark.parametrize("method", ["get_tensor", "get_slice"])
def test_a_missing_tensor(path, saved, method):
    with pytest.raises(KeyError) as caught:
        getattr(safe_open(path, "pt"), method)("absent")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, MissingTensorError)
    assert isinstance(error, SafetensorError)
    assert (error.file, error.tensor) == (str(path), "absent")
    assert str(error) == f'{path}: tensor "absent": there is no such tensor'


def test_damage_names_the_tensor_and_spares_the_others(path, saved, device):
    damage(path)
    with safe_open(path, "pt", device) as file:
        with pytest.raises(FormatError, match="damaged") as caught:
            file.get_tensors()
        assert (caught.value.file, caught.value.tensor) == (str(path), "big")
        assert_same(file.get_tensor("bias"), saved["bias"])


def test_no_cut_or_flipped_file_gives_wrong_data(path):
    tensors = {"w": weights(40, 8), "v": weights(3)}
    save_file(tensors, path)
    data = path.read_bytes()
    for at in range(len(data)):
        with pytest.raises(FormatError, match="<bytes>"):
            load(data[:at])
        with pytest.raises(WeightpackError, match="<bytes>"):
            load(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])


def test_a_file_that_shrinks(either_path):
    save_file({"w": weights(1000, 1000)}, either_path)
    with safe_open(either_path, "pt") as file:
        either_path.write_bytes(b"")
        with pytest.raises(OSError, match="shrank"):
            file.get_tensor("w")


def test_one_name_is_no_list_of_names(path, saved):
    with pytest.raises(ArgumentError, match="list of names"):
        safe_open(path, "pt").get_tensors("big")


def test_a_closed_file(path, saved):
    with safe_open(path, "pt") as file:
        pass
    with pytest.raises(WeightpackError, match="wpk: the file is closed"):
        file.keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"framework": "caffe"}, "caffe"),
        ({"framework": "pt", "device": "abacus"}, "abacus"),
        ({"framework": "pt", "device": -1}, "-1"),
        ({"framework": "np", "device": "cuda"}, "cuda"),
        ({"framework": "pt", "backend": "tape"}, "tape"),
    ],
)
def test_bad_arguments(path, saved, arguments, cause):
    with pytest.raises(ArgumentError, match=f"wpk: .*{cause}"):
        safe_open(path, **arguments)


@pytest.mark.parametrize("gpu", ["cuda:99", 99, torch.device("cuda", 99)])
def test_a_gpu_that_is_not_there(path, saved, gpu):
    with pytest.raises(GpuError, match=r"wpk: .*cuda:99"):
        load_file(path, gpu)


def test_file_objects_that_fail(path, saved):
    class Failing(io.BytesIO):
        def read(self, size):
            if size > 100_000:
                raise ConnectionError("the line went dead")
            return super().read(size)

    with pytest.raises(OSError, match=r"the line went dead.*<Failing>"):
        load_file(Failing(path.read_bytes()))
    with open(path) as text, pytest.raises(ArgumentError, match=r"wpk: .*binary"):
        load_file(text)
    with pytest.raises(TypeError, match="not int"):
        load_file(3)


def freed():
    tensor = torch.ones(99)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3, device="meta"), "meta"),
        (lambda: torch.ones(3, dtype=torch.complex128), "complex128"),
        (lambda: np.array(["text"]), "U4"),
        (lambda: np.ma.masked_array([1.0], [True]), "mask"),
        (lambda: [1.0], "list"),
        (freed, "freed"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, saved, make, cause):
    with pytest.raises(ValueError, match=f'wpk: tensor "bad": .*{cause}'):
        save_file({"good": weights(3), "bad": make()}, path)
    assert_same(load_file(path), saved)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ([torch.ones(1)], None, "dictionary"),
        ({1: torch.ones(1)}, None, "not a string"),
        ({"__metadata__": torch.ones(1)}, None, "taken"),
        ({}, {"step": 1}, "step"),
    ],
)
def test_bad_names_and_metadata(path, tensors, metadata, cause):
    with pytest.raises(ArgumentError, match=f"wpk: .*{cause}"):
        save_file(tensors, path, metadata)


def test_arguments_of_the_wrong_kind(path, saved):
    for call in load_into, apply_file:
        with pytest.raises(ArgumentError, match="dictionary of tensors or a module, not a str"):
            call(str(path), saved)
    with pytest.raises(ArgumentError, match="metadata must be a dictionary"):
        save_file(saved, path, "text")
