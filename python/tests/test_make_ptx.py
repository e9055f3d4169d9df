"""The check that the embedded PTX is current, on a copy of the kernels."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
KERNELS = "crates/weightpack-cuda/kernels"
ALL = {f"{source.stem}.ptx" for source in (ROOT / KERNELS).glob("*.cu")}


@pytest.fixture
def copy(tmp_path):
    for folder in ("scripts", KERNELS):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def stale(root, *arguments):
    command = [sys.executable, root / "scripts/make_ptx.py", "--check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    names = set(re.findall(r"\w+\.(?:ptx|fatbin)", done.stderr))
    assert done.returncode == bool(names)
    return names


def test_the_answer_does_not_depend_on_the_folder(copy):
    assert stale(copy) == set()


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("rans_encode.cu", {"rans_encode.ptx"}),
        ("rans_stream.cuh", {"rans_decode.ptx"}),
        # The decode kernel includes this one only through another.
        ("rans_common.cuh", {"rans_decode.ptx", "rans_encode.ptx"}),
        ("ptx/lz4_decode.ptx", {"lz4_decode.ptx", "lz4_decode.fatbin"}),
        ("ptx/sums.fatbin", {"sums.fatbin"}),
    ],
)
def test_an_edit_outdates_just_what_it_touches(copy, file, expected):
    with (copy / KERNELS / file).open("a") as edited:
        edited.write("// An edit.\n")
    assert stale(copy) == expected


def test_a_new_kernel_and_a_lost_file_are_named(copy):
    (copy / KERNELS / "new.cu").touch()
    (copy / KERNELS / "ptx/blob_scale.ptx").unlink()
    assert stale(copy) == {"new.ptx", "blob_scale.ptx"}


def test_other_flags_or_another_compiler_outdate_everything(copy):
    assert stale(copy, "-DTRIAL") == ALL
    pins = copy / "scripts/requirements-kernels.txt"
    pins.write_text(pins.read_text().replace("==12.", "==13."))
    assert stale(copy) == ALL | {made.name for made in (ROOT / KERNELS).glob("ptx/*.fatbin")}
