"""Tests that `test_enable.py` runs in a process of their own, under `weightpack run`.

Nothing here asks weightpack to open anything: each library gets a packed folder through its own call.
"""

import glob
import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

from support import assert_same, command, damage, needs_gpu, weights
from weightpack import ArgumentError, FormatError, WeightpackWarning, _native, compress
from weightpack._core import Loader
from weightpack._integrations.view import hidden
from weightpack.torch import load_file, load_state, pack_checkpoints, save_file, save_state

TOKENS = torch.tensor([[5, 9, 2, 4]])
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "to", "be", "or", "not", "pack"]
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@pytest.fixture(params=["folder", "hub", "cache"])
def pack(request, hub, tmp_path):
    """Packs a folder, and gives the name to load it by."""

    def pack(folder):
        compress(folder, output := folder.with_name(f"{folder.name}-packed"))
        hub.publish(f"owner/{folder.name}", output)
        return str(output) if request.param == "folder" else f"owner/{folder.name}"

    def pack_in_cache(folder):
        hub.publish(name := f"owner/{folder.name}", folder)
        huggingface_hub.snapshot_download(name)
        printed, _ = command("cache", "compress", "--cache-dir", tmp_path / "cache")
        assert "->" in printed
        hub.requests.clear()
        return name

    yield pack_in_cache if request.param == "cache" else pack
    assert request.param != "cache" or hub.downloads() == []


def packed(folder):
    compress(folder, output := folder.with_name("packed"))
    return output


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, vocab_size=10)).eval()


def save_bert(folder):
    transformers.BertModel(transformers.BertConfig(**SHAPE, vocab_size=len(WORDS))).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("form", ["mapped", "tagged", "renamed", "plain"])
def test_torch_load_decodes_each_storage_where_it_is_bound(raw, device, form, monkeypatch):
    whole = weights(300, 400).to(device)
    saved = {"w": whole, "nested": [{"view": whole[5:9].T}, 3], "empty": whole.new_empty(0), "ids": TOKENS}
    torch.save(saved, raw / "state.pt")
    location = {"tagged": None, "renamed": {"cpu": device}}.get(form, device)
    wanted = torch.load(io.BytesIO((raw / "state.pt").read_bytes()), location)
    load, loaded = Loader.load, []
    monkeypatch.setattr(Loader, "load", lambda *given: loaded.append(given[2].type) or load(*given))
    found = torch.load((raw if form == "plain" else packed(raw)) / "state.pt", map_location=location)
    # PyTorch reads a plain file for the CPU by itself.
    assert loaded[:1] == ([] if (form, device) == ("plain", "cpu") else [device])
    view = found["nested"][0]["view"]
    assert view.untyped_storage().data_ptr() == found["w"].data_ptr()
    assert_same(view, wanted["nested"][0]["view"])
    for name in "w", "empty", "ids":
        assert_same(found[name], wanted[name])
        assert found[name].device == wanted[name].device


def test_torch_load_of_deflated_and_big_endian_files_and_through_a_function(raw):
    torch.save({"w": weights(100, 400)}, raw / "usual.pt")
    with zipfile.ZipFile(raw / "usual.pt") as usual:
        for name, method in ("deflated.pt", zipfile.ZIP_DEFLATED), ("big.pt", zipfile.ZIP_STORED):
            with zipfile.ZipFile(raw / name, "w", method) as other:
                for entry in usual.namelist():
                    is_order = name == "big.pt" and entry.endswith("byteorder")
                    other.writestr(entry, b"big" if is_order else usual.read(entry))
    folder = packed(raw)
    for name in "deflated.pt", "big.pt":
        assert_same(torch.load(folder / name), torch.load(raw / name))
    assert_same(
        torch.load(folder / "usual.pt", lambda storage, _: storage.clone()), torch.load(raw / "usual.pt")
    )
    assert torch.load(folder / "usual.pt", "meta")["w"].is_meta


@pytest.mark.parametrize("is_external", [False, True])
def test_onnxruntime(raw, is_external):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(300, 300).float().numpy(), "w"))
    onnx.save(model, raw / "model.onnx", save_as_external_data=is_external, location="model.onnx.data")
    folder, x = packed(raw), {"x": np.ones((1, 300), np.float32)}
    found, wanted = (onnxruntime.InferenceSession(f / "model.onnx").run(None, x)[0] for f in (folder, raw))
    assert_same(found, wanted)
    if is_external:
        with pytest.raises(ArgumentError, match="weightpack mount"):
            onnxruntime.InferenceSession(folder / "model.onnx", onnxruntime.SessionOptions())


