"""`weightpack cache`, on caches that the Hub's own client makes and goes on using."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import _shared_blobs
from safetensors.torch import save_file

import weightpack
from support import assert_same, weights
from weightpack._integrations import transformers as our_transformers
from weightpack._integrations import view

NAME = "owner/model"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def cache(hub, tmp_path):
    return tmp_path / "cache"


@pytest.fixture(params=["links", "shared store", "no links"])
def fetch(request, cache, monkeypatch):
    """Downloads a repository into a cache of each layout that the client has."""
    if request.param == "no links":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", True)

    def fetch(name):
        snapshot = Path(snapshot_download(name))
        if request.param == "shared store":
            # The mock has no Xet, whose downloads the client publishes so.
            for blob in sorted(snapshot.parent.parent.glob("blobs/*")):
                if not blob.is_symlink():
                    assert _shared_blobs.publish_blob_to_shared_store(
                        blob_path=str(blob),
                        xet_hash=hashlib.sha256(blob.name.encode()).hexdigest(),
                        cache_dir=cache,
                        expected_size=blob.stat().st_size,
                    )
        return snapshot

    fetch.layout = request.param
    return fetch


@pytest.fixture
def model(hub, tmp_path):
    """A sharded model on the Hub, beside other weights that transformers would turn to."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, vocab_size=200)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path / "raw", max_shard_size="20kB")
    torch.save(transformers.LlamaForCausalLM(config).state_dict(), tmp_path / "raw/pytorch_model.bin")
    hub.publish(NAME, tmp_path / "raw")
    return model


def command(cache, action):
    return [sys.executable, "-m", "weightpack", "cache", action, "--quiet", "--cache-dir", cache]


def convert(cache, action):
    subprocess.run(command(cache, action), check=True)
    assert not scan_cache_dir(cache).warnings


def contents(cache):
    """The client's notes of absent files and its locks hold nothing."""
    paths = [path for path in cache.rglob("*") if not {".locks", ".no_exist"} & set(path.parts)]
    paths = [path for path in paths if path.suffix != ".lock" and not path.is_dir()]
    return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}


def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, **options).state_dict()


def test_a_packed_cache_is_smaller_serves_with_no_download_and_is_undone(cache, hub, model, fetch):
    snapshot = fetch(NAME)
    before, size = contents(cache), scan_cache_dir(cache).size_on_disk
    convert(cache, "compress")
    assert scan_cache_dir(cache).size_on_disk < 0.9 * size
    hub.requests.clear()
    our_transformers.hooks.install()
    with view.showing():
        assert_same(load(), model.state_dict())
        assert_same(load(local_files_only=True), model.state_dict())
        for options in {}, {"local_files_only": True}, {"revision": snapshot.name}:
            assert huggingface_hub.snapshot_download(NAME, **options) == str(snapshot)
            path = huggingface_hub.hf_hub_download(NAME, "pytorch_model.bin", **options)
            assert Path(path).read_bytes() == hub.repositories[NAME]["pytorch_model.bin"]
        copy = huggingface_hub.hf_hub_download(NAME, "pytorch_model.bin", local_dir=cache.parent / "copy")
    assert Path(copy).read_bytes() == hub.repositories[NAME]["pytorch_model.bin"]
    assert_same(weightpack.from_pretrained(NAME).state_dict(), model.state_dict())
    assert hub.downloads() == []
    convert(cache, "decompress")
    assert contents(cache) == before


@pytest.mark.parametrize("action", ["compress", "decompress"])
def test_another_program_gets_the_right_model_or_an_error(action, cache, model, fetch):
    fetch(NAME)
    size = scan_cache_dir(cache).size_on_disk
    convert(cache, "compress")
    with pytest.raises(OSError, match=r"cached files|does not appear"):
        load(local_files_only=True)
    assert_same(load(), model.state_dict())
    # Both forms of its shards are there now.
    assert_same(weightpack.from_pretrained(NAME).state_dict(), model.state_dict())
    convert(cache, action)
    assert_same(weightpack.from_pretrained(NAME, local_files_only=True).state_dict(), model.state_dict())
    convert(cache, "decompress")
    assert scan_cache_dir(cache).size_on_disk == size


def test_a_new_revision_reuses_packed_files_and_either_can_be_deleted(cache, hub, model, fetch, tmp_path):
    if fetch.layout == "no links":
        pytest.skip("without links the client downloads each revision whole")
    old = fetch(NAME)
    convert(cache, "compress")
    (tmp_path / "raw/README.md").write_text("new")
    hub.publish(NAME, tmp_path / "raw")
    hub.requests.clear()
    with view.showing():
        huggingface_hub.snapshot_download(NAME)
    assert hub.downloads() == ["README.md"]
    scan_cache_dir(cache).delete_revisions(old.name).execute()
    assert_same(weightpack.from_pretrained(NAME, local_files_only=True).state_dict(), model.state_dict())
    (repository,) = scan_cache_dir(cache).repos
    scan_cache_dir(cache).delete_revisions(*(kept.commit_hash for kept in repository.revisions)).execute()
    assert scan_cache_dir(cache).size_on_disk == 0


def test_a_packed_repositorys_own_archives_stay(cache, hub, model, fetch, tmp_path):
    weightpack.compress(tmp_path / "raw", tmp_path / "packed")
    hub.publish("owner/packed", tmp_path / "packed")
    fetch("owner/packed")
    before = contents(cache)
    for action in "compress", "decompress":
        convert(cache, action)
        assert contents(cache) == before


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_a_torchscript_file_still_loads(cache, hub, tmp_path):
    (tmp_path / "raw").mkdir()
    layer = torch.nn.Linear(4, 4)
    torch.jit.save(torch.jit.trace(layer, torch.ones(4)), tmp_path / "raw/traced.pt")
    hub.publish(NAME, tmp_path / "raw")
    path = hf_hub_download(NAME, "traced.pt")
    convert(cache, "compress")
    assert not os.path.exists(path)
    with view.showing():
        assert_same(torch.jit.load(huggingface_hub.hf_hub_download(NAME, "traced.pt")).weight, layer.weight)


@pytest.mark.parametrize("action", ["compress", "decompress"])
def test_programs_may_download_meanwhile(action, cache, hub, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    for seed in range(24):
        save_file({"w": weights(64, 256, seed=seed)}, raw / f"{seed}.safetensors")
    revisions = {}

    def download():
        save_file({"w": weights(64, seed=100 + len(revisions))}, raw / "changing.safetensors")
        hub.publish(NAME, raw)
        revisions[Path(snapshot_download(NAME, max_workers=4))] = hub.repositories[NAME]

    download()
    if action == "decompress":
        convert(cache, "compress")
    with subprocess.Popen(command(cache, action)) as job:
        while job.poll() is None:
            download()
    assert (job.returncode, len(revisions) > 1) == (0, True)
    convert(cache, action)
    with view.showing():
        for snapshot, files in revisions.items():
            assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == files
    assert not list(cache.rglob("*.safetensors" if action == "compress" else "*.wpk"))
