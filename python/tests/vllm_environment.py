"""How the tests start vLLM, which has an environment of its own."""

import os

import pytest

PYTHON = os.environ.get("WEIGHTPACK_VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not PYTHON, reason="it needs vLLM; set WEIGHTPACK_TEST_VLLM=1")
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ON_CPU = OFFLINE | {"VLLM_TARGET_DEVICE": "cpu"}
