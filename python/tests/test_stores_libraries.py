"""`from_pretrained` from an object store, against transformers on the raw folder."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from support import assert_same
from test_vllm import PYTHON, in_vllm
from weightpack import compress, decompress, from_pretrained
from weightpack._core import Place
from weightpack.torch import load_file


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_model(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=300)).bfloat16()
    model.save_pretrained(folder, max_shard_size="120KB")
    return dict(model.state_dict())


@pytest.mark.parametrize("upload", [compress, decompress], ids=["packed", "plain"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_model_loads_with_no_weights_on_the_disk(upload, is_pickled, bucket, cache, tmp_path):
    raw = tmp_path / "raw/part"
    state = save_model(raw)
    if is_pickled:
        torch.save(load_file(raw), raw / "pytorch_model.bin")
        for file in raw.glob("model*"):
            file.unlink()
    upload(raw.parent, f"{bucket}/m")
    assert_same(dict(from_pretrained(f"{bucket}/m/part").state_dict()), state)
    assert_same(dict(from_pretrained(Path(f"{bucket}/m"), subfolder="part").state_dict()), state)
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) < 20_000


def test_a_model_that_was_replaced_is_read_anew(bucket, tmp_path):
    for seed in 0, 1:
        state = save_model(tmp_path / "raw", seed)
        config = json.loads((tmp_path / "raw/config.json").read_text())
        (tmp_path / "raw/config.json").write_text(json.dumps(config | {"note": seed}))
        compress(tmp_path / "raw", f"{bucket}/m", force=True)
        model = from_pretrained(f"{bucket}/m")
        assert model.config.note == seed
        assert_same(dict(model.state_dict()), state)


def test_weights_newer_than_their_configuration_are_refused(bucket, tmp_path):
    save_model(tmp_path / "old")
    save_model(tmp_path / "new", seed=1)
    compress(tmp_path / "old", f"{bucket}/m")

    class Late(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, **options):
            compress(tmp_path / "new", f"{bucket}/m", force=True)
            return transformers.LlamaForCausalLM.from_pretrained(*arguments, **options)

    with pytest.raises(OSError, match="changed while"):
        from_pretrained(f"{bucket}/m", model_class=Late)


def test_what_is_missing_is_named_by_its_address(bucket, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{bucket}/absent"):
        from_pretrained(f"{bucket}/absent")
    save_model(tmp_path / "raw")
    compress(tmp_path / "raw", f"{bucket}/m")
    shard = next(entry.name for entry in Place(bucket).list("m") if entry.name.endswith(".wpk"))
    Place(bucket).delete(f"m/{shard}")
    with pytest.raises(OSError, match=f"{bucket}/m/{shard}"):
        from_pretrained(f"{bucket}/m")


@pytest.mark.skipif(not PYTHON, reason="it needs vLLM; set WEIGHTPACK_TEST_VLLM=1")
@pytest.mark.timeout(600)
def test_vllm_builds_the_same_model_from_a_store(bucket, tmp_path):
    save_model(tmp_path / "raw")
    compress(tmp_path / "raw", f"{bucket}/packed")
    decompress(tmp_path / "raw", f"{bucket}/plain")
    local, *in_store = in_vllm(
        tmp_path, "weightpack", ["raw", f"{bucket}/packed", f"{bucket}/plain"]
    ).values()
    assert local["hashes"]
    assert in_store == [local, local]
