"""PyTorch, NumPy, GGUF and ONNX files, as their own libraries write them."""

import io
import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import torch

from support import assert_same, damage, weights
from weightpack import FormatError, WeightpackWarning, WrongBaseError, compress, decompress, safe_open
from weightpack.torch import load, load_file, save_file

MATRIX = np.random.default_rng(0).normal(0, 0.02, (6, 32)).astype(np.float32)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def saved(value, **options):
    return written(lambda file: torch.save(value, file, **options))


def rezipped(data, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    def write(file):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", method) as new:
            new.comment = b"a comment"
            for name in old.namelist():
                new.writestr(name, change(name, old.read(name)))

    return written(write)


@pytest.fixture
def both(tmp_path, path):
    """Gives a file and its archive, once that has come back exactly and with no warning."""

    def forms(data):
        (tmp_path / "plain").write_bytes(data)
        with warnings.catch_warnings(action="error"):
            compress(tmp_path / "plain", path, force=True)
        decompress(path, tmp_path / "back", force=True)
        assert (tmp_path / "back").read_bytes() == data
        return tmp_path / "plain", path

    return forms


def dense(tensors):
    return {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}


def assert_arrays(source, wanted):
    with safe_open(source, "numpy") as file:
        for name, array in wanted.items():
            np.testing.assert_array_equal(file.get_tensor(name), array, strict=True, err_msg=name)


def assert_refused(source, **causes):
    with safe_open(source, "pt") as file:
        for name, cause in causes.items():
            with pytest.raises(FormatError, match=f'tensor "{name}".*cannot be loaded.*{cause}'):
                file.get_tensor(name)


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_training_checkpoint(both, device, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 300)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "whole": model, "epoch": 2**70}
    state["more"] = [None, (torch.ones(2), {3: torch.zeros(0, 5)}), state]
    wanted = {f"{key}.{name}": t for key in ("model", "whole") for name, t in model.state_dict().items()}
    for index, moments in state["adam"]["state"].items():
        wanted |= {f"adam.state.{index}.{name}": t for name, t in moments.items()}
    wanted |= {"more.1.0": torch.ones(2), "more.1.1.3": torch.zeros(0, 5)}
    for source in both(saved(state, pickle_protocol=protocol)):
        assert_same(load_file(source, device), wanted)


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_views_have_their_own_values(both, device):
    base, marked = weights(700, 900), torch.arange(5.0)
    marked.note = "an attribute"
    views = {
        "base": base,
        "tied": base,
        "rows": base[5:9],
        "transposed": base.T,
        "stepped": base[3::7, 1::2],
        "column": base[:, 8],
        "scalar": base[4, 4],
        "repeated": base[2].expand(3, 900),
        "sliding": base[0].unfold(0, 4, 2),
        "only_part": weights(50, 50)[10:20],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "marked": marked,
    }
    kinds = (
        "bool uint8 int8 int16 int32 int64 float16 float64 complex64 uint16 uint32 float8_e4m3fn float8_e5m2"
    )
    views |= {kind: torch.arange(12).to(getattr(torch, kind)).view(3, 4)[1:].T for kind in kinds.split()}
    data = saved(views)
    for source in (*both(data), rezipped(data, method=zipfile.ZIP_DEFLATED)):
        assert_same(load_file(source, device), dense(views))
        with safe_open(source, "pt", device) as file:
            assert_same(file.get_slice("transposed")[100:850], base.T[100:850].contiguous())


def test_what_cannot_be_loaded_says_why():
    values = torch.randn(4, dtype=torch.complex64)
    odd = {"conj": values.conj(), "wide": values.cdouble(), "huge": torch.ones(1).expand(1 << 40)}
    assert_refused(saved(odd), conj="conjugated", wide="not supported", huge="repeat")
    big = rezipped(saved({"w": values}), lambda name, content: b"big" if "byteorder" in name else content)
    assert_refused(big, w="little-endian")
    assert_same(load(saved(values)), {"tensor": values})


