"""Whatever holds weights in a container loads under its true name, or is refused with the cause."""

import array
import collections
import enum
import io
import zipfile

import numpy as np
import pytest
import torch

from support import assert_same, weights
from weightpack import FormatError, WrongBaseError, compress, decompress, safe_open
from weightpack.numpy import load as load_arrays
from weightpack.torch import load, load_file, save_file

VALUES = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
FORMS = [{"pickle_protocol": protocol} for protocol in (2, 4, 5)] + [
    {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False} for protocol in (2, 4)
]


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def assert_refused(data, name, cause):
    with pytest.raises(FormatError, match="cannot be loaded"):
        load(data)
    with safe_open(data, "pt") as file, pytest.raises(FormatError, match=cause):
        file.get_tensor(name)


@pytest.mark.parametrize("form", FORMS)
def test_numpy_arrays(form, tmp_path):
    arrays = {kind: VALUES.clip(0).astype(kind) for kind in ["?", "u1", "i4", "f2", "f4", "f8", "c8"]}
    arrays |= {
        "by_column": np.asfortranarray(VALUES),
        "permuted": VALUES.transpose(1, 2, 0),
        "stepped": VALUES[::2, 1],
        "scalar": np.array(3),
        "empty": VALUES[:0],
        "long": np.arange(70_000, dtype=np.uint32),
    }
    boxed = np.empty(1, object)
    boxed[0] = {"w": VALUES}
    others = {"words": np.array(["a"]), "loss": np.float32(1), "boxed": boxed}
    (tmp_path / "m.pt").write_bytes(saved(arrays | others, **form))
    compress(tmp_path / "m.pt", tmp_path / "m.pt.wpk")
    for name in "m.pt", "m.pt.wpk":
        found = load_arrays((tmp_path / name).read_bytes())
        assert found.keys() == {*arrays, "boxed.0.w"}
        for key, wanted in (arrays | {"boxed.0.w": VALUES}).items():
            np.testing.assert_array_equal(found[key], wanted, strict=True, err_msg=key)


def test_numpy_arrays_of_any_size_and_of_other_libraries():
    large = np.arange(9 << 20, dtype=np.int32)
    assert np.array_equal(load_arrays(saved({"w": large}, pickle_protocol=4))["w"], large)
    brain = VALUES.astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert_same(load(saved({"w": brain})), {"w": torch.from_numpy(VALUES).bfloat16()})
    jax_array = pytest.importorskip("jax.numpy").asarray(VALUES)
    assert_same(load(saved({"w": jax_array})), {"w": torch.from_numpy(VALUES)})


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "cause", "parts"),
    [
        (lambda: torch.ones(2, 3, device="meta"), r"\[2, 3\].*meta device", []),
        (lambda: torch.nn.Parameter(torch.ones(2, device="meta")), "meta device", []),
        (lambda: torch.eye(3).to_sparse(), r"sparse \[3, 3\]", ["indices", "values"]),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse", ["compressed_indices", "plain_indices", "values"]),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested", ["0", "1", "2", "3"]),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantised", []),
        (lambda: Wrapper(torch.ones(2)), "Wrapper", ["inner"]),
        (lambda: np.ma.masked_array([1.0], [True]), "masked", []),
        (lambda: VALUES.astype(">f4"), "little-endian", []),
        (lambda: array.array("f", [1]), "array", []),
    ],
)
def test_what_is_no_dense_tensor_is_refused(make, cause, parts):
    data = saved({"w": make(), "b": torch.ones(2)})
    assert_refused(data, "w", cause)
    with safe_open(data, "pt") as file:
        assert set(file.keys()) == {"w", "b", *(f"w.{part}" for part in parts)}
        assert len(file.get_tensors(["b", *(f"w.{part}" for part in parts)])) == 1 + len(parts)


class Part(enum.Enum):
    ENCODER = 0


class Attributes(dict):
    """It keeps each item as an attribute too."""

    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


class Python2OrderedDict(dict):
    def __reduce__(self):
        return collections.OrderedDict, ([list(pair) for pair in self.items()],)


class Slotted:
    __slots__ = ["w"]


@pytest.mark.parametrize("form", FORMS)
def test_keys_of_any_kind(form):
    keys = {"None": None, "True": True, "0.5": 0.5, "-7": -7, "raw": b"raw", "layer.2.w": ("layer", (2, "w"))}
    tensors = {name: torch.randn(2) for name in keys}
    assert_same(load(saved({keys[name]: tensor for name, tensor in tensors.items()}, **form)), tensors)
    w, slotted = torch.randn(2), Slotted()
    slotted.w = w
    for holder in Attributes(w=w), Python2OrderedDict(w=w), collections.Counter(w=w), slotted:
        assert_same(load(saved({"a": holder}, **form)), {"a.w": w})
    assert_refused(saved({Part.ENCODER: w}, **form), "<key 0>", "its key is an object")
    moment = torch.randn(2)
    optimizer = {"state": {w: moment}, "params": [w]}
    assert_same(load(saved(optimizer, **form)), {"state.<key 0>": moment, "params.0": w})
    with pytest.raises(FormatError, match="no key or attribute"):
        load(saved({w: 1}, **form))


