"""`--quantization weightpack` in the real vLLM, on a GPU. The raw cases show that the bound is a fair one."""

import os
import subprocess

import pytest

from support import HERE, needs_gpu
from vllm_environment import OFFLINE, PYTHON, needs_vllm

CASES = [
    "raw_dense",
    "raw_experts",
    "dense",
    "experts",
    "experts_bias",
    "latent",
    "dense_lora",
    "experts_lora",
    "speculative",
]


@needs_vllm
@needs_gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES)
def test_the_served_model_is_the_model(case, tmp_path):
    subprocess.run([PYTHON, HERE / "on_vllm_gpu.py", case, tmp_path], env=os.environ | OFFLINE, check=True)
