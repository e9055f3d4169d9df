"""A packed folder knows what it holds, and a load of one is never a mixture."""

import os
import random
import threading

import numpy as np
import pytest

import weightpack
from weightpack.numpy import load_file, save_file


def write_model(folder, value):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for number in range(1, 5):
        tensors = {f"t{number}": np.full(8, value, np.uint8)}
        save_file(tensors, folder / f"model-{number:05}-of-00004.safetensors")
    return folder


def test_an_edit_and_a_link_out_of_the_folder_must_be_asked_for(tmp_path):
    source, packed, restored = write_model(tmp_path / "in", 1), tmp_path / "packed", tmp_path / "out"
    (tmp_path / "key").write_text("secret")
    (source / "notes").symlink_to("../key")
    with pytest.raises(weightpack.WeightpackError, match="follow_links=True"):
        weightpack.compress(source, packed)
    weightpack.compress(source, packed, follow_links=True)

    (packed / "config.json").write_text('{"edited": true}')
    assert len(load_file(packed)) == 4
    with pytest.raises(weightpack.WeightpackError, match=r'accept=\["config.json"\]'):
        weightpack.decompress(packed, restored)
    weightpack.verify(packed, accept="config.json")
    weightpack.decompress(packed, restored, accept=["config.json"])
    assert (restored / "config.json").read_text() == '{"edited": true}'


def test_loads_that_overlap_forced_writes_give_no_mixture(tmp_path):
    """WEIGHTPACK_TEST_LOADS sets the number of loads."""
    for value in range(3):
        weightpack.compress(write_model(tmp_path / f"{value}", value), tmp_path / f"{value}.wpk")
    out, is_done, choose = tmp_path / "out", threading.Event(), random.Random(1).randrange

    def rewrite():
        while not is_done.is_set():
            if choose(2):
                weightpack.compress(tmp_path / f"{choose(3)}", out, force=True)
            else:
                weightpack.decompress(tmp_path / f"{choose(3)}.wpk", out, force=True)

    writer = threading.Thread(target=rewrite)
    writer.start()
    loads, seen = int(os.environ.get("WEIGHTPACK_TEST_LOADS", "200")), set()
    try:
        while loads > 0 or len(seen) < 2:
            assert writer.is_alive()
            loads -= 1
            try:
                tensors = load_file(out)
            except (weightpack.WeightpackError, OSError):
                continue
            seen.add(tuple(int(tensor[0]) for tensor in tensors.values()))
    finally:
        is_done.set()
        writer.join()
    assert seen <= {(value,) * 4 for value in range(3)}