def test_tensors_that_share_a_name_get_numbers_that_are_free():
    x, y, z = torch.randn(3, 4)
    assert_same(load(saved({"a.b": x, "a": {"b": y}})), {"a.b#1": x, "a.b#2": y})
    assert_same(load(saved({"a.b": x, "a": {"b": y}, "a.b#1": z})), {"a.b#2": x, "a.b#3": y, "a.b#1": z})


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert list(load(saved({"trap": Trap(), "w": torch.ones(1)}))) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_pickles_have_limits():
    doubled, deep = [], []
    for _ in range(60):
        doubled = [doubled, doubled]
    for _ in range(200):
        deep = [deep]
    for value, cause in (doubled, "ways to"), (deep, "within each other"):
        text = pickle.dumps(value)
        with pytest.raises(FormatError, match=f"over the limit.*{cause}"):
            load(rezipped(saved({}), lambda name, old, text=text: text if name.endswith(".pkl") else old))


def test_a_tensor_must_lie_within_its_storage():
    data = saved({"w": torch.ones(77)[:66]})
    for old, new in (b"KB", b"KN"), (b"KM", b"KL"):
        with pytest.raises(FormatError, match=r'tensor "w".*not match'):
            load(rezipped(data, lambda name, content, old=old, new=new: content.replace(old, new)))


def test_a_folder_of_pytorch_shards(tmp_path):
    torch.save({"a": weights(3, 4)}, tmp_path / "one.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "one.bin"}}')
    assert_same(load_file(tmp_path), {"a": weights(3, 4)})


def test_a_container_packs_as_small_as_safetensors_and_damage_is_named(both, tmp_path):
    tensors = {"a": weights(600, 600), "b": weights(500, 600).float().T}
    save_file(dense(tensors), tmp_path / "peer.wpk")
    _, packed = both(saved(tensors))
    assert packed.stat().st_size < 1.01 * (tmp_path / "peer.wpk").stat().st_size
    damage(packed)
    with pytest.raises(FormatError, match=r'tensor "[ab]"'):
        load_file(packed)


def test_containers_as_base_and_as_difference(tmp_path, path):
    tensors = {"a": weights(300, 600), "b": weights(400, 600).T}
    torch.save(tensors, tmp_path / "base.bin")
    tuned = {name: tensor * 1.01 for name, tensor in tensors.items()}
    torch.save(tuned, tmp_path / "tuned.bin")
    compress(tmp_path / "tuned.bin", path, base=tmp_path / "base.bin")
    with safe_open(path.read_bytes(), "pt") as file, pytest.raises(WrongBaseError, match="no base was given"):
        file.get_tensor("a")
    assert_same(load_file(path, base=tmp_path / "base.bin"), dense(tuned))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy(both, save):
    arrays = {kind: MATRIX.clip(0).astype(kind) for kind in ["?", "u1", "i2", "f2", "f4", "u8", "f8", "c8"]}
    arrays |= {
        "by_column": np.asfortranarray(MATRIX.reshape(2, 3, 32)),
        "one": np.array(3),
        "none": MATRIX[:0],
    }
    odd = {"big": MATRIX.astype(">f4"), "record": np.zeros(2, [("shape", "f4")]), "objects": np.array([{}])}
    for source in both(written(lambda file: save(file, **arrays, **odd))):
        assert_arrays(source, arrays)
        assert_refused(source, big="little-endian", record="not supported", objects="not supported")
    for source in both(written(lambda file: np.save(file, MATRIX.T))):
        assert_arrays(source, {"tensor": MATRIX.T})


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_damaged_array_in_an_npz_file_does_not_load(order, tmp_path):
    arrays = {"a": MATRIX, "w": np.ones((1200, 1024), np.float32, order=order), "z": MATRIX}
    np.savez(path := tmp_path / "m.npz", **arrays)
    assert_arrays(path, arrays)
    damage(path, 0.99)
    assert_arrays(path, {"a": MATRIX, "z": MATRIX})
    with safe_open(path, "np") as file:
        for read in lambda: file.get_tensor("w"), lambda: file.get_slice("w")[:2]:
            with pytest.raises(FormatError, match=r'"w".*checksum'):
                read()


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder, every_kind=False):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(folder / "made", "llama")
    writer.add_custom_alignment(64)
    writer.add_array("words", ["a", "bc"])
    writer.add_int16("number", -3)
    writer.add_tensor("w", MATRIX[:1])
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        if "Q" in kind.name if every_kind else kind.name == "Q4_0":
            writer.add_tensor(kind.name, np.arange(6 * size).astype(np.uint8).reshape(2, -1), raw_dtype=kind)
    writer.add_tensor("half", MATRIX[:2].astype(np.float16))
    write_gguf(writer)
    return (folder / "made").read_bytes()


