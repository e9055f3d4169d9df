"""The safetensors interface, on every device, with safetensors itself as the oracle."""

import gc
import gzip
import io
import os
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import weightpack.numpy
from support import assert_same, needs_gpu, parse_plain, raw, weights
from weightpack import WeightpackWarning, compress, decompress, safe_open
from weightpack._frameworks.torch import DTYPES
from weightpack.torch import load, load_file, save, save_file


def every_dtype(device):
    noise = torch.randint(0, 256, (len(DTYPES), 33, 64), dtype=torch.uint8).to(device)
    noise[list(DTYPES).index("BOOL")] &= 1
    return {name: rows.clone().view(dtype) for rows, (name, dtype) in zip(noise, DTYPES.items(), strict=True)}


def test_every_dtype_round_trips(either_path, device):
    tensors = every_dtype(device)
    save_file(tensors, either_path)
    loaded = load_file(either_path, device)
    assert_same(loaded, tensors)
    assert {tensor.device for tensor in loaded.values()} == {torch.device(device)}
    assert_same(load(save(tensors), device), tensors)


def test_safetensors_reads_what_we_write_and_the_reverse(path, tmp_path, device):
    tensors, plain = every_dtype(device), tmp_path / "plain.safetensors"
    save_file(tensors, plain, {"a": "b"})
    assert_same(safetensors.torch.load_file(plain), tensors)
    save_file(tensors, path, {"a": "b"})
    decompress(path, tmp_path / "unpacked")
    assert (tmp_path / "unpacked").read_bytes() == plain.read_bytes()
    assert_same(load(safetensors.torch.save(tensors), device), tensors)


def test_packed_weights_are_smaller(path, saved):
    assert path.stat().st_size < 0.7 * saved["big"].nbytes


def test_safe_open_lists_what_safetensors_does(path, tmp_path):
    plain = tmp_path / "plain.safetensors"
    safetensors.torch.save_file(
        {"b": weights(2, 3), "a": weights(4).byte(), "é": weights().double()}, plain, {"k": "v"}
    )
    compress(plain, path)
    with safe_open(path, "pt") as ours, safetensors.safe_open(plain, "pt") as theirs:
        for method in ("keys", "offset_keys", "metadata"):
            assert getattr(ours, method)() == getattr(theirs, method)()
        for name in theirs.keys():
            assert ours.get_slice(name).get_shape() == theirs.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == theirs.get_slice(name).get_dtype()
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))
        assert list(ours.get_tensors(["b", "é"])) == ["b", "é"]


def test_numpy_round_trips_any_order_and_endianness(either_path):
    matrix = np.arange(24, dtype=np.float32).reshape(4, 6)
    arrays = {"fortran": matrix.T, "swapped": matrix.astype(">f4"), "scalar": np.int16(7), "none": matrix[:0]}
    wanted = {"fortran": matrix.T, "swapped": matrix, "scalar": np.array(7, np.int16), "none": matrix[:0]}
    weightpack.numpy.save_file(arrays, either_path)
    assert_same(weightpack.numpy.load_file(either_path), wanted)
    assert_same(weightpack.numpy.load(weightpack.numpy.save(arrays)), wanted)
    assert_same(weightpack.numpy.load(safetensors.numpy.save({"m": matrix})), {"m": matrix})
    assert arrays["swapped"].tobytes() == matrix.astype(">f4").tobytes()


def test_numpy_has_bf16_through_ml_dtypes_and_bytes_without(path, saved, monkeypatch):
    assert weightpack.numpy.load_file(path)["big"].dtype.name == "bfloat16"
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.warns(WeightpackWarning, match='"big".*ml_dtypes'):
        assert weightpack.numpy.load_file(path)["big"].tobytes() == raw(saved["big"])


def test_a_dtype_that_pytorch_lacks_comes_as_bytes(path, saved, monkeypatch):
    monkeypatch.delitem(DTYPES, "BF16")
    with pytest.warns(WeightpackWarning, match='"big".*has no BF16'):
        loaded = load_file(path)
    assert_same(loaded, {**saved, "big": saved["big"].view(torch.uint8).flatten()})


def test_saving_takes_views_and_changes_nothing(either_path, device):
    base, complex_ = weights(64, 48, device=device), torch.randn(9, dtype=torch.complex64, device=device)
    tensors = {
        "base": base,
        "again": torch.nn.Parameter(base),
        "transposed": base.T,
        "columns": base[3:, ::2],
        "expanded": base[:1].expand(5, 48),
        "conjugate": complex_.conj(),
        "negated": complex_.conj().imag,
    }
    before = {name: raw(tensor) for name, tensor in tensors.items()}
    save_file(tensors, either_path)
    assert {name: raw(tensor) for name, tensor in tensors.items()} == before
    assert_same(load_file(either_path), tensors)


