"""A file is known by its content, whatever its name, and no file is written under another format's name."""

import io
import json
import shutil
import tarfile
import warnings

import numpy as np
import pytest
import safetensors.torch

from support import assert_same, command, weights
from test_containers import assert_arrays, assert_refused, saved, written
from weightpack import ArgumentError, FormatError, WeightpackWarning, compress, decompress, safe_open
from weightpack.torch import load_file, save_file

TENSORS = {"a.weight": weights(400, 300), "a.bias": weights(400), "b.weight": weights(300, 400, seed=1)}
SAFETENSORS = safetensors.torch.save(TENSORS)
ARRAYS = {name: tensor.float().numpy() for name, tensor in TENSORS.items()}

pytestmark = pytest.mark.filterwarnings("error::weightpack.WeightpackWarning")


def tar(members, form=tarfile.PAX_FORMAT):
    def write(file):
        with tarfile.open(fileobj=file, mode="w", format=form) as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    return written(write)


def write_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read_all(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def packed_share(tmp_path, content, name="source", **options):
    """Packs bytes as `NAME.wpk`, and checks that they come back."""
    (tmp_path / name).write_bytes(content)
    report = compress(tmp_path / name, tmp_path / f"{name}.wpk", force=True, **options)
    decompress(tmp_path / f"{name}.wpk", tmp_path / "back", force=True, **options)
    assert (tmp_path / "back").read_bytes() == content
    return report.stored_bytes / report.bytes


def onnx_files(folder, location):
    onnx = pytest.importorskip("onnx")
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    folder.mkdir()
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    options = {"location": location, "all_tensors_to_one_file": location is not None}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    return read_all(folder)


def test_a_folders_weights_are_packed_whatever_their_names(tmp_path):
    packed = {
        "MODEL.SAFETENSORS": SAFETENSORS,
        "sub/best.pth.tar": saved(TENSORS),
        "sub/weights": saved(TENSORS, _use_new_zipfile_serialization=False),
        "sub/arrays.dat": written(lambda file: np.savez(file, **ARRAYS)),
        "sub/model.nemo": tar({"./model_config.yaml": b"a: 1", "./model_weights.ckpt": saved(TENSORS)}),
    }
    copied = {
        "notes.tar": tar({"a.txt": b"text"}),
        "state": saved({"step": 3}),
        "odd": b"PK\x03\x04",
        "empty": b"",
    }
    compress(write_all(tmp_path / "plain", packed | copied), tmp_path / "packed")
    stored = read_all(tmp_path / "packed")
    for name, content in packed.items():
        assert len(stored[f"{name}.wpk"]) < 0.7 * len(content), name
    assert {name: stored[name] for name in copied} == copied
    assert_same(load_file(tmp_path / "packed"), TENSORS)
    assert len(command("info", "--json", tmp_path / "plain").json["files"]) == len(packed)
    decompress(tmp_path / "packed", tmp_path / "back")
    assert read_all(tmp_path / "back") == packed | copied


def test_another_container_that_is_named_as_safetensors_packs_as_what_it_is(tmp_path):
    with pytest.warns(WeightpackWarning, match="named as safetensors, and is a zip file"):
        misnamed = packed_share(tmp_path, saved(TENSORS), "model.safetensors")
    assert misnamed == packed_share(tmp_path, saved(TENSORS))


def test_an_archive_in_a_folder_is_restored_whatever_it_is_called(tmp_path):
    packed_share(tmp_path, SAFETENSORS)
    archive = (tmp_path / "source.wpk").read_bytes()
    folder = write_all(tmp_path / "d", dict.fromkeys(["model.safetensors", "sub/w.dat", "x.WPK"], archive))
    decompress(folder, tmp_path / "e")
    assert read_all(tmp_path / "e") == dict.fromkeys(["model.safetensors", "sub/w.dat", "x"], SAFETENSORS)
    # Archives that a folder held before packing come back as they were.
    compress(write_all(tmp_path / "f", {"w.dat": archive, "w.safetensors": SAFETENSORS}), tmp_path / "g")
    decompress(tmp_path / "g", tmp_path / "h")
    (tmp_path / "g" / ".weightpack-manifest").unlink()
    with pytest.warns(WeightpackWarning, match="w.dat: .*so it is copied"):
        decompress(tmp_path / "g", tmp_path / "as_from_the_first_release")
    for restored in "h", "as_from_the_first_release":
        assert read_all(tmp_path / restored) == read_all(tmp_path / "f")


@pytest.mark.parametrize("name", ["m.pt", "pytorch_model.bin", "m.GGUF", "m.safetensors.zst", "m.npz"])
def test_nothing_is_written_under_another_formats_name(tmp_path, name):
    source = write_all(tmp_path, {"m.safetensors": SAFETENSORS}) / "m.safetensors"
    with pytest.raises(ArgumentError, match="its name says that it is another format"):
        save_file(TENSORS, tmp_path / name)
    with pytest.raises(ArgumentError, match=r"end the name in \.wpk"):
        compress(source, tmp_path / name)
    assert "another format" in command("convert", source, "-o", tmp_path / name, status=1).errors
    assert list(tmp_path.iterdir()) == [source]


def test_a_restored_file_gets_a_true_name_or_its_old_one(tmp_path):
    packed_share(tmp_path, saved(TENSORS), "m.gguf")
    with pytest.raises(ArgumentError, match=r"it would be a zip file.*weightpack convert"):
        decompress(tmp_path / "m.gguf.wpk", tmp_path / "m.safetensors")
    with pytest.raises(ArgumentError, match="another format"):
        compress(tmp_path / "m.gguf", tmp_path / "m.safetensors")
    for name in "m.gguf", "other.pt", "other.bin":
        decompress(tmp_path / "m.gguf.wpk", tmp_path / name, force=True)


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("m.SAFETENSORS", False),
        (".m.safetensors.1a2b", False),
        ("m.safetensors.wpk.tmp", True),
        ("m.tmp", True),
    ],
)
def test_a_file_saved_under_a_temporary_name_is_what_its_final_name_says(tmp_path, name, is_packed):
    save_file(TENSORS, tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b"\x89WPK") == is_packed


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_file_packs_as_its_weights_do_and_loads(tmp_path, form):
    deep = "GGUF/" + "folder/" * 20
    for content in SAFETENSORS, saved(TENSORS), tar({"inner.pt": saved(TENSORS)}):
        members = {f"{deep}config.json": b"{}", f"{deep}w": content, "args.bin": saved({"rate": 1})}
        stored = packed_share(tmp_path, tar(members, form)) * len(tar(members, form))
        assert stored < packed_share(tmp_path, SAFETENSORS, "alone") * len(SAFETENSORS) + 3000
        for source in "source", "source.wpk":
            assert_same(load_file(tmp_path / source), TENSORS)


