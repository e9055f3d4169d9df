"""`load_file(..., group=)`, with real processes over gloo."""

import io
import json
import multiprocessing
import shutil
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from support import assert_same, damage, needs_gpu, weights
from weightpack import ArgumentError, FormatError, WeightpackError, compress
from weightpack.torch import load_file, save_file

RANKS = 3


def model(seed=0):
    tensors = {f"layer.{n}": weights(700 + n, 1000, seed=seed + n) for n in range(8)}
    return tensors | {"twin": tensors["layer.0"], "empty": weights(0, 3), "step": torch.tensor(7)}


def write_files(folder):
    tensors = model()
    for name in "model.safetensors.wpk", "model.safetensors":
        save_file(tensors, folder / name)
    save_file(model(seed=100), folder / "other.safetensors")
    save_file({"step": torch.tensor(7, dtype=torch.uint8)}, folder / "one_byte.safetensors")
    save_file(tensors | {"step": torch.tensor(8)}, folder / "tuned.wpk", base=folder / "model.safetensors")
    torch.save({"turned": tensors["layer.1"].t(), "plain": tensors["layer.2"]}, folder / "strided.bin")
    (folder / "shards").mkdir()
    shard_of = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file(
            {name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / "shards" / shard
        )
    (folder / "shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    compress(folder / "shards", folder / "packed")
    damage(shutil.copy(folder / "model.safetensors.wpk", folder / "damaged.wpk"), share=0.9)


class Counted(io.FileIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def check_loads(folder, group):
    for name in "model.safetensors.wpk", "model.safetensors":
        with Counted(folder / name) as file:
            assert_same(load_file(file, group=group), model())
        assert 0.3 < file.count / (folder / name).stat().st_size < 0.37
    with patch("weightpack._core.loading.BATCH", 3 << 20):
        for name in "packed", "strided.bin", "one_byte.safetensors", "tuned.wpk":
            base = folder / "model.safetensors" if name == "tuned.wpk" else None
            found, wanted = (
                load_file(folder / name, base=base, group=group),
                load_file(folder / name, base=base),
            )
            assert list(found) == list(wanted)
            assert_same(found, wanted)


def check_failures(folder, rank, group):
    """Every rank hears of each, and the group still works afterwards."""

    def load(last_rank_name, name="model.safetensors"):
        return load_file(folder / (last_rank_name if rank == RANKS - 1 else name), group=group)

    with pytest.raises(FileNotFoundError if rank == RANKS - 1 else WeightpackError, match="absent"):
        load("absent")
    for name in "other.safetensors", "model.safetensors.wpk":
        with pytest.raises(ArgumentError, match="same checkpoint"):
            load(name)
    with pytest.raises(FormatError, match=r"\.wpk"):
        load("damaged.wpk", "model.safetensors.wpk")


def as_rank(rank, folder):
    meeting = f"file://{folder}/meeting"
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), rank=rank, world_size=RANKS)
    check_failures(folder, rank, dist.group.WORLD)
    check_loads(folder, dist.group.WORLD)
    pair = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ArgumentError, match="with this rank in it"):
            load_file(folder / "packed", group=pair)
    else:
        assert_same(load_file(folder / "packed", group=pair), model())
    dist.barrier()
    dist.destroy_process_group()


def test_each_rank_reads_a_third_and_gets_all(tmp_path):
    write_files(tmp_path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed"])
    ranks = [context.Process(target=as_rank, args=(rank, tmp_path), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * RANKS


@needs_gpu
def test_the_bytes_pass_through_nccl(path):
    save_file(model(), path)
    dist.init_process_group("nccl", f"file://{path.parent}/meeting", rank=0, world_size=1)
    try:
        found = load_file(path, "cuda", group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert all(tensor.is_cuda for tensor in found.values())
    assert_same(found, model())
