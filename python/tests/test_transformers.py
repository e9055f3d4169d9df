"""`from_pretrained`, against transformers on the raw folder."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import weightpack._core.loading
from support import assert_same, damage, unavailable
from weightpack import ArgumentError, FormatError, compress, from_pretrained

TOKENS = torch.tensor([[5, 9, 2, 44]])
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 300,
}


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))

    def layout(model):
        first = {}
        return {
            name: (p.device, first.setdefault(p, name))
            for name, p in model.named_parameters(remove_duplicate=False)
        }

    assert layout(ours) == layout(theirs)
    assert not ours.training
    if theirs.can_generate():
        assert ours.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()


def write(model, folder, **options):
    model.save_pretrained(folder / "raw", **options)
    compress(folder / "raw", folder / "packed")
    return folder / "raw", folder / "packed"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True))
    model.generation_config.max_new_tokens = 7
    return write(model.bfloat16(), tmp_path_factory.mktemp("llama"), max_shard_size="100KB")


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"input_ids": TOKENS}),
        ("google-t5/t5-small", {"input_ids": TOKENS}),
        ("openai/whisper-tiny", {"input_features": torch.zeros(1, 80, 3000)}),
    ],
)
def test_real_models(name, inputs, tmp_path, device):
    try:
        raw = snapshot_download(
            name, allow_patterns=["config.json", "generation_config.json", "model.safetensors"]
        )
    except Exception as error:
        unavailable(f"{name} cannot be fetched: {error}")
    compress(raw, tmp_path / "packed")
    files = sorted(tmp_path.rglob("*"))
    ours = from_pretrained(tmp_path / "packed", device_map=device)
    theirs = type(ours).from_pretrained(raw, device_map=device)
    assert type(ours).__name__ in theirs.config.architectures
    assert_same_model(ours, theirs)
    inputs = {key: value.to(device) for key, value in inputs.items()}
    assert torch.equal(
        *(model.generate(**inputs, max_new_tokens=4, do_sample=False) for model in (ours, theirs))
    )
    assert sorted(tmp_path.rglob("*")) == files
    assert_same_model(from_pretrained(name, device_map=device), theirs)
    shutil.rmtree(tmp_path / "packed")


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float32}, {"dtype": "auto"}, {"num_hidden_layers": 1}]
)
@pytest.mark.parametrize("read_ahead", [1, 30_000, 1 << 28])
def test_shards_ties_and_dtypes(llama, options, read_ahead, device, monkeypatch):
    monkeypatch.setattr(weightpack._core.loading, "BATCH", read_ahead)
    raw, packed = llama
    assert len(list(packed.glob("*.wpk"))) > 1
    ours = from_pretrained(packed, device_map=device, **options)
    assert_same_model(
        ours, transformers.AutoModelForCausalLM.from_pretrained(raw, device_map=device, **options)
    )
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert (ours.name_or_path, ours.generation_config.max_new_tokens) == (str(packed), 7)


@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
def test_a_model_spread_over_devices(llama, tmp_path, device, elsewhere):
    places = {
        f"model.{part}": device for part in ("embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb")
    }
    options = {
        "device_map": {**places, "lm_head": device, "model.layers.1": elsewhere},
        "offload_folder": tmp_path,
    }
    ours = from_pretrained(llama[1], **options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama[0], **options)
    assert [p.device for p in ours.parameters()] == [p.device for p in theirs.parameters()]
    assert_same(ours(TOKENS.to(device)).logits, theirs(TOKENS.to(device)).logits)


def test_weights_that_transformers_merges_while_loading(tmp_path, device):
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=11)
    raw, packed = write(transformers.MixtralForCausalLM(config), tmp_path)
    theirs = transformers.MixtralForCausalLM.from_pretrained(
        raw, device_map="auto" if device != "cpu" else None
    )
    assert_same_model(from_pretrained(packed, device_map="auto" if device != "cpu" else None), theirs)


@pytest.mark.parametrize("model_class", [transformers.AutoModel, transformers.LlamaModel])
def test_another_class_and_loading_info(llama, model_class):
    ours, info = from_pretrained(
        llama[1], model_class=model_class, output_loading_info=True, attn_implementation="eager"
    )
    assert_same_model(ours, transformers.LlamaModel.from_pretrained(llama[0]))
    assert (ours.config._attn_implementation, set(info["missing_keys"])) == ("eager", set())


def test_a_variant_in_a_subfolder_with_no_dtype_in_its_configuration(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).half().eval()
    _, packed = write(model, tmp_path, variant="fp16")
    config = json.loads((packed / "config.json").read_text())
    del config["dtype"]
    (packed / "config.json").write_text(json.dumps(config))
    assert_same(
        dict(from_pretrained(tmp_path, subfolder="packed", variant="fp16").state_dict()),
        dict(model.state_dict()),
    )


@pytest.mark.parametrize("name", ["owner/model", "hf://owner/model@main"])
def test_a_packed_repository_in_the_hub_cache(llama, tmp_path, name):
    repository, commit = tmp_path / "models--owner--model", "1" * 40
    shutil.copytree(llama[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    ours = from_pretrained(name, cache_dir=tmp_path, local_files_only=True)
    assert_same_model(ours, transformers.AutoModelForCausalLM.from_pretrained(llama[0]))


def test_a_model_with_its_own_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama[1], tmp_path / "custom")
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ArgumentError, match="trust_remote_code"):
        from_pretrained(folder)
    ours = from_pretrained(folder, trust_remote_code=True)
    assert type(ours).__name__ == "Own"
    assert_same(dict(ours.state_dict()), dict(from_pretrained(llama[1]).state_dict()))


def test_bad_folders(llama, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(tmp_path / "absent")
    folder = shutil.copytree(llama[1], tmp_path / "broken")
    shard = sorted(folder.glob("*.wpk"))[1]
    damage(shard)
    with pytest.raises(FormatError, match=shard.name):
        from_pretrained(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.stem):
        from_pretrained(folder)


def test_damage_in_weights_that_are_merged(tmp_path):
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2)
    _, packed = write(transformers.MixtralForCausalLM(config), tmp_path)
    damage(packed / "model.safetensors.wpk")
    with pytest.raises(FormatError, match="experts"):
        from_pretrained(packed)
