"""`weightpack.sync` with real processes: ranks over gloo, publishers that race, and some that are killed."""

import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import assert_same
from sync_support import assert_is_a_version, blank, state, use_small_batches
from weightpack import WeightpackError
from weightpack.sync import Publisher, Subscriber

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed.checkpoint", "torch.distributed.fsdp", "weightpack.sync"])


def start(work, *arguments):
    process = CONTEXT.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def as_rank(work, rank, ranks, folder):
    use_small_batches()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", rank=rank, world_size=ranks)
    work(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(work, ranks, folder):
    processes = [start(as_rank, work, rank, ranks, folder) for rank in range(ranks)]
    while None in (codes := [process.exitcode for process in processes]) and not any(codes):
        time.sleep(0.05)
    for process in processes:
        process.kill()
    assert codes == [0] * ranks


def divided(tensors, mesh, placements):
    return tensors | {
        name: distribute_tensor(tensors[name], mesh, ways, src_data_rank=None)
        for name, ways in placements.items()
    }


def publish_shards(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))
    placements = {
        "embed": [Shard(0), Shard(0)],
        "up": [Shard(0), Shard(1)],
        "frozen": [Replicate(), Shard(1)],
        # Two ranks have none of it.
        "label": [Shard(0), Shard(0)],
    }
    publisher = Publisher(folder / "place")
    with patch.object(DTensor, "redistribute", side_effect=AssertionError("this gathers")):
        for step in 1, 2, 3:
            assert publisher.publish(divided(state(step), mesh, placements)) == step

    # If one rank fails, all do, and they go on together.
    failing = patch.object(publisher._log, "write", side_effect=OSError("disk full") if rank == 2 else None)
    with failing, pytest.raises((OSError, WeightpackError), match="disk full"):
        publisher.publish(divided(state(9), mesh, placements))
    assert publisher.publish(divided(state(4), mesh, placements)) == 4
    with pytest.raises(WeightpackError, match="parts of a sum"):
        publisher.publish({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])})
    assert publisher.publish(divided(state(5), mesh, placements)) == 5

    subscriber = Subscriber(folder / "place")
    model = divided(blank(), mesh, {"embed": [Shard(1), Shard(0)], "up": [Shard(1), Replicate()]})
    for version in range(1, 6):
        assert subscriber.update(model, version) == version
        whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.items()}
        assert_same(whole, state(version))
    train_with_fsdp(folder)
    publish_sharded_tensor(rank, folder)
    publish_ties(rank, folder)


def publish_ties(rank, folder):
    """The ranks list tied names in different orders, or each has only some of them."""
    tied = state(1)["up"]
    for place, names in ("orders", ["ab", "ba", "ab", "ba"]), ("stages", ["cd", "bc", "ab", "a"]):
        Publisher(folder / place, group=dist.group.WORLD).publish(dict.fromkeys(names[rank], tied))
        model = {name: torch.zeros_like(tied) for name in "".join(names)}
        assert Subscriber(folder / place).update(model) == 1
        assert_same(model, dict.fromkeys(model, tied))


def publish_sharded_tensor(rank, folder):
    """FSDP's first version gives these."""
    whole = state(1)["up"]
    part = sharded_tensor.Shard.from_tensor_and_offsets(whole.chunk(4)[rank].clone(), [24 * rank, 0], rank)
    Publisher(folder / "sharded").publish({"up": sharded_tensor.init_from_local_shards([part], *whole.shape)})
    model = {"up": torch.zeros_like(whole)}
    assert Subscriber(folder / "sharded").update(model) == 1
    assert_same(model["up"], whole)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 200), torch.nn.ReLU(), torch.nn.Linear(200, 63))


def train_with_fsdp(folder):
    """It is FSDP over tensor parallelism, with f32 weights that are served in bf16."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, foreach=False)
    publisher, subscriber = Publisher(folder / "fsdp", dtype=torch.bfloat16), Subscriber(folder / "fsdp")
    served = network().bfloat16()
    for _ in range(3):
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
        assert publisher.publish(model) == subscriber.update(served)
        assert_same(
            served.state_dict(), {n: t.full_tensor().bfloat16() for n, t in model.state_dict().items()}
        )


def test_ranks_publish_their_own_shards(tmp_path):
    on_ranks(publish_shards, 4, tmp_path)
    subscriber, model = Subscriber(tmp_path / "place"), blank()
    for version in range(1, 6):
        assert subscriber.update(model, version) == assert_is_a_version(model)[0] == version
    updates = tmp_path.glob("place/data/0000000003-*-update-*")
    assert {file.name.split("-")[3] for file in updates} == {"0", "1", "2", "3"}


def publish_on(place, seed, reports):
    """It reports each version that it has published, and starts again whenever it has been taken over."""
    use_small_batches()
    torch.set_num_threads(1)
    publisher = Publisher(place, anchor_every=3, keep_anchors=1)
    for step in range(10**6):
        try:
            version = publisher.publish(state(step, seed))
        except WeightpackError as error:
            assert "taken over" in str(error)  # noqa: PT017
            publisher = Publisher(place, anchor_every=3, keep_anchors=1)
        else:
            (reports / f"{version} {step} {seed}").touch()


def subscribe_on(place):
    torch.set_num_threads(1)
    subscriber, model = Subscriber(place), blank()
    while True:
        if subscriber.update(model):
            assert_is_a_version(model)


def test_two_publishers_and_kills_at_any_moment(tmp_path):
    choice, place, reports = random.Random(0), tmp_path / "place", tmp_path / "reports"
    reports.mkdir()
    subscriber, model, seen = Subscriber(place), blank(), {}
    for kills in range(4):
        processes = [start(publish_on, place, 10 * (2 * kills + n), reports) for n in range(2)]
        processes.append(start(subscribe_on, place))
        goal = len(seen) + 4
        while len(seen) < goal:
            if version := subscriber.update(model):
                assert seen.setdefault(version, assert_is_a_version(model)) == assert_is_a_version(model)
            assert all(process.is_alive() for process in processes)
        for process in processes:
            time.sleep(choice.random() / 20)
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
            process.join()
            assert process.exitcode == -signal.SIGKILL
        late = blank()
        assert Subscriber(place).update(late) == subscriber.update(model)
        assert assert_is_a_version(late) == assert_is_a_version(model)
    published = [tuple(map(int, report.name.split())) for report in reports.iterdir()]
    assert len({version for version, _, _ in published}) == len(published)
    assert all(seen.get(version, (step, seed)) == (step, seed) for version, step, seed in published)
