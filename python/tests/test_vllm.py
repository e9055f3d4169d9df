"""`--load-format weightpack` in the real vLLM, against its own loader on the raw folder."""

import json
import os
import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download

from support import HERE, damage
from weightpack import compress
from weightpack.torch import load_file, save_file

PYTHON = os.environ.get("WEIGHTPACK_VLLM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="it needs vLLM; set WEIGHTPACK_TEST_VLLM=1")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    raw = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    compress(raw, folder / "packed")
    damage(shutil.copytree(folder / "packed", folder / "damaged") / "model.safetensors.wpk")
    tensors = load_file(raw)
    del tensors["model.norm.weight"]
    save_file(tensors, shutil.copytree(folder / "packed", folder / "partial") / "model.safetensors.wpk")

    cases = {"theirs": f"safetensors={raw}", "plain": f"weightpack={raw}"}
    cases |= {name: f"weightpack={folder / name}" for name in ("packed", "damaged", "partial")}
    environment = os.environ | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    subprocess.run(
        [PYTHON, HERE / "in_vllm.py", folder / "results", *cases.values()], env=environment, check=True
    )
    return dict(zip(cases, json.loads((folder / "results").read_text()), strict=True))


@pytest.mark.parametrize("case", ["packed", "plain"])
def test_the_model_gets_the_same_weights(results, case):
    assert len(results["theirs"].get("hashes", ())) > 100, results["theirs"]
    assert results[case] == {"loader": "WeightpackModelLoader", "hashes": results["theirs"]["hashes"]}


def test_damage_and_missing_weights_stop_the_load(results):
    assert results["damaged"]["error"].startswith("FormatError")
    assert "model.safetensors.wpk: tensor" in results["damaged"]["error"]
    assert "model.norm.weight" in results["partial"]["error"]
