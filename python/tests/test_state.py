"""`save_state` and `load_state`."""

import argparse
import collections
import gc
import os
import pathlib
import random
import signal
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import weightpack
from support import assert_same, damage, needs_gpu, run_python, weights
from weightpack import ArgumentError, FormatError, WeightpackError, WeightpackWarning
from weightpack._integrations.checkpoints import state as saving
from weightpack._integrations.checkpoints import writing
from weightpack.distributed import Reader, Writer
from weightpack.torch import load_state, save_file, save_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(writing, "_MIN_SHARE_LEN", 100_000)


def assert_alike(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (found.device, found.requires_grad) == (wanted.device, wanted.requires_grad)
        assert_same(found.to_dense(), wanted.to_dense())
    elif isinstance(wanted, np.ndarray):
        assert_same(found, wanted)
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_alike(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for one, other in zip(found, wanted, strict=True):
            assert_alike(one, other)
    else:
        assert repr(found) == repr(wanted)


def step(number, device="cpu"):
    """Each step changes one weight in a hundred."""
    model = {f"layer.{n}": weights(300, 256, seed=n, device=device) for n in range(4)}
    for tensor in model.values():
        tensor.view(torch.int16).view(-1)[::100] += number
    return {"model": model, "step": number}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("background", [False, True])
def test_any_nesting_of_tensors_and_plain_values(tmp_path, device, background):
    layer = torch.nn.BatchNorm1d(3).to(device)
    state = {
        "model": layer.state_dict(),
        "a.b": weights(3, device=device),
        "a": {"b": weights(3, seed=1), 0: torch.tensor(1.0), "0": torch.tensor(2.0), (1, 2): None},
        "__metadata__": torch.tensor([True, False]),
        "\udcff\0": torch.empty(0, 4, device=device),
        "list": [layer.weight, (torch.ones(2, requires_grad=True), [weights(9, 8, device=device)[::2, 1:]])],
        "odd": [torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.complex128), torch.ones(2).expand(3, 2)],
        "conjugate": torch.tensor([1 + 2j], device=device).conj(),
        "numbers": [2**70, -0.0, float("nan"), float("inf"), 1j, True, None, "é", b"", b"\xff", {3}],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2]), torch.get_rng_state()],
        "others": [collections.Counter([4, 4]), argparse.Namespace(rate=0.1), pathlib.PurePosixPath("data")],
        "random": [random.getstate(), np.random.get_state(), np.float64(0.5)],
        "like a slot": {"name": "a.b", "axes": None, "device": "cpu"},
    }
    save_state(state, tmp_path / "new/state.pt", background=background).result()
    loaded = load_state(tmp_path / "new/state.pt")
    assert_alike(loaded, state)
    assert loaded["model"]._metadata == state["model"]._metadata


@pytest.mark.parametrize("state", [None, 5, [], weights(4)])
def test_state_need_not_be_a_dictionary(tmp_path, state):
    save_state(state, tmp_path / "state")
    assert_alike(load_state(tmp_path / "state"), state)


