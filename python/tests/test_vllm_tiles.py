"""`--quantization weightpack` in the real vLLM, without a GPU. The cases are in `in_vllm_tiles.py`."""

import json
import os
import subprocess

import pytest

from support import HERE
from test_mock_gpu import mock, unified  # noqa: F401

PYTHON = os.environ.get("WEIGHTPACK_VLLM_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="it needs vLLM; set WEIGHTPACK_TEST_VLLM=1"),
    pytest.mark.timeout(1800),
]
LOADS = ["dense", "experts", "architectures", "gathered_weights"]
REFUSALS = ["no_gpu", "missing_weights", "other_dtypes", "other_settings"]


@pytest.fixture(scope="module")
def failures(unified, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("tiles")
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    subprocess.run(
        [PYTHON, HERE / "in_vllm_tiles.py", folder], env=os.environ | unified | settings, check=True
    )
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("case", LOADS + REFUSALS)
def test_on_the_cpu_platform(failures, case):
    assert failures[case] is None, failures[case]
