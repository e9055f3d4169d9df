"""The GPU path without a GPU: each case of `on_mock_gpu.py` runs in a process that has the mock driver."""

import os
import platform
import subprocess

import pytest

from support import HERE, ROOT, run_python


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


@pytest.mark.parametrize(
    "case", ["round_trip", "streams", "contexts", "errors", "leaks", "fork", "transforms", "batches"]
)
def test_on_the_mock(mock, case, tmp_path):
    program = (
        f"import sys; sys.path.insert(0, sys.argv[1]); import on_mock_gpu; on_mock_gpu.{case}(sys.argv[2])"
    )
    run_python(program, HERE, tmp_path / "m.wpk", **mock)
