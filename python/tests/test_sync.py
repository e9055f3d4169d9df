"""`weightpack.sync` in one process."""

import os
import random
import shutil
import signal
from unittest.mock import patch

import pytest
import torch

import weightpack
from resident_support import llama
from support import assert_same, damage, run_python, weights
from sync_support import assert_is_a_version, blank, state, stepped
from weightpack import ArgumentError, FormatError, WeightpackError
from weightpack._integrations import view
from weightpack._integrations.sync import layout, log, patching
from weightpack.sync import Publisher, Subscriber


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(layout, "_MIN_BATCH_LEN", 40_000)


def publish(place, count, **options):
    """Each version is the state of the step of its number."""
    publisher = Publisher(place, **options)
    for step in range(1, count + 1):
        assert publisher.publish(state(step)) == step
    return publisher


def data(place, version, kind):
    return sorted(place.glob(f"data/{version:010}-*-{kind}-*"))


def record(place, version):
    return place / f"{version:010}.version"


def following(place, version):
    subscriber, model = Subscriber(place), blank()
    assert subscriber.update(model, version) == version
    return subscriber, model


@pytest.mark.parametrize("keeps_on_host", [True, False])
def test_each_version_arrives_exactly_and_small(tmp_path, device, keeps_on_host):
    publisher = Publisher(tmp_path / "new", keep_on="cpu" if keeps_on_host else device)
    subscriber, model = Subscriber(tmp_path / "new"), blank(device)
    assert subscriber.update(model) is None
    for step in range(1, 13):
        assert publisher.publish(state(step, device=device)) == publisher.version == step
        assert subscriber.update(model) == subscriber.version == step
        assert_same(model, state(step))
        if step == 1:
            for file in data(tmp_path / "new", 1, "anchor"):
                file.unlink()
    (update,) = data(tmp_path / "new", 12, "update")
    assert update.stat().st_size < sum(tensor.nbytes for tensor in model.values()) / 20
    assert subscriber.update(model) == 12


def test_fetching_leaves_the_model_alone_and_applying_needs_no_place(tmp_path, device):
    publisher, subscriber, model = publish(tmp_path / "p", 1), Subscriber(tmp_path / "p"), blank(device)
    assert (subscriber.fetch(model), subscriber.version) == (1, None)
    assert_same(model, blank())
    assert subscriber.apply() == 1
    assert subscriber.fetch(model) is None
    publisher.publish(state(2))
    assert (subscriber.fetch(model), subscriber.version) == (2, 1)
    assert_same(model, state(1))
    shutil.rmtree(tmp_path / "p")
    assert subscriber.apply() == subscriber.apply() == 2
    assert_same(model, state(2))


def test_late_and_slow_subscribers_catch_up_while_old_versions_go(tmp_path):
    publisher = publish(tmp_path, 1, anchor_every=3)
    slow, slower = following(tmp_path, 1), following(tmp_path, 1)
    for step in range(2, 12):
        publisher.publish(state(step))
        if step % 4 == 0:
            assert slow[0].update(slow[1]) == assert_is_a_version(slow[1])[0] == step
    assert slower[0].update(slower[1]) == assert_is_a_version(slower[1])[0] == 11
    assert {int(file.name[:10]) for file in tmp_path.rglob("0*")} == set(range(7, 12))
    for version in 9, 7, 8, 11, 10:
        assert slow[0].update(slow[1], version) == assert_is_a_version(slow[1])[0] == version
    with pytest.raises(ArgumentError, match="version 6 is not there; it has versions 7 to 11"):
        slow[0].update(slow[1], 6)


def test_the_unfinished_file_of_a_killed_publisher_goes_with_old_versions(tmp_path):
    publisher = publish(tmp_path, 1)
    killed, running = (tmp_path / f"data/.weightpack-{name}.partial" for name in ("killed", "running"))
    for file in killed, running:
        file.touch()
    os.utime(killed, (0, 0))
    publisher.publish(state(2), anchor=True)
    assert list(tmp_path.rglob("*.partial")) == [running]