def save_onnx(folder, value, location, is_nested=False):
    """A model that gives the negation of its one tensor."""
    onnx = pytest.importorskip("onnx")
    branch = "b () => (float[400] z) { z = Neg(w) }"
    nested = f"c = Constant<value = bool {{1}}>() y = If<then_branch = {branch}, else_branch = {branch}>(c)"
    body = nested if is_nested else "y = Neg(w)"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g () => (float[400] y) {{ {body} }}'
    )
    for graph in [branch.g for branch in model.graph.node[1].attribute] if is_nested else [model.graph]:
        graph.initializer.append(onnx.numpy_helper.from_array(np.full(400, value, np.float32), "w"))
    model.metadata_props.add(key="location", value="/no/file")
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)


@pytest.mark.parametrize("case", ["long name", "missing", "nested"])
def test_onnxruntime_takes_no_data_from_the_current_folder(raw, tmp_path, monkeypatch, case):
    onnxruntime = pytest.importorskip("onnxruntime")
    location = "w" * (130 if case == "long name" else 1) + ".data"
    for folder, value in (raw, 1), (tmp_path / "other", 2):
        save_onnx(folder, value, location, is_nested=case == "nested")
    monkeypatch.chdir(tmp_path / "other")
    model = packed(raw) / "model.onnx"
    if case == "long name":
        assert onnxruntime.InferenceSession(model).run(None, {})[0][0] == -1
    elif case == "missing":
        model.with_name(location).unlink()
        with pytest.raises(FileNotFoundError, match=location):
            onnxruntime.InferenceSession(model)
    else:
        with pytest.raises(ArgumentError, match="main graph"):
            onnxruntime.InferenceSession(model)


def test_python_sees_the_original_files(raw):
    (raw / "part").mkdir()
    np.save(raw / "part/values.npy", np.arange(500_000))
    (raw / "notes.txt").write_text("text")
    folder, original = packed(raw), (raw / "part/values.npy").read_bytes()
    file = folder / "part/values.npy"

    def listings(root):
        walked = [(os.path.relpath(path, root), sorted(files)) for path, _, files in os.walk(root)]
        found = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        return walked, found, glob.glob("*/*.npy", root_dir=root), sorted(os.listdir(root / "part"))

    assert listings(folder) == listings(raw)
    assert (file.stat().st_size, os.access(file, os.R_OK), file.is_symlink()) == (len(original), True, False)
    assert file.read_bytes() == original
    with open(file, "rb") as opened:
        assert (opened.seek(-10, os.SEEK_END), opened.read(99), opened.read()) == (
            len(original) - 10,
            original[-10:],
            b"",
        )
    for mmap_mode in None, "r":
        assert_same(np.load(file, mmap_mode), np.arange(500_000))
    assert not (folder / "part/other.npy").exists()
    assert os.stat in os.supports_fd
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat
    assert Path(shutil.copytree(folder, raw.with_name("copy")), "part/values.npy").read_bytes() == original
    shutil.rmtree(folder)
    assert not folder.exists()


def on_disk(folder):
    with hidden():
        return sorted(os.listdir(folder))


@pytest.fixture
def last(raw):
    """An original in a packed folder, which holds one more."""
    for name in "last.pt", "other.pt":
        torch.save({"w": weights(9, 9)}, raw / name)
    return packed(raw) / "last.pt"


def test_an_original_is_removed_renamed_and_continued(raw, last):
    content, other = last.read_bytes(), last.with_name("other.pt")
    with pytest.raises(FileExistsError):
        last.open("xb")
    last.replace(other)
    assert (on_disk(last.parent), other.read_bytes()) == (["other.pt"], content)
    command("compress", "--in-place", last.parent)
    with other.open("ab") as file:
        file.write(b"more")
    assert (on_disk(last.parent), other.read_bytes()) == (["other.pt"], content + b"more")
    command("compress", "--in-place", last.parent)
    other.unlink(missing_ok=True)
    assert on_disk(last.parent) == []


@pytest.mark.parametrize("way", ["save", "open", "replace", "copy"])
def test_what_is_saved_over_an_original_is_what_loads(raw, last, way):
    new = {"w": weights(9, 9, seed=1)}
    torch.save(new, raw / "new.pt")
    {
        "save": lambda: torch.save(new, last),
        "open": lambda: last.write_bytes((raw / "new.pt").read_bytes()),
        "replace": lambda: (raw / "new.pt").replace(last),
        "copy": lambda: shutil.copy(raw / "new.pt", last),
    }[way]()
    assert on_disk(last.parent) == [".weightpack-manifest", "last.pt", "other.pt.wpk"]
    assert_same(torch.load(last), new)


@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
def test_a_model_is_saved_where_it_was_loaded(raw, shard_size):
    llama().save_pretrained(raw, max_shard_size=shard_size)
    model = AutoModelForCausalLM.from_pretrained(folder := packed(raw))
    model.lm_head.weight.data += 1
    model.save_pretrained(folder)
    assert_same(dict(AutoModelForCausalLM.from_pretrained(folder).state_dict()), dict(model.state_dict()))
    assert [name for name in on_disk(folder) if name.endswith(".wpk")] == []


