"""`weightpack diff` and `weightpack convert`, held to PyTorch and the safetensors library."""

import math
import os

import numpy as np
import pytest
import safetensors.torch
import torch

from support import assert_same, command, weights
from test_containers import dense, gguf_file
from weightpack import compress, decompress, safe_open
from weightpack.torch import save_file

MODEL = {
    "layers.0.w": weights(2100, 1100),
    "layers.0.b": weights(7, dtype=torch.float32),
    "layers.1.w": weights(30, 40, seed=1).T,
    "layers.10.w": torch.arange(5),
    "empty": torch.zeros(0, 3),
    "flag": torch.tensor(True),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def differences(a, b):
    torch.save(a, "a.pt")
    save_file(dense(b), "b.wpk")
    found = command("diff", "a.pt", "b.wpk", "--json", status=1).json
    assert found["equal"] + found["different"] == len(a | b)
    return {tensor["name"]: tensor for tensor in found["tensors"]}


def test_diff_tells_each_kind_of_difference():
    changed = MODEL["layers.0.w"].clone()
    changed[-1, :3] += 1
    other = MODEL | {"layers.0.w": changed, "layers.10.w": torch.arange(6), "new": torch.ones(1)}
    other["layers.1.w"] = MODEL["layers.1.w"].float()
    del other["flag"]
    found = differences(MODEL, other)
    kinds = {"layers.0.w": "values", "layers.1.w": "dtype", "layers.10.w": "shape"}
    assert {name: found[name]["kind"] for name in found} == kinds | {"flag": "only_in_a", "new": "only_in_b"}
    assert found["layers.1.w"]["changed"] == 0
    before, after = MODEL["layers.0.w"].double(), changed.double()
    values = found["layers.0.w"]
    assert (values["changed"], values["values"]) == (3, before.numel())
    assert values["max_difference"] == pytest.approx((after - before).abs().max().item())
    assert values["relative_error"] == pytest.approx(((after - before).norm() / before.norm()).item())
    text = command("diff", "a.pt", "b.wpk", status=1).output
    assert "layers.0.w: 3 of 2310000 values changed" in text
    assert text.endswith("2 tensors equal, 5 different\n")


def test_diff_reads_every_type_as_pytorch_does():
    names = "int8 uint8 int16 uint16 int32 uint32 int64 float16 bfloat16 float32 float64"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    every_byte = torch.arange(256, dtype=torch.uint8)
    tensors = {name: every_byte.clone().view(getattr(torch, name)) for name in names.split()}
    wanted = {name: tensor.double() for name, tensor in tensors.items()}
    tensors["fp4"] = torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    wanted["fp4"] = torch.tensor([0.5, 1, 6, -6], dtype=torch.float64)
    found = differences(tensors, wanted)
    assert {name: found[name]["changed"] for name in found} == dict.fromkeys(tensors.keys() - {"float64"}, 0)


def test_diff_goes_by_bits():
    a = {"f": torch.tensor([0.0, math.nan, 1, math.inf, 2]), "i": torch.tensor([2**60])}
    b = {"f": torch.tensor([-0.0, math.nan, math.nan, math.inf, 2.5]), "i": torch.tensor([2**60 + 1])}
    found = differences(a, b)
    assert [found["f"][key] for key in ("changed", "non_finite", "max_difference")] == [3, 1, 0.5]
    assert found["i"]["changed"] == 1


def test_diff_says_the_same_only_if_it_knows():
    save_file(dense(MODEL), "base.safetensors")
    save_file(dense(MODEL), "update.wpk", base="base.safetensors")
    save_file(dense(MODEL) | {"layers.0.w": -MODEL["layers.0.w"]}, "other.safetensors")
    assert (
        "5 tensors equal, 1 different" in command("diff", "update.wpk", "other.safetensors", status=1).output
    )
    os.rename("base.safetensors", "moved.safetensors")
    assert command("diff", "update.wpk", "moved.safetensors").output == "6 tensors equal, 0 different\n"
    torch.save({"w": torch.ones(2, dtype=torch.complex128)}, "odd.pt")
    assert "w: not compared" in command("diff", "odd.pt", "odd.pt", status=2).output
    assert "absent: No such file" in command("diff", "odd.pt", "absent", status=2).errors


@pytest.mark.parametrize("source", ["m.pt", "m.pt.wpk", "m.safetensors.zst"])
def test_convert_gives_one_file_plain_or_packed(source, tmp_path):
    torch.save(MODEL, "m.pt")
    compress("m.pt", "m.pt.wpk")
    save_file(dense(MODEL), "m.safetensors", {"format": "pt"})
    command("zstd", "-1", "m.safetensors")
    command("convert", source, "-o", "out.safetensors")
    assert_same(safetensors.torch.load_file("out.safetensors"), dense(MODEL))
    assert safetensors.safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}
    assert command("convert", source, "-o", "out.wpk", "--json").json["stored_bytes"] < 3_200_000
    decompress("out.wpk", "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == (tmp_path / "out.safetensors").read_bytes()


def test_convert_takes_only_what_matches_and_leaves_out_nothing_else(tmp_path):
    torch.save(MODEL | {"odd": torch.ones(2, dtype=torch.complex128)}, "m.pt")
    assert 'tensor "odd"' in command("convert", "m.pt", "-o", "out.wpk", status=1).errors
    assert 'matches "layers"' in command("convert", "m.pt", "-o", "out.wpk", "--only=layers", status=1).errors
    assert [file.name for file in tmp_path.iterdir()] == ["m.pt"]
    command("convert", "m.pt", "-o", "out.safetensors", "--only", "layers.?.w", "--only", "fl*")
    assert sorted(safetensors.torch.load_file("out.safetensors")) == ["flag", "layers.0.w", "layers.1.w"]
    assert (
        "exists already"
        in command("convert", "m.pt", "-o", "out.safetensors", "--only=flag", status=1).errors
    )
    assert "is the source" in command("convert", ".", "-fo", "out.safetensors", status=1).errors


def test_convert_needs_no_base_afterwards_and_keeps_the_lossy_mark():
    save_file(dense(MODEL), "base.safetensors")
    save_file(dense(MODEL), "update.wpk", base="base.safetensors")
    command("convert", "update.wpk", "--base", "base.safetensors", "-o", "whole.wpk")
    assert command("info", "--json", "whole.wpk").json["files"][0]["base"] is None
    save_file(dense(MODEL), "lossy.wpk", bits=4)
    assert "lossy" in command("convert", "lossy.wpk", "-o", "out.safetensors").errors
    assert "weightpack.lossy" in safetensors.safe_open("out.safetensors", "pt").metadata()


def test_convert_says_that_quantised_tensors_stay_blocks(tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf_file(tmp_path))
    assert "bytes of their blocks" in command("convert", "m.gguf", "-o", "out.safetensors").errors
    with safe_open("m.gguf", "numpy") as source, safetensors.safe_open("out.safetensors", "numpy") as out:
        quantised = [name for name in source.offset_keys() if source.get_slice(name).get_blocks()]
        for name in quantised:
            kind, shape = source.get_slice(name).get_blocks()
            assert out.metadata()[f"weightpack.blocks.{name}"] == f"{kind} {shape}"
            np.testing.assert_array_equal(out.get_tensor(name), source.get_tensor(name))
    assert quantised
    command("diff", "m.gguf", "out.safetensors")
