"""The weight-transfer engine in the real vLLM, without a GPU. The cases are in `in_vllm_transfer.py`."""

import json
import os
import subprocess

import pytest

from support import HERE
from test_mock_gpu import mock, unified  # noqa: F401
from vllm_environment import ON_CPU, PYTHON, needs_vllm

pytestmark = [needs_vllm, pytest.mark.timeout(1800)]


def run_cases(folder, mode, ranks, environment):
    command = [PYTHON, HERE / "in_vllm_transfer.py", folder, mode]
    workers = [subprocess.Popen([*command, str(rank)], env=os.environ | environment) for rank in range(ranks)]
    try:
        assert [worker.wait() for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(ranks):
        failures = json.loads((folder / f"failures-{rank}.json").read_text())
        assert failures
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))


@pytest.mark.parametrize(("mode", "ranks"), [("raw", 1), ("sharded", 2)])
def test_raw_weights(tmp_path, mode, ranks):
    run_cases(tmp_path, mode, ranks, ON_CPU)


def test_weights_in_tiles(tmp_path, unified):  # noqa: F811
    run_cases(tmp_path, "tiles", 1, ON_CPU | unified)