def test_storages_and_a_parameters_attributes_are_not_left_out():
    parameter = torch.nn.Parameter(torch.randn(3))
    parameter.scale = torch.randn(1)
    raw = torch.arange(4, dtype=torch.uint8)
    wanted = {"w": parameter.data, "w.scale": parameter.scale, "raw": raw}
    assert_same(load(saved({"w": parameter, "raw": raw.untyped_storage()})), wanted)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_whole_module_has_the_names_of_its_state_dict(form):
    model = torch.nn.Sequential(torch.nn.LSTM(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.mask = torch.ones(3)
    model.table = np.ones(3)
    model[2].weight.scale = torch.ones(1)
    assert_same(load(saved(model, **form)), dict(model.state_dict()))


def test_a_difference_finds_its_base_whatever_the_base_now_calls_its_tensors(tmp_path):
    """Archives of the first release refer to a module's attributes, and to keys by their positions."""
    module = torch.nn.Linear(2, 2)
    module.other, module.table = weights(600, 600).flip(0), weights(600, 600)
    tuned = {"table": module.table * 1.01}
    save_file(tuned, tmp_path / "tuned.wpk", base=saved({"table": module.table}))
    assert_same(load_file(tmp_path / "tuned.wpk", base=saved(module)), tuned)
    del module.table
    with pytest.raises(WrongBaseError, match="lacks"):
        load_file(tmp_path / "tuned.wpk", base=saved(module))


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_is_refused():
    if torch.backends.quantized.supported_engines == ["none"]:
        pytest.skip("this PyTorch has no quantised engine")
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))
    with pytest.raises(FormatError, match="quantised"):
        load(saved(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this PyTorch has no TorchScript")
def test_the_constants_of_a_frozen_script():
    layer, file = torch.nn.Linear(4, 4, bias=False).eval(), io.BytesIO()
    torch.jit.save(torch.jit.freeze(torch.jit.trace(layer, torch.ones(4))), file)
    assert_same(load(file.getvalue()), {"constants.0": layer.weight.data})


def test_the_form_from_before_1_6_packs_as_small_as_safetensors(tmp_path):
    tensors = {"a": weights(600, 600), "b": weights(500, 600).float(), "steps": torch.arange(3)}
    save_file(tensors, tmp_path / "peer.wpk")
    tensors["rows"] = tensors["a"][3:5]
    torch.save(tensors, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    compress(tmp_path / "old.bin", tmp_path / "old.wpk")
    assert (tmp_path / "old.wpk").stat().st_size < 1.003 * (tmp_path / "peer.wpk").stat().st_size
    assert_same(load_file(tmp_path / "old.wpk"), tensors)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no FP4")
def test_fp4():
    pairs = torch.arange(32, dtype=torch.uint8).view(4, 8)
    fp4 = pairs.view(torch.float4_e2m1fn_x2)
    found = load(saved({"w": fp4, "rows": fp4[1:3]}))
    assert found["w"].dtype == fp4.dtype
    assert_same({name: t.view(torch.uint8) for name, t in found.items()}, {"w": pairs, "rows": pairs[1:3]})
    assert_refused(saved({"w": fp4.T}), "w", "row order")


def test_an_npz_member_counts_by_its_content():
    file, plain = io.BytesIO(), io.BytesIO()
    np.savez(file, a=VALUES)
    np.save(plain, VALUES)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("unmarked", plain.getvalue())
        archive.writestr("notes.txt", "text")
    assert load_arrays(file.getvalue()).keys() == {"a", "unmarked"}
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("head.pt", saved(torch.ones(1)))
    assert_refused(file.getvalue(), "head.pt", "no NumPy array")


def test_onnx_functions_attributes_and_sparse_initialisers():
    onnx = pytest.importorskip("onnx")
    helper, tensor = onnx.helper, onnx.numpy_helper.from_array
    constant = helper.make_node("Constant", [], ["inner"], value=tensor(VALUES))
    function = helper.make_function("domain", "f", [], ["inner"], [constant], [])
    sparse = helper.make_sparse_tensor(tensor(VALUES[0, 0], "sparse"), tensor(np.arange(5)), [9])
    nodes = [helper.make_node("Custom", [], ["out"], table=tensor(VALUES))]
    graph = helper.make_graph(nodes, "graph", [], [], sparse_initializer=[sparse])
    data = helper.make_model(graph, functions=[function]).SerializeToString()
    assert_refused(data, "sparse", "not supported")
    with safe_open(data, "numpy") as file:
        assert set(file.keys()) == {"inner", "out.table", "sparse"}
        np.testing.assert_array_equal(file.get_tensor("inner"), VALUES)
        np.testing.assert_array_equal(file.get_tensor("out.table"), VALUES)


@pytest.mark.parametrize("widths", [[128] * 3, [128, 256, 384]])
def test_files_end_to_end_pack_by_type_and_do_not_pass_for_one(widths, tmp_path):
    """That is the form of PyTorch's `.distcp` files, which hold other values too."""
    tensors = {f"{seed}": weights(512, width, seed=seed) for seed, width in enumerate(widths)}
    data = b"".join(map(saved, [*tensors.values(), {"step": 1}]))
    assert_refused(data, "<files>", "end to end")
    (tmp_path / "0.distcp").write_bytes(data)
    report = compress(tmp_path / "0.distcp", tmp_path / "0.distcp.wpk")
    assert report.stored_bytes < save_file(tensors, tmp_path / "alone.wpk").stored_bytes * 1.02
    assert_refused(tmp_path.joinpath("0.distcp.wpk").read_bytes(), "<files>", "end to end")
    decompress(tmp_path / "0.distcp.wpk", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data


def test_a_second_save_into_a_file_of_the_old_form_is_not_left_out():
    data = b"".join(saved({name: torch.ones(3)}, _use_new_zipfile_serialization=False) for name in "ab")
    assert_refused(data, "<rest>", "saved after the first")
