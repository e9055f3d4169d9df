"""Checkpoints that are differences from earlier ones, and checkpoints in an object store."""

import dataclasses
import fractions
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp

import weightpack
from support import assert_same
from sync_support import assert_is_a_version, blank
from sync_support import state as version_at
from test_state import assert_alike, size_of, small_shares, step  # noqa: F401
from weightpack import ArgumentError, WeightpackError, WrongBaseError
from weightpack._core import Place
from weightpack._integrations.checkpoints import bases
from weightpack._integrations.checkpoints.state import remove_state
from weightpack.distributed import Reader, Writer
from weightpack.sync import Publisher, Subscriber
from weightpack.torch import load_file, load_state, save_file, save_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_chain(run, count=3):
    for number in range(count):
        earlier = [f"{run}/{n}" for n in reversed(range(number))]
        save_state(step(number), f"{run}/{number}", base=earlier if "://" in str(run) else earlier[:1])


def test_a_chain_is_small_and_moves_as_a_whole(tmp_path, device):
    save_chain(tmp_path / "run")
    save_state(step(3, device) | {"new": torch.ones(9)}, tmp_path / "run/3", base=tmp_path / "run/2")
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert size_of(run / "3") < size_of(run / "0") / 10
    assert_alike(load_state(run / "3"), step(3, device) | {"new": torch.ones(9)})
    assert_alike(load_state(run / "1"), step(1))


def test_a_decompressed_checkpoint_loads_serves_as_a_base_and_is_replaced(tmp_path):
    save_chain(tmp_path / "packed", 2)
    weightpack.decompress(tmp_path / "packed", run := tmp_path / "run")
    assert not list(run.rglob("*.wpk"))
    assert_alike(load_state(run / "1"), step(1))
    save_state(step(2), run / "2", base=run / "1")
    assert size_of(run / "2") < size_of(run / "1") / 10
    for number in 0, 1:
        save_state(step(5), run / str(number))
    assert not list((run / "0").glob("*.safetensors"))
    assert_alike(load_state(run / "2"), step(2))


@pytest.mark.filterwarnings("error::weightpack.WeightpackWarning")
def test_a_save_leaves_no_manifest_of_the_checkpoint_before(tmp_path):
    save_state(step(0), tmp_path / "first")
    weightpack.decompress(tmp_path / "first", tmp_path / "plain")
    weightpack.compress(tmp_path / "plain", again := tmp_path / "again")
    assert_alike(load_state(again), step(0))
    save_state(step(1), again)
    assert weightpack.verify(again).files == len(list(again.glob("*.wpk")))


def test_state_does_not_replace_a_file_that_is_a_base(tmp_path):
    save_file(version_at(0), base := tmp_path / "0.safetensors.wpk")
    save_file(version_at(1), tmp_path / "1.safetensors.wpk", base=base)
    with pytest.raises(ArgumentError, match=r"1\.safetensors\.wpk is a difference from it"):
        save_state(step(0), base)
    assert_same(load_file(tmp_path / "1.safetensors.wpk"), version_at(1))


def test_a_distant_model_is_kept_for_the_state_that_needs_it(tmp_path):
    (base := tmp_path / "models/a/model.safetensors.wpk").parent.mkdir(parents=True)
    save_file(version_at(0), base)
    save_state(version_at(1), tmp_path / "runs/b/step-1", base=base)
    with pytest.raises(ArgumentError, match=r"step-1.* is a difference from it"):
        save_file(version_at(0, seed=7), base)


def test_a_link_that_has_gone_is_named_and_can_be_given(tmp_path):
    save_chain(tmp_path)
    elsewhere = (tmp_path / "0").rename(tmp_path / "elsewhere")
    with pytest.raises(WrongBaseError, match=r"0/state-\w+\.safetensors"):
        load_state(tmp_path / "2")
    assert_alike(load_state(tmp_path / "2", base=[tmp_path / "1", elsewhere]), step(2))


def test_a_model_as_the_base(tmp_path):
    save_file(step(0)["model"], tmp_path / "model.safetensors")
    save_state(step(1), tmp_path / "state", base=tmp_path / "model.safetensors")
    assert size_of(tmp_path / "state") < (tmp_path / "model.safetensors").stat().st_size / 10
    assert_alike(load_state(tmp_path / "state"), step(1))


def test_a_base_outlives_its_checkpoint_for_as_long_as_it_is_needed(tmp_path):
    save_chain(tmp_path)
    renamed = (tmp_path / "2").rename(tmp_path / "best")
    save_state(step(7), tmp_path / "0")
    remove_state(tmp_path / "1")
    assert_alike(load_state(renamed), step(2))
    assert_alike(load_state(tmp_path / "0"), step(7))
    shutil.rmtree(renamed)
    remove_state(tmp_path / "1")
    save_state(step(8), tmp_path / "0")
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert len(list(tmp_path.glob("0/*.wpk*"))) == 4