def test_rounded_weights_keep_their_mark_when_restored(raw):
    llama().save_pretrained(raw)
    assert not hasattr(AutoModelForCausalLM.from_pretrained(raw).config, "weightpack_lossy")
    metadata = {"format": "pt", "weightpack.lossy": "rounded"}
    save_file(llama().state_dict(), raw / "model.safetensors", metadata)
    assert AutoModelForCausalLM.from_pretrained(raw).config.weightpack_lossy == "rounded"


def test_a_backup_and_a_base_outlast_a_program_that_writes_over_them(raw):
    old, file = {"w": weights(300, 200)}, raw / "model.safetensors"
    save_file(old, archive := raw / "model.safetensors.wpk")
    save_file(old, raw / "update.wpk", base=archive)
    with pytest.raises(ArgumentError, match=r"update\.wpk"):
        file.unlink()
    with pytest.warns(WeightpackWarning, match=r"update\.wpk"):
        safetensors.torch.save_file({"w": weights(3)}, file)
    (raw / "update.wpk").unlink()
    safetensors.torch.save_file({"w": weights(4)}, file)
    with pytest.raises(PermissionError, match="both plain and as"):
        file.unlink()
    assert_same(load_file(archive), old)


def test_copying_an_original_does_not_hold_it_in_memory(raw, last, monkeypatch):
    held = []
    monkeypatch.setattr(_native, "memory_file", held.append)
    assert Path(shutil.copy(last, raw / "copy.pt")).read_bytes() == (raw / "last.pt").read_bytes()
    assert held == []


def test_a_link_to_an_original_and_an_archives_own_name_load(raw, tmp_path):
    tensors = {"w": weights(300, 200)}
    torch.save(tensors, raw / "state.pt")
    safetensors.torch.save_file(tensors, raw / "model.safetensors")
    folder = packed(raw)
    for name, load in ("state.pt", torch.load), ("model.safetensors", safetensors.torch.load_file):
        (link := tmp_path / f"latest-{name}").symlink_to(folder / name)
        assert (link.exists(), link.is_symlink()) == (True, True)
        assert link.read_bytes() == (raw / name).read_bytes()
        assert_same(load(link), tensors)
        assert_same(load(folder / f"{name}.wpk"), tensors)
        link.unlink()


def test_archives_that_stand_for_no_file_are_listed_and_copied_as_they_are(raw, tmp_path):
    state = {"w": weights(300, 200)}
    save_state(state, raw / "step-1")
    assert_same(load_state(shutil.copytree(raw / "step-1", tmp_path / "best")), state)
    names = ["update-0.5.wpk", "update.wpk"]
    for name in names:
        save_file(state, raw / name)
    assert sorted(glob.glob("update*", root_dir=raw)) == names


def test_safetensors(raw, device):
    tensors = {"w": weights(300, 200), "b": weights(200).float()}
    safetensors.torch.save_file(tensors, raw / "model.safetensors", {"by": "us"})
    for path in packed(raw) / "model.safetensors", raw / "model.safetensors":
        assert_same(safetensors.torch.load_file(path, device), tensors)
        with safetensors.safe_open(path, framework="pt", device=device) as file:
            assert isinstance(file, safetensors.safe_open)
            assert (file.keys(), file.metadata()) == (["b", "w"], {"by": "us"})
            assert_same(file.get_slice("w")[5:9, ::2], tensors["w"][5:9, ::2])
        with safetensors.safe_open(path, "np") as file:
            assert_same(file.get_tensor("b"), tensors["b"].numpy())
    damage(raw.with_name("packed") / "model.safetensors.wpk")
    with pytest.raises(FormatError, match="checksum"):
        safetensors.torch.load_file(raw.with_name("packed") / "model.safetensors")


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_load(raw, is_zip):
    weight = weights(900, 900)
    state = {"model": {"w": weight, "row": weight[3]}, "epoch": 3}
    torch.save(state, raw / "state.pt", _use_new_zipfile_serialization=is_zip)
    folder = packed(raw)
    with open(folder / "state.pt", "rb") as file:
        for loaded in torch.load(folder / "state.pt", mmap=is_zip), torch.load(file):
            assert_same(loaded["model"], state["model"])
            assert loaded["epoch"] == 3
            assert loaded["model"]["row"].data_ptr() == loaded["model"]["w"][3].data_ptr()
    damage(folder / "state.pt.wpk")
    with pytest.raises(FormatError, match="checksum"):
        torch.load(folder / "state.pt")


