"""The GPU path without a GPU: each case of `on_mock_gpu.py` runs in a process that has the mock driver."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from support import HERE, ROOT, run_case, run_python

PYTEST = "import sys, pytest; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', *sys.argv[1:]]))"


@pytest.fixture(scope="module")
def mock():
    script = ROOT / "crates/weightpack-testkit/mock/build.sh"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not script.exists():
        pytest.skip("it needs the mock driver")
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/mock-cuda"
    subprocess.run(["bash", script, folder], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "LD_PRELOAD": subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",
    }


CASES = ["round_trip", "streams", "contexts", "errors", "strided", "full", "fork", "transforms", "batches"]


@pytest.mark.parametrize("case", CASES)
def test_on_the_mock(mock, case, tmp_path):
    run_case(f"on_mock_gpu.{case}", tmp_path / "m.wpk", **mock)


def test_cycles_leak_nothing(mock, tmp_path):
    # The sanitizer would otherwise hold back 256 MiB of freed memory.
    options = {"ASAN_OPTIONS": f"{mock['ASAN_OPTIONS']}:quarantine_size_mb=0"}
    print(run_case("on_mock_gpu.leaks", tmp_path / "m.wpk", **mock | options))


@pytest.fixture(scope="module")
def unified(mock):
    """The environment in which a CPU's tensors stand in for a GPU's."""
    # PyTorch throws C++ exceptions, which the sanitizer can follow only if their library is there from the
    # start.
    library = re.search(r"/\S*libstdc\+\+\S*", Path("/proc/self/maps").read_text())[0]
    return mock | {
        "LD_PRELOAD": f"{mock['LD_PRELOAD']} {library}",
        "MOCK_CUDA_UNIFIED": "1",
        "MOCK_CUDA_MAJOR": "8",
    }


def test_a_publisher(unified, tmp_path):
    run_case("sync_on_mock_gpu.publisher", tmp_path, **unified)


# For each file, the tests of it that run on the mock.
ON_UNIFIED_MEMORY = {
    "test_resident_moves.py": (
        "straight or taken_back or again or budget or (writes and host) or (loads and True)"
    ),
    "test_resident_tiles.py": "test_",
    "test_resident_updates.py": "fused or (outputs and gpu-model)",
    "test_vllm_tiling.py": "test_",
}


@pytest.mark.timeout(900)
def test_resident_weights(unified):
    """They share a process, since PyTorch is slow to import under the sanitizer."""
    chosen = " or ".join(f"({file} and ({tests}))" for file, tests in ON_UNIFIED_MEMORY.items())
    report = run_python(PYTEST, *(HERE / file for file in ON_UNIFIED_MEMORY), "-rps", "-k", chosen, **unified)
    assert "SKIPPED" not in report
    assert [file for file in ON_UNIFIED_MEMORY if f"{file}::" not in report] == []