def test_versions_that_go_during_a_fetch(tmp_path, monkeypatch):
    publisher, read = publish(tmp_path, 2, keep_anchors=1), log.Log.read

    def overtaken(self, name):
        if name.startswith("data") and next(first, False):
            publisher.publish(state(3), anchor=True)
        return read(self, name)

    first = iter([True])
    monkeypatch.setattr(log.Log, "read", overtaken)
    model = blank()
    assert Subscriber(tmp_path).update(model) == assert_is_a_version(model)[0] == 3


def test_modules_with_tied_weights_and_a_cast(tmp_path, device):
    trained, served = llama().float().to(device), llama().bfloat16().to(device)
    for model in trained, served:
        model.lm_head.weight = model.model.embed_tokens.weight
    publisher, subscriber = Publisher(tmp_path, dtype=torch.bfloat16), Subscriber(tmp_path)
    optimizer = torch.optim.AdamW(trained.parameters(), 1e-5)
    tokens = torch.arange(8, device=device)[None]
    for _ in range(3):
        trained(tokens, labels=tokens).loss.backward()
        optimizer.step()
        with view.showing():
            assert publisher.publish(trained) == subscriber.update(served)
        assert_same(served.state_dict(), {name: t.bfloat16() for name, t in trained.state_dict().items()})


@pytest.mark.parametrize("is_dense", [False, True])
def test_targets_with_any_strides_and_part_of_the_names(tmp_path, device, is_dense):
    with torch.inference_mode():
        merged = torch.zeros(301, 130, dtype=torch.bfloat16, device=device)
        model = {"embed": merged[:, 1:129], "up": merged.new_zeros(130, 96).T}
    publisher, subscriber = Publisher(tmp_path), Subscriber(tmp_path)
    for step in range(4):
        new = state(step, seed=step if is_dense else 0)
        assert publisher.publish(new) == subscriber.update(model)
        assert_same(model, {name: new[name] for name in model})
    assert not merged[:, ::129].any()


def test_every_bit_pattern_arrives(tmp_path, device):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    publisher, subscriber, model = Publisher(tmp_path), Subscriber(tmp_path), {"w": patterns.to(device) * 0}
    flipped = patterns.clone()
    flipped.view(torch.int16)[::64] ^= -(2**15)
    for new in patterns, flipped, stepped(patterns, 1):
        assert publisher.publish({"w": new.to(device)}) == subscriber.update(model)
        assert_same(model["w"], new)


def test_a_model_that_does_not_fit_is_left_as_it_was(tmp_path):
    publish(tmp_path, 1)
    for name, tensor, cause in [
        ("up", weights(96, 131), r"published as BF16 \[96, 130\], and the model has BF16 \[96, 131\]"),
        ("norm", weights(128), "published as F32"),
        ("more", weights(2), "not published"),
        ("up", weights(130).expand(96, 130), "no memory of its own"),
        ("up", weights(96, 130, device="meta"), "not a dense tensor"),
    ]:
        model, subscriber = blank(), Subscriber(tmp_path)
        with pytest.raises(ArgumentError, match=f'"{name}": .*{cause}'):
            subscriber.update(model | {name: tensor})
        assert subscriber.version is None
        assert_same(model, blank())
    module = torch.nn.Module()
    module.register_buffer("up", blank()["up"])
    with pytest.raises(ArgumentError, match='"embed": it is published, and the model lacks it'):
        Subscriber(tmp_path).update(module)


def test_weights_that_only_the_subscriber_ties_must_agree(tmp_path):
    publisher, subscriber = Publisher(tmp_path), Subscriber(tmp_path)
    model, start = dict.fromkeys(("in", "out"), weights(301, 128, seed=9)), weights(301, 128)
    for step in 1, 2:
        publisher.publish({"in": stepped(start, step), "out": stepped(start, step)})
        assert subscriber.update(model) == step
    publisher.publish({"in": stepped(start, 3), "out": stepped(start, 2)})
    with pytest.raises(ArgumentError, match='"out": the model ties it to "in"'):
        subscriber.update(model)
    assert_same(model["in"], stepped(start, subscriber.version))


