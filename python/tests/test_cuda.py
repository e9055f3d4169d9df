"""What only a real GPU can show: streams, contexts, memory and CuPy."""

import threading

import numpy as np
import pytest
import torch

from support import assert_same, needs_gpu, raw, weights
from weightpack import ArgumentError, compress, safe_open
from weightpack.batch import Codec, compress_bound
from weightpack.torch import load_file, load_into, save_file

pytestmark = needs_gpu
# About a millisecond.
BUSY = 2_000_000


@pytest.mark.parametrize("gpu", ["cuda", "cuda:0", 0, torch.device("cuda"), torch.device("cuda", 0)])
def test_every_way_to_name_a_gpu(path, saved, gpu):
    with safe_open(path, "pt", gpu) as file:
        tensor = file.get_tensor("big")
    assert tensor.device == torch.device("cuda", 0)
    assert file.stats.bytes_decoded_on_cpu == 0
    assert_same(tensor @ tensor.T, saved["big"].cuda() @ saved["big"].cuda().T)


def test_a_load_is_ordered_with_the_current_stream(path, saved):
    wanted, wrong = saved["big"].cuda(), torch.zeros((), dtype=torch.long, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), safe_open(path, "pt", "cuda") as file:
        for _ in range(200):
            # The allocator hands this memory to the load while the write to it is still queued.
            pending = torch.empty_like(wanted)
            torch.cuda._sleep(BUSY)
            pending.fill_(1)
            del pending
            wrong += (file.get_tensor("big") != wanted).sum()
        assert wrong.item() == 0


def test_a_save_waits_for_the_current_stream(path):
    wanted = weights(1024, 1024, device="cuda")
    tensor = torch.zeros_like(wanted)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200 * BUSY)
        tensor.copy_(wanted)
        assert save_file({"w": tensor}, path).bytes_encoded_on_gpu == tensor.nbytes
    assert_same(load_file(path)["w"], wanted)


def test_load_use_and_drop_on_three_threads(path, saved):
    box = {}
    for step in (
        lambda: box.update(load_file(path, "cuda")),
        lambda: box.update(copy=raw(box["big"])),
        lambda: box.pop("big"),
    ):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert "big" not in box
    assert box["copy"] == raw(saved["big"])


def test_pytorch_accounts_for_the_memory_and_can_run_out_of_it(path):
    save_file({f"{n}": weights(4096, 1024, seed=n) for n in range(8)}, path)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 20)) / total)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError, match=path.name):
            load_file(path, "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    before = torch.cuda.memory_allocated()
    loaded = load_file(path, "cuda")
    assert torch.cuda.memory_allocated() - before == sum(tensor.nbytes for tensor in loaded.values())


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_standard_codecs_decode_on_the_gpu(tmp_path, path, codec):
    save_file({"w": weights(2048, 1024)}, tmp_path / "m.safetensors")
    compress(tmp_path / "m.safetensors", path, codec=codec)
    with safe_open(path, "pt", "cuda") as file:
        assert_same(file.get_tensor("w"), weights(2048, 1024))
    assert file.stats.bytes_decoded_on_cpu == 0


def test_cupy(path, saved, tmp_path):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True), safe_open(path, "cupy") as file:
        arrays = file.get_tensors()
        for name, array in arrays.items():
            assert isinstance(array, cupy.ndarray)
            assert array.get().tobytes() == raw(saved[name])
        assert file.get_slice("bias")[700:5:-3].get().tobytes() == saved["bias"].numpy()[700:5:-3].tobytes()
        target = cupy.zeros((768, 2), np.float32)[:, 1]
        file.load_into({"bias": target})
        save_file({"bias": target, "step": arrays["step"]}, tmp_path / "again")
    assert_same(load_file(tmp_path / "again"), {name: saved[name] for name in ("bias", "step")})


def test_any_array_with_the_cuda_array_interface(path, saved):
    class Foreign:
        def __init__(self, tensor):
            self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__

    target = torch.zeros(768, 2, device="cuda")
    with pytest.raises(ArgumentError, match="not contiguous"):
        load_into({"bias": Foreign(target[:, 0])}, path)
    load_into({"bias": Foreign(target.view(-1)[:768])}, path)
    assert_same(target.view(-1)[:768], saved["bias"])


def test_batches_of_zstandard_on_a_busy_stream():
    codec, wanted = Codec(), [weights(300, 300, seed=n, device="cuda") for n in range(5)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        frames = [torch.empty(compress_bound(t.nbytes), dtype=torch.uint8, device="cuda") for t in wanted]
        torch.cuda._sleep(50 * BUSY)
        sizes = codec.compress([tensor.clone() for tensor in wanted], frames)
        assert max(sizes) < 0.9 * wanted[0].nbytes
        found = [torch.zeros_like(tensor) for tensor in wanted]
        frames = [frame[:size] for frame, size in zip(frames, sizes, strict=True)]
        assert codec.decompress(frames, found) == [tensor.nbytes for tensor in wanted]
        assert_same(torch.stack(found), torch.stack(wanted))
