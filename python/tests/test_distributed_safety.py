"""Distributed saves that overlap, and checkpoints that try to run code."""

import argparse
import datetime
import hashlib
import io
import os
import pathlib
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from support import HERE, assert_same
from weightpack import FormatError
from weightpack.distributed import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def stored(folder):
    state = {"w": torch.zeros(5)}
    dcp.load(state, storage_reader=Reader(folder))
    return state["w"][0].item()


class Paused(Writer):
    """It has written its share, and waits to publish it."""

    def __init__(self, path):
        super().__init__(path)
        self.has_written, self.may_finish = threading.Event(), threading.Event()

    def start(self, pool, value):
        saving = pool.submit(dcp.save, {"w": torch.full([5], value)}, storage_writer=self)
        assert self.has_written.wait(60)
        return saving

    def finish(self, metadata, results):
        self.has_written.set()
        assert self.may_finish.wait(60)
        super().finish(metadata, results)


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_overlapping_saves_each_become_the_checkpoint(order, has_locks, tmp_path, monkeypatch):
    def unsupported(*_arguments):
        raise OSError("this file system has no locks")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", unsupported)
    dcp.save({"w": torch.full([5], 9.0)}, storage_writer=Writer(tmp_path))
    writers = [Paused(tmp_path) for _ in order]
    with ThreadPoolExecutor(len(order)) as pool:
        saves = [writer.start(pool, float(number)) for number, writer in enumerate(writers)]
        assert stored(tmp_path) == 9
        for number in order:
            writers[number].may_finish.set()
            saves[number].result()
            assert stored(tmp_path) == number
    assert len(list(tmp_path.glob("*.wpk"))) == 1


def test_a_save_that_has_lost_a_share_leaves_the_old_checkpoint(tmp_path):
    dcp.save({"w": torch.ones(5)}, storage_writer=Writer(tmp_path))
    old, writer = set(tmp_path.glob("*.wpk")), Paused(tmp_path)
    with ThreadPoolExecutor() as pool:
        saving = writer.start(pool, 2.0)
        (share,) = set(tmp_path.glob("*.wpk")) - old
        share.unlink()
        writer.may_finish.set()
        with pytest.raises(dcp.CheckpointException, match=share.name):
            saving.result()
    assert stored(tmp_path) == 1


def test_a_checkpoint_of_the_first_release():
    """Two ranks wrote it."""
    values = {
        "step": 12,
        "betas": (0.9, 0.99),
        "best": np.float64(0.25),
        "when": datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.UTC),
        "args": argparse.Namespace(rate=0.1, data=pathlib.PurePosixPath("data/train")),
    }
    state = dict.fromkeys([*values, "order", "blob"])
    state |= {"model": {"w": torch.zeros(8, 6).bfloat16()}, "wide": torch.zeros(1, dtype=torch.complex128)}
    allowed = torch.serialization.get_safe_globals()
    dcp.load(state, storage_reader=Reader(HERE / "first_release_checkpoint"))
    assert_same(state.pop("model")["w"], torch.arange(48).reshape(8, 6).bfloat16())
    assert_same(state.pop("order"), np.arange(5, dtype="uint32"))
    assert (state.pop("wide").tolist(), state.pop("blob").getvalue()) == ([1 + 2j], b"state")
    assert state == values
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_metadata(folder, pickled):
    (folder / "weightpack.metadata").write_bytes(pickled + hashlib.sha256(pickled).digest())


def test_metadata_runs_no_code(tmp_path):
    write_metadata(tmp_path, pickle.dumps(Metadata({}, MakesFolder(tmp_path / "ran"), {})))
    with pytest.raises(FormatError, match=r"weightpack\.metadata.*mkdir"):
        Reader(tmp_path).read_metadata()
    assert not (tmp_path / "ran").exists()


def test_metadata_cannot_change_the_classes_that_it_names(tmp_path):
    name = b"ctorch.distributed.checkpoint.metadata\nMetadata\n"
    write_metadata(tmp_path, name + pickle.dumps((None, {"changed": 1}), 2)[2:-1] + b"b.")
    with pytest.raises(FormatError, match="not the metadata"):
        Reader(tmp_path).read_metadata()
    assert not hasattr(Metadata, "changed")


def test_metadata_cannot_name_a_file_elsewhere(tmp_path):
    folder = shutil.copytree(HERE / "first_release_checkpoint", tmp_path / "checkpoint")
    metadata = Reader(folder).read_metadata()
    metadata.storage_data = {key: (f"../{file}", name) for key, (file, name) in metadata.storage_data.items()}
    write_metadata(folder, pickle.dumps(metadata))
    with pytest.raises(FormatError, match="not the metadata"):
        Reader(folder).read_metadata()


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_value_runs_no_code(is_bare, tmp_path):
    class BarePickles(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(pickle.dumps(value, 0))

    planner = BarePickles() if is_bare else None
    dcp.save({"note": MakesFolder(tmp_path / "ran")}, storage_writer=Writer(tmp_path), planner=planner)
    with pytest.raises(dcp.CheckpointException, match='"note": loading this value could run code'):
        dcp.load({"note": None}, storage_reader=Reader(tmp_path))
    assert not (tmp_path / "ran").exists()


class Schedule:
    def __init__(self, step):
        self.step = step


def test_the_users_own_classes_load_once_allowed(tmp_path):
    dcp.save({"schedule": Schedule(7)}, storage_writer=Writer(tmp_path))
    allowed, trusted = {"schedule": None}, {"schedule": None}
    with pytest.raises(dcp.CheckpointException, match="add_safe_globals"):
        dcp.load(allowed, storage_reader=Reader(tmp_path))
    with torch.serialization.safe_globals([Schedule]):
        dcp.load(allowed, storage_reader=Reader(tmp_path))
    dcp.load(trusted, storage_reader=Reader(tmp_path, weights_only=False))
    assert allowed["schedule"].step == trusted["schedule"].step == 7
