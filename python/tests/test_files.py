"""`compress`, `decompress`, `verify`, and the command."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import weightpack
from support import damage, weights
from weightpack import ArgumentError, FormatError, GpuError, WeightpackWarning, compress, decompress, verify
from weightpack.torch import load_file, save_file


@pytest.fixture
def plain(tmp_path):
    save_file({"w": weights(600, 600)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
@pytest.mark.parametrize("codec", ["auto", "zstd", "lz4"])
def test_round_trip(plain, path, tmp_path, codec, device):
    report = compress(plain, path, codec=codec, threads=2)
    for found in pickle.loads(pickle.dumps(report)), verify(path, device=device):
        assert (found.files, found.bytes, found.stored_bytes) == (
            1,
            plain.stat().st_size,
            path.stat().st_size,
        )
    assert report.loss is None
    save_file(load_file(plain, threads=1), tmp_path / "saved", codec=codec, threads=1)
    assert (tmp_path / "saved").read_bytes() == path.read_bytes()
    decompress(path, tmp_path / "back", device=device)
    assert (tmp_path / "back").read_bytes() == plain.read_bytes()


def test_a_file_that_zstd_compressed_loads(plain, device):
    subprocess.run([sys.executable, "-m", "weightpack", "zstd", "-q", "--rm", plain], check=True)
    assert load_file(f"{plain}.zst", device)["w"].cpu().equal(weights(600, 600))


def test_refusals(plain, path):
    compress(plain, path)
    with pytest.raises(FileExistsError, match="force=True"):
        compress(plain, path)
    with pytest.raises(ArgumentError, match="is the source"):
        compress(plain, plain, force=True)
    with pytest.raises(ArgumentError, match="brotli"):
        compress(plain, path, codec="brotli")
    with pytest.raises(ArgumentError, match="threads"):
        verify(path, threads=-1)
    with pytest.raises(GpuError):
        verify(path, device=99)
    damage(path)
    with pytest.raises(FormatError, match='tensor "w"'):
        verify(path)


def test_a_file_that_is_no_checkpoint_is_archived_with_a_warning(plain, path):
    plain.write_text("<html>Not found</html>")
    with pytest.warns(WeightpackWarning, match="plain bytes") as caught:
        compress(plain, path)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "command", [[Path(sys.executable).with_name("weightpack")], [sys.executable, "-m", "weightpack"]]
)
def test_the_command(plain, path, command):
    def run(*arguments):
        return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)

    assert run("--version").stdout.split() == ["weightpack", weightpack.__version__]
    assert run("compress", plain).returncode == 0
    damage(path)
    failed = run("verify", path)
    assert (failed.returncode, path.name in failed.stderr) == (1, True)
