"""`from_pretrained` lets transformers choose and read the files."""

import builtins
import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file as load_plain
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from resident_support import compressed_names
from support import assert_same, command, damage
from weightpack import FormatError, WeightpackError, compress, from_pretrained
from weightpack._integrations.transformers.deferred import Weights

TOKENS = torch.tensor([[5, 9, 2, 44]])
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}


def llama(seed=0):
    torch.manual_seed(seed)
    return LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, vocab_size=64)).eval()


def assert_same_weights(ours, theirs):
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.fixture
def raw(tmp_path):
    llama().save_pretrained(tmp_path / "raw", max_shard_size="200KB")
    return tmp_path / "raw"


def packed(folder, **options):
    compress(folder, output := folder.with_suffix(".wpk"), force=True, **options)
    return output


def save_pickled(model, folder):
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("resident", [None, "cpu"])
def test_an_adapter_leads_to_its_packed_base(raw, tmp_path, resident):
    tuned = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    tuned.peft_config["default"].base_model_name_or_path = str(packed(raw))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ours = from_pretrained(packed(tmp_path / "adapter"), resident=resident)
    assert_same(ours(TOKENS).logits, tuned(TOKENS).logits)
    assert not torch.equal(ours(TOKENS).logits, llama()(TOKENS).logits)
    assert bool(compressed_names(ours)) == bool(resident)


def test_pickled_weights_are_decoded_where_they_are_wanted(tmp_path, device, monkeypatch):
    folder, load, loaded = packed(save_pickled(llama(), tmp_path / "raw")), Weights.load, []
    monkeypatch.setattr(Weights, "load", lambda *given: loaded.append(given[1].name) or load(*given))
    assert_same_weights(from_pretrained(folder, device_map=device), llama())
    assert sorted(loaded) == sorted(llama().state_dict())


def test_a_gguf_file(tmp_path):
    (folder := tmp_path / "raw").mkdir()
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_name("tiny")
    for key, value in {
        "block_count": 1,
        "context_length": 32,
        "embedding_length": 128,
        "feed_forward_length": 128,
        "head_count": 4,
        "head_count_kv": 4,
        "rope_dimension_count": 32,
        "vocab_size": 64,
        "layer_norm_rms_eps": 1e-6,
    }.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in llama().state_dict().items():
        kind = gguf.GGMLQuantizationType.Q8_0 if "mlp" in name else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    theirs = AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf")
    assert_same_weights(from_pretrained(packed(folder), gguf_file="model.gguf"), theirs)
    assert_same(theirs.lm_head.weight.float(), llama().lm_head.weight)


def test_a_model_reads_its_own_folder_while_it_is_built(raw):
    class WithSpeakers(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.speakers = torch.load(os.path.join(config._name_or_path, "speakers.pt"), mmap=True)

    torch.save({"alto": torch.arange(5)}, raw / "speakers.pt")
    assert from_pretrained(packed(raw), model_class=WithSpeakers).speakers["alto"].tolist() == [0, 1, 2, 3, 4]


def test_a_file_that_fails_stops_the_load_even_if_the_library_goes_on(raw):
    class Careless(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            try:
                self.extra = torch.load(os.path.join(config._name_or_path, "extra.pt"))
            except Exception:
                self.extra = None

    torch.save(torch.randn(100_000), raw / "extra.pt")
    damage((folder := packed(raw)) / "extra.pt.wpk")
    with pytest.raises(FormatError, match=r"extra\.pt\.wpk"):
        from_pretrained(folder, model_class=Careless)


def test_generation_settings_among_the_arguments(raw):
    theirs = LlamaForCausalLM.from_pretrained(raw, eos_token_id=7)
    ours = from_pretrained(packed(raw), eos_token_id=7)
    assert ours.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()
    assert ours.config.eos_token_id == 7


def test_zero3_gets_real_tensors(raw, monkeypatch):
    """DeepSpeed is not installed, so this stands in for the one function that gives it the weights."""

    def load(model, state_dict, *_rest):
        model.load_state_dict(state_dict, assign=True)
        for weight in model.parameters():
            weight._is_hf_initialized = True
        return [], set()

    def is_enabled():
        return sys._getframe(1).f_code.co_name == "_load_pretrained_model"

    monkeypatch.setattr(transformers.modeling_utils, "_load_state_dict_into_zero3_model", load)
    monkeypatch.setattr(transformers.modeling_utils, "is_deepspeed_zero3_enabled", is_enabled)
    monkeypatch.setattr(transformers.integrations, "is_deepspeed_zero3_enabled", is_enabled)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    assert_same_weights(from_pretrained(packed(raw)), llama())


def test_offloaded_weights_are_read_from_the_archives(raw):
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= {f"model.{part}": "cpu" for part in ("embed_tokens", "norm", "rotary_emb")}
    ours = from_pretrained(packed(raw), device_map=places)
    assert ours.model.layers[0].mlp.up_proj.weight.is_meta
    with ThreadPoolExecutor() as pool:
        assert_same(pool.submit(ours, TOKENS).result().logits, llama()(TOKENS).logits)


def test_differences_from_a_base_and_rounded_weights(raw, tmp_path):
    tuned = llama()
    tuned.lm_head.weight.data *= 1.01
    tuned.save_pretrained(tmp_path / "tuned")
    ours = from_pretrained(packed(tmp_path / "tuned", base=raw), base=raw)
    assert_same_weights(ours, tuned)
    assert not hasattr(ours.config, "weightpack_lossy")
    wide = LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | {"intermediate_size": 8192}, vocab_size=64))
    wide.save_pretrained(tmp_path / "wide")
    assert "4" in from_pretrained(packed(tmp_path / "wide", bits=4)).config.weightpack_lossy