def test_auto_model_and_pipeline(raw, pack, device):
    save_bert(raw)
    name = pack(raw)
    ours, theirs = (AutoModel.from_pretrained(source, device_map=device) for source in (name, raw))
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))
    ours, theirs = (transformers.pipeline("feature-extraction", str(source)) for source in (name, raw))
    assert ours("to be or not") == theirs("to be or not")


def test_peft(raw, pack, tmp_path):
    llama().save_pretrained(tmp_path / "base", max_shard_size="4KB")
    tuned = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    tuned.peft_config["default"].base_model_name_or_path = pack(tmp_path / "base")
    tuned.save_pretrained(raw, save_embedding_layers=False)
    name, added = pack(raw), llama()
    added.load_adapter(name)
    for ours in (
        peft.PeftModel.from_pretrained(llama(), name),
        AutoModelForCausalLM.from_pretrained(name),
        added,
    ):
        assert_same(ours(TOKENS).logits, tuned(TOKENS).logits)


def test_the_trainer_resumes(tmp_path):
    def train(output, resume=None, prepare=lambda _: None):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path / output, report_to=[], disable_tqdm=True, **settings
        )
        examples = [{"input_ids": TOKENS[0].roll(n), "labels": TOKENS[0]} for n in range(4)]
        trainer = transformers.Trainer(llama(), arguments, train_dataset=examples)
        prepare(trainer)
        trainer.train(resume_from_checkpoint=resume)
        return dict(trainer.model.state_dict())

    whole = train("first")
    assert_same(train("second", str(packed(tmp_path / "first/checkpoint-2"))), whole)
    train("third", prepare=pack_checkpoints)
    resume = tmp_path / "third/checkpoint-2"
    with pytest.raises(ArgumentError, match=r"call weightpack\.torch\.pack_checkpoints"):
        train("fourth", str(resume))
    # This is what the second release wrote.
    hint = "The state is in optimizer/. To resume, call weightpack.torch.pack_checkpoints(trainer).\n"
    (resume / "optimizer.pt").write_text(hint)
    assert_same(train("fifth", str(resume), pack_checkpoints), whole)


def test_sentence_transformers(raw, pack, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    save_bert(tmp_path / "bert")
    theirs = library.SentenceTransformer(
        modules=[Transformer(str(tmp_path / "bert")), Pooling(16), Dense(16, 8)]
    )
    theirs.save(str(raw), create_model_card=False)
    assert_same(library.SentenceTransformer(pack(raw)).encode("to be"), theirs.encode("to be"))


def test_timm(raw, pack):
    timm = pytest.importorskip("timm")
    theirs = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(theirs, raw, safe_serialization="both")
    name = pack(raw)
    ours = timm.create_model(f"{'local-dir' if os.path.isdir(name) else 'hf-hub'}:{name}", pretrained=True)
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_diffusers(raw, pack, variant):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [32],
    }
    for saved, size in (None, "10GB"), ("fp16", "100KB"):
        unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(
            raw, variant=saved, max_shard_size=size
        )
    name = pack(raw)
    ours, theirs = (
        diffusers.DiffusionPipeline.from_pretrained(source, variant=variant) for source in (name, raw)
    )
    assert_same(dict(ours.unet.state_dict()), dict(theirs.unet.state_dict()))
    part = diffusers.UNet2DModel.from_pretrained(name, subfolder="unet", variant=variant)
    assert_same(dict(part.state_dict()), dict(theirs.unet.state_dict()))


def test_a_folder_that_is_replaced_under_diffusers(raw, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    diffusers.PriorTransformer(1, 8, 1, 8).save_pretrained(raw)
    folder, make = packed(raw), diffusers.PriorTransformer.from_config

    def overtaken(*arguments, **options):
        compress(raw, folder, force=True)
        return make(*arguments, **options)

    monkeypatch.setattr(diffusers.PriorTransformer, "from_config", overtaken)
    with pytest.raises(OSError, match="changed while"):
        diffusers.PriorTransformer.from_pretrained(folder)


def test_the_hubs_listings_and_headers(raw, hub):
    llama().save_pretrained(raw, max_shard_size="4KB")
    hub.publish("owner/raw", raw)
    hub.publish("owner/packed", packed(raw))

    def answers(name):
        return (
            sorted(huggingface_hub.list_repo_files(name)),
            sorted(file.rfilename for file in huggingface_hub.model_info(name).siblings),
            sorted(path.removeprefix(name) for path in huggingface_hub.HfFileSystem().ls(name, detail=False)),
            huggingface_hub.get_safetensors_metadata(name),
            sorted(
                os.listdir(huggingface_hub.snapshot_download(name, ignore_patterns="*01-of-*.safetensors"))
            ),
        )

    assert answers("owner/packed") == answers("owner/raw")