def test_a_tar_files_tensors_have_their_members_paths_if_several_have_any(tmp_path):
    lossy = safetensors.torch.save(TENSORS, {"weightpack.lossy": "rounded", "other": "dropped"})
    transposed = {"w": TENSORS["a.weight"].T, "small": weights(50)}
    content = tar({"unet/m.safetensors": lossy, "./v.pt": saved(transposed), "s.pt": saved(weights(500))})
    wanted = {f"unet/m.safetensors/{name}": tensor for name, tensor in TENSORS.items()}
    wanted |= {f"v.pt/{name}": tensor.contiguous() for name, tensor in transposed.items()}
    wanted["s.pt/tensor"] = weights(500)
    base = write_all(tmp_path, {"base.safetensors": SAFETENSORS}) / "base.safetensors"
    assert packed_share(tmp_path, content, base=base) < 0.3
    with safe_open(tmp_path / "source.wpk", "pt", base=base) as file:
        assert_same(file.get_tensors(), wanted)
        assert file.metadata() == {"weightpack.lossy": "rounded"}


def test_a_tar_file_never_loads_as_less_than_it_holds(tmp_path):
    content = tar({"1.safetensors": SAFETENSORS, "2.safetensors": SAFETENSORS[:-9]})
    with pytest.warns(WeightpackWarning, match="member 2.safetensors .*cut short"):
        assert packed_share(tmp_path, content) < 0.9
    assert_refused(content, **{"2.safetensors": "take it out"})
    between_members = content.index(b"2.safetensors")
    for length in between_members, between_members + 100, between_members + 5000:
        with pytest.raises(FormatError):
            safe_open(content[:length], "pt")