def test_gguf(both, tmp_path):
    for source in both(gguf_file(tmp_path, every_kind=True)):
        assert_arrays(source, {"w": MATRIX[:1], "half": MATRIX[:2].astype(np.float16)})
        with safe_open(source, "pt") as file:
            assert file.metadata() == {
                "general.architecture": "llama",
                "general.alignment": "64",
                "number": "-3",
            }
            for tensor in pytest.importorskip("gguf").GGUFReader(tmp_path / "made").tensors:
                if "Q" in tensor.name:
                    assert_arrays(source, {tensor.name: np.array(tensor.data)})
                    blocks = tensor.tensor_type.name, tensor.shape.tolist()[::-1]
                    assert file.get_slice(tensor.name).get_blocks() == blocks


def test_every_gguf_type_loads_as_the_gguf_package_has_it(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    stored = {}
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        stored[kind.name] = np.arange(30 * size).astype(np.uint8).reshape(3, -1)
        writer.add_tensor(kind.name, stored[kind.name], raw_dtype=kind)
    write_gguf(writer)
    with safe_open(tmp_path / "m.gguf", "pt") as file:
        assert sorted(file.keys()) == sorted(stored)
        for name, rows in stored.items():
            assert_same(file.get_tensor(name).view(torch.uint8).numpy(), rows)


@pytest.mark.parametrize("is_last", [False, True])
def test_q8_1_loads_with_the_shorter_blocks_of_ggml_too(is_last, both, monkeypatch, tmp_path):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q8_1
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, (32, 36))
    # Padding would hide the difference in the small tensor.
    stored = {"small": np.ones((1, 36), np.uint8), "w": np.arange(15 * 36).astype(np.uint8).reshape(3, -1)}
    writer = gguf.GGUFWriter(tmp_path / "made", "llama")
    for name, rows in stored.items():
        writer.add_tensor(name, rows, raw_dtype=kind)
    if not is_last:
        writer.add_tensor("after", MATRIX[:1])
    write_gguf(writer)
    for source in both((tmp_path / "made").read_bytes()):
        assert_arrays(source, stored)


def onnx_file(_):
    onnx = pytest.importorskip("onnx")
    helper, array, kinds = onnx.helper, onnx.numpy_helper.from_array, onnx.TensorProto
    branch = helper.make_graph([], "branch", [], [], [array(MATRIX[0, :3], "inner")])
    nodes = [
        helper.make_node("Constant", [], ["constant"], value=array(np.array(7))),
        helper.make_node("If", ["constant"], [], then_branch=branch),
    ]
    outside = array(MATRIX, "outside")
    onnx.external_data_helper.set_external_data(outside, "weights.data")
    outside.ClearField("raw_data")
    tensors = [
        array(MATRIX[:2], "w"),
        helper.make_tensor("floats", kinds.FLOAT, [2], [1.5, -2]),
        helper.make_tensor("halves", kinds.FLOAT16, [2], [1.5, -2]),
        helper.make_tensor("numbers", kinds.INT64, [3], [1, -1, 300]),
        helper.make_tensor("text", kinds.STRING, [1], [b"a"]),
        outside,
    ]
    return helper.make_model(helper.make_graph(nodes, "graph", [], [], tensors)).SerializeToString()


