"""`--quantization weightpack` in the real vLLM, on a GPU. The raw cases show that the bound is a fair one."""

import os
import subprocess

import pytest
import torch

from support import HERE

PYTHON = os.environ.get("WEIGHTPACK_VLLM_PYTHON")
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


@pytest.mark.skipif(not PYTHON, reason="it needs vLLM; set WEIGHTPACK_TEST_VLLM=1")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES)
def test_the_served_model_is_the_model(case, tmp_path):
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    subprocess.run([PYTHON, HERE / "on_vllm_gpu.py", case, tmp_path], env=environment, check=True)