@pytest.mark.parametrize(
    "views_of",
    [
        lambda whole: {"first": whole, "second": whole[100:200]},
        lambda whole: {"first": whole, "second": whole.T},
        lambda whole: {"first": whole[:200], "second": whole[100:]},
        lambda whole: {"first": whole[:, :70], "second": whole.view(torch.uint8)[:, 99:]},
    ],
    ids=["a part", "transposed", "partly", "another type"],
)
def test_weights_that_overlap_in_the_subscriber_must_agree(tmp_path, device, views_of):
    def version(step):
        return views_of(stepped(weights(301, 128), step))

    publisher, subscriber = Publisher(tmp_path), Subscriber(tmp_path)
    model = views_of(weights(301, 128, seed=9).to(device))
    for step in 1, 2:
        publisher.publish(version(step))
        assert subscriber.update(model) == step
        assert_same(model, version(step))
    publisher.publish(version(3) | {"second": version(2)["second"]})
    with pytest.raises(ArgumentError, match='"first": it overlaps "second" in the model'):
        subscriber.update(model)
    assert_same(model, version(subscriber.version))


def test_columns_of_one_matrix_may_change_apart(tmp_path):
    whole, published = (
        weights(301, 128, seed=9),
        {"left": weights(301, 64), "right": weights(301, 64, seed=1)},
    )
    Publisher(tmp_path).publish(published)
    assert Subscriber(tmp_path).update({"left": whole[:, :64], "right": whole[:, 64:]}) == 1
    assert_same(whole, torch.cat(list(published.values()), dim=1))


def test_a_model_that_has_been_changed_or_swapped_starts_again(tmp_path):
    publisher = publish(tmp_path, 2)
    subscriber, model = following(tmp_path, 2)
    model["up"].zero_()
    for target in model, blank(), model:
        assert subscriber.update(target) == assert_is_a_version(target)[0] == 2
    publisher.publish(state(3))
    # PyTorch does not count this write, and the update's own check finds it.
    model["frozen"].data[0, 0] = 1
    assert subscriber.update(model) == assert_is_a_version(model)[0] == 3
    publisher.publish(state(4))
    subscriber.fetch(model)
    model["up"].zero_()
    with pytest.raises(ArgumentError, match="changed since"):
        subscriber.apply()
    assert subscriber.version is None


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_gets_other_memory_after_a_fetch_is_refused(tmp_path, assign):
    trained, served = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    Publisher(tmp_path).publish(trained)
    subscriber = Subscriber(tmp_path)
    assert subscriber.fetch(served) == 1
    if assign:
        served.load_state_dict(torch.nn.Linear(8, 8).state_dict(), assign=True)
    else:
        # As when it goes to another device and back.
        served.double().float()
    with pytest.raises(ArgumentError, match="changed since"):
        subscriber.apply()
    assert subscriber.apply() is None
    assert subscriber.update(served) == 1
    assert_same(served.state_dict(), trained.state_dict())


def test_other_tensors_start_from_an_anchor(tmp_path):
    publisher = publish(tmp_path, 2)
    subscriber, model = following(tmp_path, 2)
    assert publisher.publish(state(3) | {"more": weights(5)}) == subscriber.update(model) == 3
    assert_same(model, state(3))
    assert not data(tmp_path, 3, "update")


def test_other_tensors_start_from_an_anchor_after_a_failure_too(tmp_path):
    first, second = weights(8, 8), weights(8, 8, seed=1)
    publisher = Publisher(tmp_path)
    publisher.publish({"in": first, "out": first})
    with patch.object(log.Log, "list", side_effect=TimeoutError), pytest.raises(TimeoutError):
        publisher.publish({"in": first, "out": second})
    model = {"in": torch.zeros_like(first), "out": torch.zeros_like(first)}
    assert publisher.publish({"in": first, "out": second}) == Subscriber(tmp_path).update(model) == 2
    assert_same(model, {"in": first, "out": second})


def replace_with_older(path):
    older = next(path.parent.glob(f"0000000002*{path.name[-8:]}"))
    shutil.copy(older, path)


