"""`from_pretrained(resident=...)`, against transformers on the raw folder."""

import copy

import pytest
import torch
import transformers

from resident_support import MODES, SMALL, compressed_names, device_of, generate, llama, pair, tokens
from support import assert_same, damage
from weightpack import ArgumentError, FormatError, compress, from_pretrained
from weightpack._resident.packing import Packer

every_mode = pytest.mark.parametrize("mode", MODES)


def mixtral():
    config = transformers.MixtralConfig(**SMALL, num_local_experts=4, num_experts_per_tok=1)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write(model, folder):
    model.save_pretrained(folder / "raw")
    compress(folder / "raw", folder / "packed")
    return folder / "raw", folder / "packed"


@every_mode
@pytest.mark.parametrize(("make", "dtype"), [(llama, "auto"), (llama, torch.float32), (mixtral, "auto")])
def test_generating_and_saving(mode, make, dtype, tmp_path, monkeypatch):
    raw, packed = write(make(), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(raw, dtype=dtype).to(device_of(mode))
    large = [name for name, weight in theirs.named_parameters() if weight.nbytes >= 32 << 10]
    adopt, on_arrival = Packer.adopt, []
    monkeypatch.setattr(
        Packer, "adopt", lambda *both: on_arrival.extend(compressed_names(both[1])) or adopt(*both)
    )
    ours = from_pretrained(packed, resident=mode, dtype=dtype)
    assert compressed_names(ours) == on_arrival == large
    assert_same(generate(ours, tokens(mode)), generate(theirs, tokens(mode)))

    for name, model in ("ours", ours), ("theirs", theirs):
        model.save_pretrained(tmp_path / name)
    is_equal = len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "theirs")}) == 1
    assert is_equal


def test_a_new_head_is_initialised(tmp_path):
    options = {"model_class": transformers.LlamaForSequenceClassification, "num_labels": 100}
    head = from_pretrained(write(llama(), tmp_path)[1], resident="cpu", **options).score.weight
    assert 0.015 < head.float().std() < 0.025


def test_bad_input(tmp_path):
    packed = write(llama(), tmp_path)[1]
    with pytest.raises(ArgumentError, match="one device"):
        from_pretrained(packed, resident="cpu", device_map="auto")
    damage(packed / "model.safetensors.wpk")
    with pytest.raises(FormatError, match=r"model\.safetensors\.wpk.*checksum"):
        from_pretrained(packed, resident="cpu")


@every_mode
def test_lora_trains_the_same(mode, tmp_path):
    peft = pytest.importorskip("peft")
    results, merged = [], []
    for model in pair(llama(), mode):
        torch.manual_seed(0)
        model.set_attn_implementation("eager")
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        trained = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}
        optimiser = torch.optim.SGD(trained.values(), lr=0.1)
        for _ in range(2):
            tuned(tokens(mode), labels=tokens(mode)).loss.backward()
            optimiser.step()
        results.append(trained)
        merged.append(tuned.merge_and_unload())
    assert all(weight.any() for weight in results[0].values())
    assert_same(*results)
    assert_same(merged[1].state_dict(), merged[0].state_dict())
    assert_same(generate(merged[1], tokens(mode)), generate(merged[0], tokens(mode)))
    assert "model.layers.0.self_attn.q_proj.weight" in compressed_names(merged[1])


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", ["lora", "ln_tuning"])
def test_layers_that_peft_copies_train_and_load(kind, tmp_path):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        "ln_tuning": peft.LNTuningConfig(target_modules=["q_proj"]),
    }[kind]
    theirs, ours = pair(llama(), "cpu")
    fresh, names, logits = copy.deepcopy(ours), compressed_names(ours), []
    for model in theirs, ours:
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, copy.deepcopy(config))
        tuned(tokens("cpu"), labels=tokens("cpu")).loss.backward()
        torch.optim.SGD(tuned.parameters(), lr=0.1).step()
        logits.append(tuned.requires_grad_(False)(tokens("cpu")).logits)
    assert_same(*logits)
    assert len(compressed_names(tuned)) == len(names)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_same(peft.PeftModel.from_pretrained(fresh, tmp_path)(tokens("cpu")).logits, logits[0])