def test_a_lost_archive_does_not_give_way_to_other_weights(tmp_path):
    llama().save_pretrained(save_pickled(llama(1), tmp_path / "raw"))
    (folder := packed(tmp_path / "raw")).joinpath("model.safetensors.wpk").unlink()
    with pytest.raises((OSError, WeightpackError), match=r"model\.safetensors"):
        from_pretrained(folder)


def test_an_archive_that_an_earlier_upload_left_behind(raw, tmp_path, hub):
    llama(1).save_pretrained(tmp_path / "old")
    shutil.copy(packed(tmp_path / "old") / "model.safetensors.wpk", folder := packed(raw))
    hub.publish("owner/model", folder)
    for name in folder, "owner/model":
        with pytest.raises(WeightpackError, match=r"model\.safetensors\.wpk.*in place of"):
            from_pretrained(name)


def test_a_plain_file_beside_its_archive(raw, tmp_path, hub):
    folder, shard = packed(raw), min(raw.glob("*.safetensors")).name
    shutil.copy(raw / shard, folder)
    hub.publish("owner/same", folder)
    for name in folder, "owner/same":
        assert_same_weights(from_pretrained(name), llama())
    llama(1).save_pretrained(tmp_path / "other", max_shard_size="200KB")
    shutil.copy(tmp_path / "other" / shard, folder)
    hub.publish("owner/stale", folder)
    for name in folder, "owner/stale":
        with pytest.raises(WeightpackError, match=rf"{shard}\.wpk"):
            from_pretrained(name)


def test_a_folder_that_is_replaced_during_the_load(raw, tmp_path):
    folder = packed(raw)
    llama(1).save_pretrained(tmp_path / "other", max_shard_size="200KB")

    class Overtaken(LlamaForCausalLM):
        def __init__(self, config):
            compress(tmp_path / "other", folder, force=True)
            super().__init__(config)

    with pytest.raises((OSError, WeightpackError), match=r"raw\.wpk"):
        from_pretrained(folder, model_class=Overtaken)


def test_only_the_loading_thread_sees_the_original_files(raw):
    folder, functions, seen = packed(raw), (builtins.open, os.stat, os.scandir), []

    def look():
        seen.append(len(list(folder.glob("*.safetensors"))))

    class Looking(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            look()
            (other := threading.Thread(target=look)).start()
            other.join()

    from_pretrained(folder, model_class=Looking)
    look()
    assert seen == [len(list(raw.glob("*.safetensors"))), 0, 0]
    assert all(
        now is before for now, before in zip((builtins.open, os.stat, os.scandir), functions, strict=True)
    )
    with pytest.raises(FileNotFoundError):
        load_plain(folder / min(raw.glob("*.safetensors")).name)


def test_a_load_outlasts_another_in_a_second_thread(raw, tmp_path):
    llama(1).save_pretrained(tmp_path / "other")
    other, models = packed(tmp_path / "other"), []

    class Interrupted(LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            with ThreadPoolExecutor() as pool:
                models.append(pool.submit(from_pretrained, other).result())
            return LlamaForCausalLM.from_pretrained(*arguments, **options)

    assert_same_weights(from_pretrained(packed(raw), model_class=Interrupted), llama())
    assert_same_weights(models[0], llama(1))


def test_the_hub_sends_only_the_chosen_archives(raw, hub):
    torch.save(llama(1).state_dict(), raw / "pytorch_model.bin")
    hub.publish("owner/model", packed(raw))
    assert_same_weights(from_pretrained("owner/model"), llama())
    shards = sorted(f"{path.name}.wpk" for path in raw.glob("*.safetensors"))
    assert [name for name in hub.downloads() if not name.endswith((".json", "-manifest"))] == shards


@pytest.mark.parametrize("address", ["hf://owner/model/part", "hf://models/owner/model@main/part/"])
def test_an_address_with_a_folder(address, tmp_path, hub):
    llama().save_pretrained(tmp_path / "raw/part")
    hub.publish("owner/model", packed(tmp_path / "raw"))
    assert_same_weights(from_pretrained(address), llama())


@pytest.mark.parametrize(
    "address", ["hf://me:s3cret@owner/model", "hf://s3cret@owner/model", "hf://owner/model@main?key=s3cret"]
)
def test_an_address_keeps_its_secrets(address, hub):
    with pytest.raises(WeightpackError, match="in a folder, on the Hub or in a store") as caught:
        from_pretrained(address)
    assert "s3cret" not in str(caught.value)


def test_weights_that_zstd_compressed(tmp_path):
    llama().save_pretrained(tmp_path)
    command("zstd", "-q", "--rm", tmp_path / "model.safetensors")
    assert_same_weights(from_pretrained(tmp_path), llama())


def test_the_hubs_offline_and_token_switches(raw, hub, monkeypatch):
    hub.publish("owner/model", packed(raw))
    hub.publish("owner/other", packed(raw))
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    from_pretrained("owner/other")
    assert all("authorization" in request.headers for request in hub.requests)

    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    from_pretrained("owner/model")
    assert hub.requests
    assert not any("authorization" in request.headers for request in hub.requests)

    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(from_pretrained("owner/model"), llama())
    with pytest.raises(OSError, match="couldn't connect"):
        from_pretrained("owner/uncached")
    assert hub.requests == []


def test_an_edited_configuration(raw):
    path = packed(raw) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.5}))
    assert from_pretrained(path.parent).config.rms_norm_eps == 0.5


def test_a_configuration_that_names_no_class_leaves_that_to_the_folder(raw):
    config = transformers.LlamaConfig(**SHAPE, vocab_size=64)
    assert_same_weights(from_pretrained(packed(raw), config=config), llama())