def test_a_base_is_kept_for_a_run_that_has_been_renamed(tmp_path):
    save_state(step(0), base := tmp_path / "first/0")
    save_state(step(1), tmp_path / "second/1", base=base)
    run = (tmp_path / "second").rename(tmp_path / "best")
    save_state(step(7), base)
    assert_alike(load_state(run / "1"), step(1))


def test_a_base_is_kept_for_a_model_that_is_a_difference_from_it(tmp_path):
    save_state(step(0)["model"], base := tmp_path / "0")
    save_file(step(1)["model"], model := tmp_path / "model.safetensors.wpk", base=base)
    for number in 7, 8:
        save_state(step(number), base)
        assert_same(load_file(model), step(1)["model"])
    model.unlink()
    save_state(step(9), base)
    assert len(list(base.glob("*.wpk*"))) == 4


def test_a_checkpoint_may_replace_its_own_base(tmp_path):
    save_state(step(0), tmp_path)
    for number in 1, 2:
        save_state(step(number), tmp_path, base=tmp_path, background=True)
        assert_alike(load_state(tmp_path), step(number))
    save_state(step(3), tmp_path)
    assert len(list(tmp_path.glob("*.wpk*"))) == 4


def distributed(path, **options):
    state = {name: torch.zeros_like(tensor) for name, tensor in step(0)["model"].items()}
    dcp.load(state, storage_reader=Reader(path, **options))
    return state


def test_a_distributed_checkpoint_with_a_base(tmp_path, device):
    dcp.save(step(0)["model"], storage_writer=Writer(tmp_path / "0"))
    for number, save in (1, dcp.save), (2, lambda *a, **k: dcp.async_save(*a, **k).result()):
        writer = Writer(tmp_path / str(number), base=tmp_path / str(number - 1))
        save(step(number, device)["model"], storage_writer=writer)
    assert size_of(tmp_path / "2") < size_of(tmp_path / "0") / 10
    dcp.save(step(9)["model"], storage_writer=Writer(tmp_path / "0"))
    assert_same(distributed(tmp_path / "2"), step(2)["model"])


class NotingPlanner(dcp.DefaultSavePlanner):
    """Its metadata has a class that a restricted load refuses."""

    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        return plans, dataclasses.replace(metadata, planner_data=fractions.Fraction(1, 3))


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, NotingPlanner])
def test_a_rank_opens_only_its_own_shares_of_a_base(tmp_path, planner):
    dcp.save(step(0)["model"], storage_writer=Writer(tmp_path / "0"), planner=planner())
    own = {"layer.0": step(1)["model"]["layer.0"]}
    with patch.object(bases, "Checkpoint", wraps=bases.Checkpoint) as checkpoint:
        dcp.save(own, storage_writer=Writer(tmp_path / "1", base=tmp_path / "0"))
    assert len({call.args for call in checkpoint.open.mock_calls}) == (4 if planner is NotingPlanner else 1)
    (share,) = tmp_path.glob("1/*.wpk")
    assert share.stat().st_size < own["layer.0"].nbytes / 10


def test_state_in_a_store(bucket):
    save_chain(bucket)
    save_state(step(7), f"{bucket}/0", background=True)
    assert_alike(load_state(f"{bucket}/0"), step(7))
    assert_alike(load_state(f"{bucket}/2", base=[f"{bucket}/1", f"{bucket}/0"]), step(2))
    with pytest.raises(WrongBaseError):
        load_state(f"{bucket}/2")
    for number in 2, 1, 0:
        remove_state(f"{bucket}/{number}")
        assert Place(bucket).list(str(number)) == []
    with pytest.raises(FileNotFoundError, match="no state has been saved here"):
        load_state(f"{bucket}/0")


def test_a_distributed_checkpoint_in_a_store(bucket):
    for number in 5, 0:
        dcp.save(step(number)["model"], storage_writer=Writer(f"{bucket}/0"))
    assert len(Place(bucket).list("0")) == 5
    dcp.async_save(step(1)["model"], storage_writer=Writer(f"{bucket}/1", base=f"{bucket}/0")).result()
    assert_same(distributed(f"{bucket}/1", base=f"{bucket}/0"), step(1)["model"])


def test_versions_in_a_store(bucket):
    publisher, subscriber, model = (
        Publisher(f"{bucket}/run", anchor_every=2),
        Subscriber(f"{bucket}/run/"),
        blank(),
    )
    assert subscriber.update(model) is None
    for number in range(1, 7):
        assert publisher.publish(version_at(number)) == subscriber.update(model) == number
        assert assert_is_a_version(model)[0] == number
    assert [entry.name[9] for entry in Place(bucket).list("run")] == ["3", "4", "5", "6"]
    assert Publisher(f"{bucket}/run").publish(version_at(7)) == 7
    with pytest.raises(WeightpackError, match="taken over"):
        publisher.publish(version_at(8))
