"""`--quantization weightpack` in the real vLLM, without a GPU.

The cases are in `in_vllm_tiles.py` and, for several workers, `in_vllm_ranks.py`.
"""

import json
import os
import subprocess

import pytest

from support import HERE
from test_mock_gpu import mock, unified  # noqa: F401
from vllm_environment import ON_CPU, PYTHON, needs_vllm

pytestmark = [needs_vllm, pytest.mark.timeout(1800)]
LOADS = ["dense", "experts", "architectures", "gathered_weights", "few_reads"]
REFUSALS = [
    "no_gpu",
    "missing_weights",
    "missing_raw_matrix",
    "missing_on_reload",
    "other_dtypes",
    "other_settings",
]
RELOADS = [
    "failed_reload_of_tiles",
    "failed_layerwise_reload",
    "failed_direct_reload",
    "other_dtype_on_reload",
]
RELOADS += ["failed_reload_in_kernel_format", "reload_after_an_abandoned_one", "reload_from_no_files"]
RANKS = ["tensor_parallel", "pipeline_parallel", "expert_parallel", "experts_in_slices"]


def failures_of(script, folder, environment):
    subprocess.run([PYTHON, HERE / script, folder], env=os.environ | environment | ON_CPU, check=True)
    return json.loads((folder / "failures.json").read_text())


@pytest.fixture(scope="module")
def failures(unified, tmp_path_factory):  # noqa: F811
    return failures_of("in_vllm_tiles.py", tmp_path_factory.mktemp("tiles"), unified)


@pytest.fixture(scope="module")
def failures_of_ranks(unified, tmp_path_factory):  # noqa: F811
    return failures_of("in_vllm_ranks.py", tmp_path_factory.mktemp("ranks"), unified)


@pytest.mark.parametrize("case", LOADS + REFUSALS + RELOADS)
def test_on_the_cpu_platform(failures, case):
    assert failures[case] is None, failures[case]


@pytest.mark.parametrize("case", RANKS)
def test_on_two_workers(failures_of_ranks, case):
    assert failures_of_ranks[case] == [None, None], "\n".join(filter(None, failures_of_ranks[case]))
