"""Ordinary but awkward checkpoints, through every entry point."""

import warnings

import pytest
import torch

import weightpack.numpy
from support import assert_same, parse_plain, raw
from weightpack import ArgumentError, FormatError, WeightpackWarning, compress, safe_open
from weightpack._frameworks.torch import DTYPES
from weightpack.torch import load, load_file


def test_every_valid_file_loads_exactly(corpus, path, device):
    files = sorted((corpus / "valid").iterdir())
    assert len(files) > 70
    for plain in files:
        stored, metadata = parse_plain(plain)
        compress(plain, path, force=True)
        assert safe_open(path, "pt").metadata() == metadata
        with warnings.catch_warnings(action="ignore", category=WeightpackWarning):
            results = [load_file(plain, device), load_file(path, device), load(path.read_bytes(), device)]
            arrays = weightpack.numpy.load_file(path)
        for loaded in (*results, arrays):
            assert {name: raw(tensor) for name, tensor in loaded.items()} == {
                n: t[2] for n, t in stored.items()
            }, plain
        for name, (dtype, shape, _) in stored.items():
            if dtype in DTYPES and dtype != "F4":
                assert list(arrays[name].shape) == shape
                for tensor in (loaded[name] for loaded in results):
                    assert (tensor.dtype, list(tensor.shape), tensor.data_ptr() % 16) == (
                        DTYPES[dtype],
                        shape,
                        0,
                    )


@pytest.mark.skipif("F4" not in DTYPES, reason="this PyTorch has no F4")
def test_packed_dtypes_have_pytorchs_shape_or_come_as_bytes(corpus):
    pairs = load_file(corpus / "valid/dtype_F4.safetensors")["weight"]
    assert (pairs.dtype, pairs.shape) == (torch.float4_e2m1fn_x2, (67, 66))
    with safe_open(corpus / "valid/subbyte_odd_rows.safetensors", "pt") as file:
        for name, size in (("f4", 3), ("f6", 9)):
            with pytest.warns(WeightpackWarning, match=f'"{name}".*its bytes'):
                tensor = file.get_tensor(name)
            assert (tensor.dtype, tensor.shape) == (torch.uint8, (size,))
            with pytest.raises(ArgumentError, match=f'"{name}".*cannot be sliced'):
                file.get_slice(name)[0]


@pytest.mark.parametrize("name", ["sharded", "sharded_stale_tensor", "sharded_plus_consolidated"])
def test_the_index_decides_where_tensors_come_from(corpus, tmp_path, name):
    wanted = {}
    for shard in (corpus / "folders/sharded").glob("*.safetensors"):
        wanted |= load_file(shard)
    compress(corpus / "folders" / name, tmp_path / "packed")
    assert_same(load_file(tmp_path / "packed"), wanted)


def test_bad_downloads_are_named(corpus):
    files = sorted((corpus / "invalid").glob("*.safetensors"))
    assert len(files) > 10
    for path in files:
        with pytest.raises((FormatError, weightpack.TooNewError), match=path.name):
            load_file(path)
    with pytest.raises(FileNotFoundError, match="-of-00003"):
        load_file(corpus / "invalid/sharded_missing_shard")
    with pytest.raises(FormatError, match="LFS"):
        load_file(corpus / "invalid/sharded_lfs_pointer")
