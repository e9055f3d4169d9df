"""`verify` on training checkpoints, whose own index stands in for a manifest."""

import pytest
import torch.distributed.checkpoint as dcp

from support import weights
from weightpack import FormatError, WeightpackWarning, verify
from weightpack.distributed import Writer
from weightpack.torch import save_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error::weightpack.WeightpackWarning")


@pytest.fixture(params=["weightpack.state", "weightpack.metadata"])
def index(request, tmp_path):
    folder = tmp_path / "run" / "step-1"
    # A value of the user's is not taken for the name of an archive.
    state = {"w": weights(64, 64), "note": f"state-{'0' * 32}.safetensors.wpk"}
    if request.param == "weightpack.state":
        save_state(state, folder)
    else:
        dcp.save(state, storage_writer=Writer(folder))
    return folder / request.param


def test_a_whole_checkpoint_passes_with_no_warning(index):
    assert verify(index.parent).files == verify(index.parent.parent).files == 1


def test_state_with_no_tensors_passes(tmp_path):
    save_state({"step": 1}, tmp_path / "step-1")
    assert verify(tmp_path / "step-1").files == 0


def test_files_outside_a_checkpoint_are_still_warned_of(index):
    (index.parent.parent / "config.json").write_text("{}")
    with pytest.warns(WeightpackWarning, match="no manifest"):
        verify(index.parent.parent)


def test_a_missing_archive_is_named(index):
    (archive,) = index.parent.glob("*.wpk")
    archive.unlink()
    with pytest.raises(FileNotFoundError, match=archive.name):
        verify(index.parent)


def test_a_damaged_index_is_named(index):
    index.write_bytes(index.read_bytes()[:-1])
    with pytest.raises(FormatError, match=f"{index.name}.*checksum"):
        verify(index.parent)