@pytest.mark.parametrize(
    "harm", [damage, lambda f: f.unlink(), lambda f: f.write_bytes(b""), replace_with_older]
)
@pytest.mark.parametrize("is_record", [False, True])
def test_a_broken_link_is_named_and_the_next_anchor_mends_it(tmp_path, harm, is_record):
    publisher = publish(tmp_path, 4)
    subscriber, model = following(tmp_path, 1)
    harm(file := record(tmp_path, 3) if is_record else data(tmp_path, 3, "update")[0])
    with pytest.raises(FormatError, match=file.name):
        subscriber.update(model)
    assert subscriber.version == assert_is_a_version(model)[0] == 1
    assert subscriber.update(model, 2) == 2
    publisher.publish(state(5), anchor=True)
    assert subscriber.update(model) == assert_is_a_version(model)[0] == 5


def test_a_damaged_anchor_or_update_is_passed_by(tmp_path):
    publish(tmp_path, 6, anchor_every=2, keep_anchors=None)
    subscriber, model = following(tmp_path, 2)
    damage(data(tmp_path, 5, "anchor")[0])
    damage(data(tmp_path, 3, "update")[0])
    assert subscriber.update(model) == assert_is_a_version(model)[0] == 6
    assert assert_is_a_version(following(tmp_path, 6)[1])[0] == 6


def test_a_publisher_makes_up_for_a_lost_record(tmp_path):
    publisher = publish(tmp_path, 3)
    subscriber, model = following(tmp_path, 3)
    record(tmp_path, 3).unlink()
    assert subscriber.update(model) == 3
    assert publisher.publish(state(4)) == subscriber.update(model) == assert_is_a_version(model)[0] == 4


@pytest.mark.parametrize("seed", range(4))
def test_files_that_are_dropped_repeated_reordered_and_damaged(tmp_path, seed):
    choice, source, place = random.Random(seed), tmp_path / "source", tmp_path / "place"
    publish(source, 8, anchor_every=3, keep_anchors=None)
    files = sorted(file.relative_to(source) for file in source.rglob("0*"))
    (place / "data").mkdir(parents=True)
    subscriber, model = Subscriber(place), blank()
    for file in choice.sample(files, len(files)) + choice.choices(files, k=15):
        harm = choice.random()
        shutil.copy(source / (choice.choice(files) if harm < 0.1 else file), place / file)
        if harm > 0.9:
            damage(place / file, choice.random())
        elif harm > 0.85:
            (place / file).unlink()
        before = subscriber.version
        try:
            subscriber.update(model)
        except FormatError:
            assert subscriber.version == before
        assert (subscriber.version or 0) >= (before or 0)
        assert_same(model, state(subscriber.version) if subscriber.version else blank())
    shutil.copytree(source, place, dirs_exist_ok=True)
    assert subscriber.update(model) == assert_is_a_version(model)[0] == 8


def test_a_new_publisher_takes_over_and_the_old_one_fails(tmp_path):
    old = publish(tmp_path, 2)
    subscriber, model = following(tmp_path, 2)
    new = Publisher(tmp_path)
    assert new.publish(state(1, seed=7)) == 3
    for _ in range(2):
        with pytest.raises(WeightpackError, match="another publisher has taken over"):
            old.publish(state(3))
    assert new.publish(state(2, seed=7)) == subscriber.update(model) == 4
    assert assert_is_a_version(model) == (2, 7)


def test_a_slow_publisher_takes_over_from_a_quick_one(tmp_path, monkeypatch):
    old, new, refusals = publish(tmp_path, 1), Publisher(tmp_path), []
    write = new._write

    def overtaken(*arguments):
        with pytest.raises(WeightpackError, match="taken over") as refusal:
            old.publish(state(2))
        refusals.append(refusal)
        return write(*arguments)

    monkeypatch.setattr(new, "_write", overtaken)
    assert (new.publish(state(1, seed=7)), len(refusals)) == (2, 1)


def test_the_number_of_a_removed_version_is_not_used_again(tmp_path, monkeypatch):
    slow, others = Publisher(tmp_path), iter([3])
    write = slow._write

    def overtaken(*arguments):
        publish(tmp_path, next(others, 0), anchor_every=1, keep_anchors=1)
        return write(*arguments)

    monkeypatch.setattr(slow, "_write", overtaken)
    assert slow.publish(state(1, seed=7)) == 4