@pytest.mark.parametrize("name", ["../m.safetensors", "/m.safetensors", "a/../../m.safetensors"])
def test_a_tar_file_cannot_name_a_path_outside_its_folder(tmp_path, name):
    with pytest.raises(FormatError, match="outside its folder"):
        safe_open(tar({name: SAFETENSORS}), "pt")
    with pytest.warns(WeightpackWarning, match="outside its folder.*plain bytes"):
        packed_share(tmp_path, tar({name: SAFETENSORS}))


def test_a_link_out_of_a_folder_is_not_followed_to_a_tar_file(tmp_path):
    write_all(tmp_path, {"backup.tar": tar({"key": b"secret", "m.safetensors": SAFETENSORS}), "model/a": b""})
    (tmp_path / "model" / "m.bin").symlink_to("../backup.tar")
    with pytest.raises(ArgumentError, match="outside the folder"):
        compress(tmp_path / "model", tmp_path / "packed")


@pytest.mark.parametrize("location", ["model.onnx.data", "Weights", None])
def test_onnx_data_is_packed_by_its_types_and_listed_with_its_model(tmp_path, location):
    files = onnx_files(tmp_path / "plain", location)
    report = compress(tmp_path / "plain", tmp_path / "packed")
    alone = packed_share(tmp_path, safetensors.torch.save({n: t.float() for n, t in TENSORS.items()}))
    assert report.stored_bytes / report.bytes < alone + 0.003
    assert_arrays(tmp_path / "packed", ARRAYS)
    for source in "plain", "packed", "packed/model.onnx.wpk":
        model, *data = command("info", "--json", tmp_path / source).json["files"]
        assert {t["name"]: t["loads"] for t in model["tensors"]} == dict.fromkeys(ARRAYS, True)
        assert [file["format"] for file in data] == ["ONNX data"] * (len(files) - 1)

    in_place = shutil.copytree(tmp_path / "plain", tmp_path / "in_place")
    assert not command("compress", "--in-place", "--quiet", in_place).errors
    assert read_all(in_place) == read_all(tmp_path / "packed")

    data = tmp_path / "plain" / (location or "a.weight")
    assert compress(data, tmp_path / "data.wpk").stored_bytes == (
        (tmp_path / "packed" / f"{data.name}.wpk").stat().st_size
    )
    with pytest.warns(WeightpackWarning, match="which the archive lacks"):
        compress(tmp_path / "plain" / "model.onnx", tmp_path / "model.wpk")


def test_onnx_in_a_tar_file_takes_its_data_from_there_alone(tmp_path):
    files = onnx_files(tmp_path / "plain", "w.bin")
    assert packed_share(tmp_path, tar({f"sub/{name}": content for name, content in files.items()})) < 0.35
    assert_arrays(tmp_path / "source.wpk", ARRAYS)
    write_all(tmp_path / "plain", {"part.tar": tar({"model.onnx": files["model.onnx"]})})
    assert_refused(tmp_path / "plain" / "part.tar", **{"a.weight": "lacks the file"})


@pytest.mark.parametrize("index", ["model.pt.index.json", "weights.index.json", "shards.json"])
def test_a_shard_index_of_any_name(tmp_path, index):
    weight_map = {name: f"./parts/{name}.pt" for name in TENSORS}
    files = {weight_map[name]: saved({name: tensor}) for name, tensor in TENSORS.items()}
    folder = write_all(tmp_path / "plain", files | {index: json.dumps({"weight_map": weight_map}).encode()})
    with warnings.catch_warnings(action="error"):
        compress(folder, tmp_path / "packed")
    assert_same(load_file(tmp_path / "packed" / index), TENSORS)
    if ".index." in index:
        assert_same(load_file(tmp_path / "packed"), TENSORS)
    (folder / index).write_text(json.dumps({"weight_map": {"a.bias": "../packed/parts/a.bias.pt"}}))
    with pytest.raises(FormatError, match="outside its folder"):
        load_file(folder / index)