@pytest.mark.parametrize(
    "tensors", [{}, {"a": torch.empty(0)}, {"a": torch.empty(3, 0), "b": torch.tensor(1.5)}]
)
def test_empty_tensors_and_scalars(tensors, either_path, device):
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    save_file(tensors, either_path)
    assert_same(load_file(either_path, device), tensors)
    assert_same(load(either_path.read_bytes(), device), tensors)


def test_tensors_own_their_memory(path, tmp_path, device):
    tensors = {f"{n}": weights(300, 1000, seed=n // 2) for n in range(8)}
    save_file(tensors, path)
    with safe_open(path, "pt", device) as file:
        kept = {name: file.get_tensor(name) for name in file.keys()}
    together = load_file(path, device)
    del file
    gc.collect()
    save_file({name: -tensor for name, tensor in tensors.items()}, tmp_path / "other")
    load_file(tmp_path / "other", device)
    assert_same(kept, tensors)
    together["0"].zero_()
    assert_same(together["1"], tensors["1"])
    assert together["1"].untyped_storage().nbytes() == tensors["1"].nbytes


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_saving_over_the_file_just_loaded(either_path, device, link):
    tensors = {"w": weights(500, 700)}
    save_file(tensors, either_path)
    target = either_path.with_name("link-" + either_path.name) if link else either_path
    if link:
        link(either_path, target)
    with safe_open(either_path, "pt", device) as file:
        loaded = file.get_tensors()
        save_file({**loaded, "a": weights(9)}, target)
        assert_same(file.get_tensors(), tensors)
    assert_same(loaded, tensors)
    assert_same(load_file(target)["w"], tensors["w"])


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_the_defaults_of_pytorch_change_nothing(path, default):
    tensors = every_dtype("cpu")
    save_file(tensors, path)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(default):
            loaded = [load_file(path), load_file(path, torch.device("cpu")), load(save(tensors))]
            part = safe_open(path, "pt").get_slice("F32")[:, [1, 3]]
    finally:
        torch.set_default_dtype(torch.float32)
    for found in loaded:
        assert {tensor.device.type for tensor in found.values()} == {"cpu"}
        assert_same(found, tensors)
    assert_same(part, tensors["F32"][:, [1, 3]])


def test_a_device_for_each_tensor(path, saved, device):
    places = {"big": device, "bias": "meta", "step": "cpu"}
    loaded = load_file(path, places.get)
    assert {name: str(tensor.device) for name, tensor in loaded.items()} == places
    assert_same(loaded["big"], saved["big"])


class Trickle(io.RawIOBase):
    """Gives fewer bytes than are asked for."""

    def __init__(self, data, can_seek):
        self.inner, self.can_seek = io.BytesIO(data), can_seek

    def read(self, size=-1):
        return self.inner.read(min(size, 50_000))

    def seekable(self):
        return self.can_seek

    def seek(self, *position):
        assert self.can_seek
        return self.inner.seek(*position)


def test_file_objects_and_buffers(either_path, tmp_path, device):
    tensors = {"w": weights(2000, 1000)}
    save_file(tensors, either_path)
    data = either_path.read_bytes()
    (tmp_path / "gz").write_bytes(gzip.compress(data, 0))
    with open(either_path, "rb") as file, gzip.open(tmp_path / "gz") as zipped:
        file.seek(5)
        for source in (
            file,
            zipped,
            io.BytesIO(data),
            Trickle(data, True),
            Trickle(data, False),
            bytearray(data),
        ):
            assert_same(load_file(source, device), tensors)
        assert file.read(3) == data[5:8]


def test_threads_share_one_open_file(path, saved, device):
    found = []
    with safe_open(path, "pt", device) as file:
        threads = [threading.Thread(target=lambda: found.append(file.get_tensor("big"))) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert file.stats.bytes_out == 8 * saved["big"].nbytes
    for tensor in found:
        assert_same(tensor, saved["big"])


def test_the_header_keeps_names_and_metadata(tmp_path):
    names, metadata = ["", "a/../b", 'q"\n', "模型"], {"": "", "k\0": "é"}
    save_file({name: weights(2) for name in names}, tmp_path / "m.safetensors", metadata)
    tensors, found = parse_plain(tmp_path / "m.safetensors")
    assert (sorted(tensors), found) == (sorted(names), metadata)