def test_onnx(tmp_path, path):
    wanted = {
        "w": MATRIX[:2],
        "inner": MATRIX[0, :3],
        "constant": np.array(7),
        "numbers": np.array([1, -1, 300]),
    }
    (tmp_path / "plain").write_bytes(onnx_file(None))
    with pytest.warns(WeightpackWarning, match="weights in weights.data, which the archive lacks"):
        compress(tmp_path / "plain", path)
    for source in tmp_path / "plain", path:
        assert_arrays(source, wanted | {"floats": np.float32([1.5, -2]), "halves": np.float16([1.5, -2])})
        assert_refused(source, text="not supported", outside="another file")


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
@pytest.mark.parametrize("location", ["model.onnx.data", "sub/weights", None])
def test_onnx_with_external_data(tmp_path, location):
    onnx = pytest.importorskip("onnx")
    wanted = {"a": np.tile(MATRIX, (300, 1)), "b": np.arange(999), "inline": MATRIX[0, :2]}
    graph = onnx.helper.make_graph(
        [], "g", [], [], [onnx.numpy_helper.from_array(wanted[n], n) for n in wanted]
    )
    (tmp_path / "plain" / "sub").mkdir(parents=True)
    model = tmp_path / "plain" / "model.onnx"
    external = {"location": location, "all_tensors_to_one_file": location is not None}
    onnx.save(onnx.helper.make_model(graph), model, save_as_external_data=True, **external)
    compress(model.parent, tmp_path / "packed")
    assert_arrays(model, wanted)
    assert_arrays(tmp_path / "packed" / "model.onnx.wpk", wanted)
    assert_refused(model.read_bytes(), a="by its path")
    data = model.parent / (location or "a")
    assert (tmp_path / "packed" / f"{location or 'a'}.wpk").exists()
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(FormatError, match=f'{data.name}: tensor "a".*cut short'):
        load_file(model)
    if location:
        model.write_bytes(model.read_bytes().replace(location.encode(), b"../" + location.encode()[3:]))
        with pytest.raises(FormatError, match="outside its folder"):
            load_file(model)


SMALL = {
    "torch": lambda _: saved({"a": torch.arange(6.0).view(2, 3).T, "b": [torch.arange(4)[1:]]}),
    "legacy": lambda _: saved({"a": torch.arange(6.0).view(2, 3).T}, _use_new_zipfile_serialization=False),
    "pickled": lambda _: saved({"a": MATRIX[:2, :3].T}, _use_new_zipfile_serialization=False),
    "npz": lambda _: written(lambda file: np.savez(file, a=MATRIX[:2, :3], b=np.arange(3))),
    "deflated": lambda _: written(lambda file: np.savez_compressed(file, a=MATRIX[:2, :3].T)),
    "npy": lambda _: written(lambda file: np.save(file, np.asfortranarray(MATRIX[:2, :3]))),
    "gguf": gguf_file,
    "onnx": onnx_file,
}


def loadable(data):
    """The bytes of the tensors that load."""
    found = {}
    with safe_open(data, "numpy") as file:
        for name in file.offset_keys():
            try:
                found[name] = file.get_tensor(name).tobytes()
            except FormatError:
                continue
    return found


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
@pytest.mark.parametrize("kind", SMALL)
def test_cuts_and_flips(kind, tmp_path, path):
    data = SMALL[kind](tmp_path)
    wanted = loadable(data)
    assert wanted
    for length in range(len(data)):
        with pytest.raises(FormatError):
            loadable(data[:length])
    for at in range(len(data)):
        for mask in 1 << at % 8, 255:
            flipped = data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]
            try:
                found = loadable(flipped)
            except FormatError:
                continue
            # Only a flip in a value goes unseen here, and it changes that value alone.
            if kind == "torch" and found:
                assert found.keys() == wanted.keys()
                assert (
                    sum(a != b for name in found for a, b in zip(found[name], wanted[name], strict=True)) < 2
                )
    (tmp_path / "cut").write_bytes(data[:-30])
    with pytest.warns(WeightpackWarning, match="plain bytes"):
        compress(tmp_path / "cut", path)
    decompress(path, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data[:-30]
