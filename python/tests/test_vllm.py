"""`--load-format weightpack` in the real vLLM, against its own loader on the raw folder."""

import json
import os
import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download

from support import HERE, damage
from vllm_environment import ON_CPU, PYTHON, needs_vllm
from vllm_layouts import LAYOUTS
from weightpack import compress
from weightpack.torch import load_file, save_file

pytestmark = [needs_vllm, pytest.mark.timeout(1800)]
NAMES = [layout.__name__ for layout in LAYOUTS]


def in_vllm(folder, load_format, models):
    """Each format has a process of its own, since ours changes what all of vLLM sees."""
    environment = os.environ | ON_CPU | {"HF_HUB_CACHE": str(folder / "cache")}
    output = folder / f"{load_format}.json"
    command = [PYTHON, HERE / "in_vllm.py", output, load_format, *models]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return dict(zip(models, json.loads(output.read_text()), strict=True))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    raw, packed = folder / "raw", folder / "packed"
    real = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    shutil.copytree(real, raw / "real")
    for layout in LAYOUTS:
        layout(raw / layout.__name__)
    tensors = load_file(shutil.copytree(raw / "no_dtype", raw / "partial"))
    del tensors["model.norm.weight"]
    save_file(tensors, raw / "partial/model.safetensors")
    compress(raw, packed)
    damage(shutil.copytree(packed / "no_dtype", packed / "damaged") / "model.safetensors.wpk")
    damage(
        shutil.copytree(packed / "projector", packed / "damaged_projector") / "2_Dense/model.safetensors.wpk"
    )

    theirs = in_vllm(folder, "auto", [f"raw/{name}" for name in ("real", *NAMES)])
    models = [f"packed/{name}" for name in ("real", *NAMES, "partial", "damaged", "damaged_projector")]
    models += [f"hub/{name}" for name in NAMES] + ["raw/real", "raw/secondary_files"]
    return theirs, in_vllm(folder, "weightpack", models)


@pytest.mark.parametrize(
    "model",
    [f"{place}/{name}" for place in ("packed", "hub") for name in NAMES]
    + ["packed/real", "raw/real", "raw/secondary_files"],
)
def test_the_model_gets_the_same_weights(results, model):
    theirs = results[0][f"raw/{model.partition('/')[2]}"]
    assert theirs.get("hashes"), theirs
    assert results[1][model] == theirs | {"loader": "WeightpackModelLoader"}


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("projector", "projector.0.weight"),
        ("untied_head", "lm_head.weight"),
        ("secondary_files", "colbert_linear"),
        ("partly_quantised", "down_proj.qweight"),
        ("partly_quantised", "o_proj.weight"),
    ],
)
def test_the_layouts_show_what_they_are_meant_to(results, name, sign):
    if name == "untied_head" and os.environ.get("WEIGHTPACK_TEST_VLLM") == "0.26.0":
        pytest.skip("that vLLM ties the head whatever the checkpoint holds")
    assert any(sign in weight for weight in results[0][f"raw/{name}"]["hashes"])


def test_damage_and_missing_weights_stop_the_load(results):
    for name in "damaged", "damaged_projector":
        assert results[1][f"packed/{name}"]["error"].startswith("FormatError")
        assert "model.safetensors.wpk: " in results[1][f"packed/{name}"]["error"]
    assert "model.norm.weight" in results[1]["packed/partial"]["error"]