def test_a_place_that_is_emptied_and_used_again(tmp_path):
    publish(tmp_path / "p", 3)
    subscriber, model = following(tmp_path / "p", 3)
    shutil.rmtree(tmp_path / "p")
    assert subscriber.update(model) == 3
    assert Publisher(tmp_path / "p").publish(state(1, seed=7)) == subscriber.update(model) == 1
    assert assert_is_a_version(model) == (1, 7)


@pytest.mark.parametrize("failing", ["write", "create"])
def test_a_publisher_goes_on_after_a_failure(tmp_path, failing):
    def full(*_):
        raise OSError("the disk is full")

    publisher = publish(tmp_path, 2)
    subscriber, model = following(tmp_path, 2)
    with patch.object(log.Log, failing, full), pytest.raises(OSError, match="disk is full"):
        publisher.publish(state(9))
    assert subscriber.update(model) == 2
    assert publisher.publish(state(3)) == subscriber.update(model) == assert_is_a_version(model)[0] == 3


def test_ctrl_c_waits_for_the_end_of_an_apply(tmp_path, monkeypatch):
    publish(tmp_path, 2)
    subscriber, model = following(tmp_path, 1)
    write = patching._Patch.write
    monkeypatch.setattr(
        patching._Patch, "write", lambda patch: signal.raise_signal(signal.SIGINT) or write(patch)
    )
    # A job that a shell starts in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            subscriber.update(model)
    finally:
        signal.signal(signal.SIGINT, before)
    assert subscriber.version == assert_is_a_version(model)[0] == 2


def test_a_publisher_keeps_under_70_percent(tmp_path):
    start, publisher = {str(n): weights(512, 1024, seed=n) for n in range(2)}, Publisher(tmp_path)
    with patch.object(layout, "_MIN_BATCH_LEN", 1 << 20):
        for step in range(5):
            publisher.publish({name: stepped(tensor, step) for name, tensor in start.items()})
            kept = sum(len(data) for kept in publisher._kept.values() for data in (kept.start, *kept.updates))
            assert 0.6 < kept / (2 << 20) < 0.7


def test_the_updates_that_are_kept_are_a_share_of_what_is_published(tmp_path):
    """Master weights have twice the bytes, and tied ones count once."""
    tensors = {str(n): weights(256, 512, seed=n) for n in range(4)}
    publisher, shares = Publisher(tmp_path, dtype=torch.bfloat16), []
    with patch.object(layout, "_MIN_BATCH_LEN", 1 << 18):
        for step in range(6):
            for tensor in tensors.values():
                tensor.view(torch.int16).view(-1)[step::400] += 1
            masters = {name: tensor.float() for name, tensor in tensors.items()}
            publisher.publish(masters | {"tied": masters["0"]})
            shares.append(sum(kept.updates_len for kept in publisher._kept.values()) / (1 << 20))
    assert 0.005 < max(shares) <= 0.0075


def test_a_thread_publishes_after_the_main_one_has_ended(tmp_path):
    program = """
        import sys, threading, torch
        from weightpack.sync import Publisher

        def train():
            threading.main_thread().join()
            publisher.publish({"w": torch.ones(4)})

        publisher = Publisher(sys.argv[1])
        publisher.publish({"w": torch.zeros(4)})
        threading.Thread(target=train).start()
    """
    run_python(program, tmp_path)
    model = {"w": torch.zeros(4)}
    assert Subscriber(tmp_path).update(model) == 2
    assert_same(model["w"], torch.ones(4))


def test_refusals(tmp_path):
    for options in {"anchor_every": 0}, {"keep_anchors": 0}, {"dtype": torch.int8}, {"keep_on": "meta"}:
        with pytest.raises(ArgumentError):
            Publisher(tmp_path, **options)
    if not torch.cuda.is_available():
        with pytest.raises(weightpack.GpuError):
            Publisher(tmp_path, keep_on="cuda")
    for bad in {}, [weights(2)], {"a": 1}, {0: weights(2)}, {"a": torch.eye(2).to_sparse()}:
        with pytest.raises(ArgumentError, match=tmp_path.name):
            Publisher(tmp_path).publish(bad)
    assert not list(tmp_path.iterdir())