@pytest.mark.parametrize("background", [False, True])
def test_ties_strides_and_loops_are_kept(tmp_path, device, background):
    tied = weights(300, 256, device=device)
    image = weights(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    state = {"in": tied, "out": tied.detach(), "image": image}
    state["itself"] = state
    save_state(state, tmp_path, background=background)
    loaded = load_state(tmp_path)
    assert loaded["in"].data_ptr() == loaded["out"].data_ptr()
    assert loaded["itself"] is loaded
    assert loaded["image"].stride() == image.stride()
    assert_same(loaded["image"], image)
    assert size_of(tmp_path) < 0.72 * tied.nbytes


def test_several_files_are_written_at_once(tmp_path, monkeypatch):
    together = threading.Barrier(4, timeout=60)

    def meeting(*arguments, **options):
        together.wait()
        return save_file(*arguments, **options)

    monkeypatch.setattr(weightpack.torch, "save_file", meeting)
    save_state(step(0), tmp_path / "state", threads=4)
    dcp.save(step(0)["model"], storage_writer=Writer(tmp_path / "state", threads=4))
    assert weightpack.verify(tmp_path / "state").files == 8
    assert_alike(load_state(tmp_path / "state"), step(0))


@pytest.mark.parametrize("place", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_map_location(tmp_path, place):
    save_state([weights(3)], tmp_path)
    assert load_state(tmp_path, place)[0].is_meta
    assert load_state(tmp_path, lambda storage, _: storage)[0].is_cpu


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Schedule:
    step = 7


def test_no_code_is_saved_or_run(tmp_path, monkeypatch):
    hostile = {"note": MakesFolder(tmp_path / "ran")}
    for state in hostile, [lambda: 0], Schedule():
        with pytest.raises(ArgumentError, match="state: a value is not plain data"):
            save_state(state, tmp_path / "state")
    assert not list(tmp_path.iterdir())
    torch.save(hostile, tmp_path / "theirs.pt")
    with monkeypatch.context() as patch:
        patch.setattr("weightpack._integrations.checkpoints.nesting.load_restricted", lambda *_: None)
        save_state(hostile, tmp_path / "state")
    for name in "state", "theirs.pt":
        with pytest.raises(FormatError, match=f"{name}.*mkdir"):
            load_state(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with torch.serialization.safe_globals([Schedule]):
        save_state(Schedule(), tmp_path / "state")
        assert load_state(tmp_path / "state").step == 7


def test_a_file_of_torch_save_is_read_and_replaced(tmp_path):
    path = tmp_path / "last.pt"
    torch.save(step(1), path)
    assert_alike(load_state(path), step(1))
    with pytest.raises(ArgumentError, match="it is the base"):
        save_state(step(2), path, base=path)
    for number in 2, 3:
        save_state(step(number), path)
        assert_alike(load_state(path), step(number))
    assert len(list(tmp_path.rglob("*.wpk"))) == 4


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_file_of_torch_save_stays_if_the_folder_cannot_take_its_name(tmp_path, monkeypatch, failure):
    rename = os.rename

    def failing(source, target, **options):
        if os.path.isdir(source):
            raise failure
        rename(source, target, **options)

    torch.save(step(1), path := tmp_path / "last.pt")
    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(failure):
        save_state(step(2), path)
    assert os.listdir(tmp_path) == ["last.pt"]
    assert_alike(load_state(path), step(1))


@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink(), lambda path: path.write_bytes(b"\x80")])
@pytest.mark.parametrize("pattern", ["*.wpk", "*.state"])
def test_harm_to_any_file_is_reported(tmp_path, pattern, harm):
    save_state(step(0), tmp_path)
    path = next(tmp_path.glob(pattern))
    harm(path)
    with pytest.raises((WeightpackError, FileNotFoundError), match=path.name):
        load_state(tmp_path)


def test_a_background_save_has_the_state_as_it_was(tmp_path, device, monkeypatch):
    may_write = threading.Event()

    def held_back(*arguments):
        assert may_write.wait(60)
        return writing.write_shares(*arguments)

    monkeypatch.setattr(saving, "write_shares", held_back)
    state = step(1, device) | {"losses": [0.5], "order": np.arange(3)}
    done = save_state(state, tmp_path / "state", background=True)
    for tensor in state["model"].values():
        tensor.zero_()
    state["losses"].append(0.25)
    state["order"][:] = 0
    assert not done.done()
    assert not (tmp_path / "state").exists()
    may_write.set()
    assert_alike(load_state(tmp_path / "state"), step(1, device) | {"losses": [0.5], "order": np.arange(3)})


@needs_gpu
def test_a_snapshot_follows_the_stream_and_outlasts_the_next_step(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {str(n): torch.zeros(8 << 20, device="cuda") for n in range(16)}
        for number, save in enumerate(("state", "distributed"), start=1):
            torch.cuda._sleep(100_000_000)
            torch._foreach_add_(list(state.values()), 1)
            if save == "state":
                done = save_state(state, tmp_path, background=True)
            else:
                done = dcp.async_save(state, storage_writer=Writer(tmp_path))
            loaded = {name: torch.full_like(tensor, -1) for name, tensor in state.items()}
            torch._foreach_mul_(list(state.values()), 0)
            torch._foreach_add_(list(state.values()), number)
            done.result()
            if save == "state":
                loaded = load_state(tmp_path)
            else:
                dcp.load(loaded, storage_reader=Reader(tmp_path))
            assert all(bool((tensor == number).all()) for tensor in loaded.values())


def test_a_failed_save_leaves_the_old_state_and_is_heard_of(tmp_path, monkeypatch):
    calls = iter(range(100))

    def filling_up(*arguments, **options):
        if next(calls) >= 2:
            raise OSError("the disk is full")
        return save_file(*arguments, **options)

    save_state(step(1), tmp_path / "old")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(weightpack.torch, "save_file", filling_up)
    for name in "old", "new":
        with pytest.warns(WeightpackWarning, match="disk is full"):
            assert isinstance(save_state(step(2), tmp_path / name, background=True).exception(), OSError)
    assert sorted(tmp_path.rglob("*")) == before
    assert_alike(load_state(tmp_path / "old"), step(1))


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_a_failed_save_in_the_background_frees_its_copy(tmp_path, monkeypatch):
    copies = []

    def full(tensors, *_, **__):
        copies.extend(map(weakref.ref, tensors.values()))
        raise OSError("the disk is full")

    monkeypatch.setattr(weightpack.torch, "save_file", full)
    failure = save_state(step(1), tmp_path, background=True).exception()
    gc.collect()
    assert "in full" in "".join(traceback.format_exception(failure))
    assert [copy() is None for copy in copies] == [True] * len(copies) != []


def test_a_signals_handler_saves_in_the_middle_of_a_load(tmp_path):
    torch.save(weights(3), tmp_path / "plain.pt")
    before = signal.signal(signal.SIGTERM, lambda *_: save_state(step(1), tmp_path / "state"))
    try:
        loaded = load_state(tmp_path / "plain.pt", lambda *_: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_alike(loaded, weights(3))
    assert_alike(load_state(tmp_path / "state"), step(1))


def test_a_save_that_gets_no_thread_is_made_at_once(tmp_path, monkeypatch):
    start = threading.Thread.start

    def refusing(thread):
        if thread.name == "weightpack":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)
    assert save_state(step(1), tmp_path, background=True).done()
    assert_alike(load_state(tmp_path), step(1))


def test_a_process_finishes_its_save_and_a_killed_one_leaves_no_checkpoint(tmp_path):
    program = """
        import atexit, os, signal, sys, time, torch
        from weightpack._integrations.checkpoints import shares, writing
        from weightpack.torch import save_state

        writing._MIN_SHARE_LEN = 1000
        state = [torch.arange(1000) + n for n in range(4)]
        if os.fork() == 0:
            shares.Shares.publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            save_state(state, sys.argv[1] + "/killed")
        os.wait()
        assert [name.endswith(".partial") for name in os.listdir(sys.argv[1])] == [True]
        divide = writing._divide
        writing._divide = lambda *arguments: time.sleep(0.3) or divide(*arguments)
        atexit.register(save_state, state, sys.argv[1] + "/at exit", background=True)
        save_state(state, sys.argv[1] + "/finished", background=True, threads=4)
    """
    run_python(program, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["at exit", "finished"]
    for folder in tmp_path.iterdir():
        assert_alike(load_state(folder), [torch.arange(1000) + n for n in range(4)])
