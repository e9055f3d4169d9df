"""File objects give the right bytes or an error: after a fork, and after their file is written to."""

# The tests close the files that these helpers open.
# ruff: noqa: SIM115

import gzip
import io
import os
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

from weightpack import safe_open
from weightpack.numpy import save_file

ARRAYS = {f"t{number}": np.full(30_000, number, np.float32) for number in range(8)}


class Subclassed(io.BufferedReader):
    pass


class InMemory(io.BytesIO):
    pass


def filled(file, path):
    file.write(path.read_bytes())
    return file


def gzipped(path):
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), 0))
    return gzip.open(path.with_suffix(".gz"))


def in_tar(path):
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        archive.add(path, "member")
    return tarfile.open(path.with_suffix(".tar")).extractfile("member")


def in_zip(path):
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        archive.writestr("member", path.read_bytes())
    return zipfile.ZipFile(path.with_suffix(".zip")).open("member")


KINDS = {
    "plain": (lambda path: open(path, "rb"), "right"),
    "temporary": (lambda path: filled(tempfile.NamedTemporaryFile(), path), "right"),
    "spooled": (lambda path: filled(tempfile.SpooledTemporaryFile(10), path), "right"),
    "in memory": (lambda path: InMemory(path.read_bytes()), "right"),
    "subclass": (lambda path: Subclassed(io.FileIO(path)), "refused"),
    "gzip": (gzipped, "refused"),
    "tar": (in_tar, "refused"),
    "zip": (in_zip, "refused"),
}


@pytest.fixture
def plain(tmp_path):
    path = tmp_path / "m.safetensors"
    save_file(ARRAYS, path)
    os.utime(path, (0, 0))
    return path


def outcome(opened):
    try:
        are_right = [np.array_equal(opened.get_tensor(name), ARRAYS[name]) for name in [*ARRAYS] * 10]
    except OSError as error:
        return "refused" if "forked" in str(error) else "failed"
    return "right" if all(are_right) else "wrong"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore::ResourceWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_fork(plain, kind):
    make, wanted = KINDS[kind]
    with make(plain) as file, safe_open(file, "numpy") as opened:
        children = []
        for _ in range(2):
            if (child := os.fork()) == 0:
                try:
                    os._exit(outcome(opened) != wanted)
                finally:
                    os._exit(2)
            children.append(child)
        assert outcome(opened) == "right"
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore::ResourceWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_opened_in_each_child_after_a_fork(plain, kind):
    def open_descriptors():
        numbers = map(int, os.listdir("/dev/fd"))
        return {number for number in numbers if os.path.isfile(f"/dev/fd/{number}")}

    earlier = open_descriptors()
    with KINDS[kind][0](plain) as file:
        file.seek(0)
        shared = {number: os.lseek(number, 0, os.SEEK_CUR) for number in open_descriptors() - earlier}
        children = []
        for _ in range(2):
            if (child := os.fork()) == 0:
                try:
                    os._exit(outcome(safe_open(file, "numpy")) != "right")
                finally:
                    os._exit(2)
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
        assert {number: os.lseek(number, 0, os.SEEK_CUR) for number in shared} == shared


@pytest.mark.skipif(os.name != "posix", reason="descriptors are looked at only on POSIX systems")
@pytest.mark.parametrize("kind", ["plain", "subclass"])
def test_a_write_after_opening_fails_the_load(plain, kind):
    with KINDS[kind][0](plain) as file, safe_open(file, "numpy") as opened:
        assert outcome(opened) == "right"
        with open(plain, "r+b") as writer:
            writer.seek(-4, os.SEEK_END)
            writer.write(b"late")
        with pytest.raises(OSError, match="changed while being read"):
            opened.get_tensor("t7")
