"""`get_tensor` reads ahead of a loop, and that changes nothing but the speed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightpack
from support import assert_same, damage, needs_gpu, weights
from weightpack._core import loops
from weightpack._frameworks.torch import Torch
from weightpack.torch import save_file

SIZE = 1 << 16


@pytest.fixture
def tensors(path):
    """The file has the wider type first, so its order is not that of the names."""
    made = {f"t{n:02}": weights(SIZE // 2, seed=n) for n in range(40)}
    made |= {f"t{n:02}": weights(SIZE // 4, seed=n, dtype=torch.float32) for n in range(1, 40, 2)}
    save_file(made, path)
    return made


def ahead_of(file, names):
    """How many more tensors have been loaded than taken, after each of the names."""
    counts = []
    for taken, name in enumerate(names, 1):
        file.get_tensor(name)
        counts.append(file.stats.bytes_out // SIZE - taken)
    return counts


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
def test_a_loop_takes_few_loads_and_reads_nothing_twice(path, tensors, device, order):
    with weightpack.safe_open(path, "pt", device) as file:
        assert file.keys() != file.offset_keys()
        found, totals = {}, set()
        for name in getattr(file, order)():
            found[name] = file.get_tensor(name)
            totals.add(file.stats.bytes_out // SIZE)
    assert_same(found, tensors)
    assert sorted(totals) == [1, 2, 6, 14, 30, 40]
    assert len({tensor.untyped_storage().data_ptr() for tensor in found.values()}) == 40


def test_it_gets_no_further_ahead_than_a_batch(path, tensors, monkeypatch):
    monkeypatch.setattr(loops, "BATCH", 4 * SIZE)
    with weightpack.safe_open(path, "pt") as file:
        assert max(ahead_of(file, file.keys())) == 4


def test_it_leaves_most_of_a_devices_free_memory(path, tensors, monkeypatch):
    monkeypatch.setattr(Torch, "spare_bytes", lambda *_: 16 * SIZE)
    with weightpack.safe_open(path, "pt") as file:
        assert max(ahead_of(file, file.keys())) == 2


def test_nothing_is_read_ahead_of_a_caller_who_skips_or_whose_devices_vary(path, tensors):
    with weightpack.safe_open(path, "pt") as file:
        assert set(ahead_of(file, file.keys()[::3])) == {0}
    with weightpack.safe_open(path, "pt", lambda name: "cpu") as file:
        assert set(ahead_of(file, file.keys())) == {0}


def test_any_order_from_any_threads_gives_fresh_right_values(path, tensors):
    def wander(seed):
        chance, names, place = random.Random(seed), file.keys(), 0
        for _ in range(150):
            place = (place + chance.choice([1] * 9 + [0, -1, 5])) % len(names)
            found = file.get_tensor(names[place])
            assert_same(found, tensors[names[place]])
            found.zero_()

    with weightpack.safe_open(path, "pt") as file:
        wander(0)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(wander, range(1, 4)))


def test_damage_fails_only_the_tensor_that_has_it(path, tensors):
    damage(path)
    failed = {}
    with weightpack.safe_open(path, "pt") as file:
        for name in file.offset_keys():
            try:
                assert_same(file.get_tensor(name), tensors[name])
            except weightpack.FormatError as error:
                failed[name] = str(error)
    [(name, message)] = failed.items()
    assert name in message


def test_a_tensor_from_inference_mode_is_not_handed_out_after_it(path, tensors):
    with weightpack.safe_open(path, "pt") as file:
        with torch.inference_mode():
            assert ahead_of(file, file.keys()[:3])[-1] > 0
        assert not file.get_tensor(file.keys()[3]).is_inference()


@needs_gpu
def test_a_tensor_belongs_to_the_stream_that_asked_for_it(path, tensors):
    with weightpack.safe_open(path, "pt", "cuda:0") as file, torch.cuda.stream(torch.cuda.Stream()):
        ahead_of(file, file.keys()[:3])
        with torch.cuda.stream(other := torch.cuda.Stream()):
            address = (held := file.get_tensor(file.keys()[3])).data_ptr()
    segments = [s for s in torch.cuda.memory_snapshot() if 0 <= address - s["address"] < s["total_size"]]
    assert [segment["stream"] for segment in segments] == [other.cuda_stream]
    assert_same(held, tensors["t03"])
