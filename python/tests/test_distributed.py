"""`torch.distributed.checkpoint`, with real processes over gloo and in one process."""

import gc
import multiprocessing

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support import assert_same, damage, weights
from weightpack import verify
from weightpack.distributed import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# How each tensor is divided when saved, and when loaded.
PLACEMENTS = {
    "rows": (Shard(0), Shard(0)),
    "columns": (Shard(1), Shard(1)),
    "turned": (Shard(0), Shard(1)),
    "gathered": (Shard(1), Replicate()),
    "scattered": (Replicate(), Shard(0)),
    "one_row": (Shard(0), Shard(0)),
}


def whole(name):
    return weights(1 if name == "one_row" else 701, 350, seed=list(PLACEMENTS).index(name))


def divided(ranks, side, make):
    mesh = init_device_mesh("cpu", (ranks,))
    return {name: distribute_tensor(make(name), mesh, [ways[side]]) for name, ways in PLACEMENTS.items()}


def save_share(ranks, folder):
    state = {"model": divided(ranks, 0, whole), "step": 12, "scale": torch.tensor(0.5)}
    dcp.save(state, storage_writer=Writer(folder / "sync"))
    saving = dcp.async_save(state, storage_writer=Writer(folder / "async"))
    for tensor in state["model"].values():
        tensor.zero_()
    saving.result()


def load_share(ranks, folder):
    for kind in ("sync", "async"):
        state = {"model": divided(ranks, 1, lambda name: -whole(name)), "step": 0, "scale": torch.tensor(0.0)}
        dcp.load(state, storage_reader=Reader(folder / kind))
        assert (state["step"], state["scale"].item()) == (12, 0.5)
        for name, tensor in state["model"].items():
            assert_same(tensor.full_tensor(), whole(name))


def as_rank(work, rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", rank=rank, world_size=ranks)
    work(ranks, folder)
    dist.destroy_process_group()


def test_two_ranks_save_and_three_load(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.checkpoint", "torch.distributed.tensor"])
    for work, ranks in ((save_share, 2), (load_share, 3)):
        processes = [
            context.Process(target=as_rank, args=(work, rank, ranks, tmp_path), daemon=True)
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * ranks
    report, size = verify(tmp_path / "sync"), sum(whole(name).nbytes for name in PLACEMENTS)
    assert report.files == 2
    assert report.stored_bytes < 0.75 * size < report.bytes < 1.01 * size


def test_any_dtype_and_a_cast(tmp_path, device):
    state = {
        "wide": torch.randn(4, 3, dtype=torch.complex128, device=device).T,
        "wide_scalar": torch.tensor(1 + 2j, dtype=torch.complex128),
        "none": torch.empty(0, 3),
        "__metadata__": weights(50, 60, device=device),
        "cast": weights(50, 60, device=device),
    }
    dcp.save({**state, "notes": {"a": [1, "b"]}}, storage_writer=Writer(tmp_path))
    state["cast"] = state["cast"].float()
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()} | {"notes": {"a": None}}
    dcp.load(loaded, storage_reader=Reader(tmp_path))
    assert loaded.pop("notes") == {"a": [1, "b"]}
    assert_same(loaded, state)


def test_a_new_save_replaces_the_old_only_when_it_succeeds(tmp_path):
    def stored():
        state = {"w": torch.zeros(5)}
        dcp.load(state, storage_reader=Reader(tmp_path))
        return state["w"][0].item()

    class Crashing(Writer):
        def finish(self, metadata, results):
            raise OSError("the coordinator is gone")

    (tmp_path / "other.wpk").touch()
    writer, planner = Writer(tmp_path), dcp.DefaultSavePlanner(enable_plan_caching=True)
    dcp.save({"w": torch.full([5], 1.0)}, storage_writer=writer, planner=planner)
    with pytest.raises(dcp.CheckpointException):
        dcp.save({"w": torch.full([5], 2.0)}, storage_writer=Crashing(tmp_path), planner=planner)
    assert stored() == 1
    # Until its writer is gone, a save that failed cannot be told from one that is slow.
    gc.collect()
    dcp.save({"w": torch.full([5], 3.0)}, storage_writer=writer, planner=planner)
    assert stored() == 3
    assert len(list(tmp_path.glob("*.wpk"))) == 2


@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink(), lambda path: path.write_bytes(b"\x80")])
@pytest.mark.parametrize("pattern", ["*.wpk", "*.metadata"])
def test_harm_to_any_file_is_reported(tmp_path, pattern, harm):
    dcp.save({"w": whole("rows")}, storage_writer=Writer(tmp_path))
    (path,) = tmp_path.glob(pattern)
    harm(path)
    with pytest.raises(dcp.CheckpointException, match=path.name):
        dcp.load({"w": -whole("rows")}, storage_reader=Reader(tmp_path))
