"""Times checkpoints of training state beside PyTorch's own. All output is read back and checked.

A folder in memory, such as /dev/shm, shows the libraries' speed and not the disk's.
"""

import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save as dcp_async_save
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from harness import Setup, in_new_process, parser, rates, setup_from
from weightpack.distributed import Reader, Writer
from weightpack.torch import load_state, save_state

State = dict[str, torch.Tensor]


def read_back(setup: Setup, state: State, path: Path) -> None:
    if (path / "weightpack.state").exists():
        loaded = load_state(path)
    else:
        loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        is_ours = (path / "weightpack.metadata").exists()
        dcp_load(loaded, storage_reader=Reader(path) if is_ours else FileSystemReader(path))
    setup.check(loaded, setup.matrices())


def with_writer(state: State, path: Path) -> Any:
    return dcp_save(state, storage_writer=Writer(path))


def with_their_writer(state: State, path: Path) -> Any:
    return dcp_save(state, storage_writer=FileSystemWriter(path, thread_count=16))


def in_background(state: State, path: Path) -> Any:
    return save_state(state, path, background=True)


def with_writer_in_background(state: State, path: Path) -> Any:
    return dcp_async_save(state, storage_writer=Writer(path))


def speed(setup: Setup, save: Callable[[State, Path], Any], path: Path, repeats: int) -> str:
    state, times = setup.weights(setup.matrices()), []
    for _ in range(1 + repeats):
        shutil.rmtree(path, ignore_errors=True)
        times.append(setup.seconds(lambda: save(state, path)))
    read_back(setup, state, path)
    size = sum(tensor.nbytes for tensor in state.values())
    return f"first {rates(size, times[:1])}   then {rates(size, times[1:])} GB/s"


def milliseconds(times: list[float]) -> str:
    return f"first {times[0] * 1e3:7.1f}   then {statistics.median(times[1:]) * 1e3:7.1f} ms"


def pause(setup: Setup, save: Callable[[State, Path], Any], path: Path) -> str:
    """The pause lasts until the next step has changed a weight."""
    state, times = setup.weights(setup.matrices()), []
    weight = next(iter(state.values()))
    for _ in range(1 + setup.repeats):
        shutil.rmtree(path, ignore_errors=True)
        setup.synchronize()
        start = time.perf_counter()
        saving = save(state, path)
        weight.neg_()
        if weight.is_cuda:
            torch.cuda.current_stream(weight.device).synchronize()
        times.append(time.perf_counter() - start)
        saving.result()
        weight.neg_()
    read_back(setup, state, path)
    return milliseconds(times)


def raw_copy(setup: Setup) -> str:
    """One copy of as many bytes, to memory that is pinned already."""
    source = torch.empty(setup.size, dtype=torch.uint8, device=setup.device)
    start = time.perf_counter()
    target = torch.empty(setup.size, dtype=torch.uint8, pin_memory=source.is_cuda)
    pinning = time.perf_counter() - start
    times = [setup.seconds(lambda: target.copy_(source)) for _ in range(1 + setup.repeats)]
    return milliseconds([pinning + times[0], *times[1:]])


def main() -> None:
    arguments = parser(__doc__).parse_args()
    setup = setup_from(arguments)
    warnings.filterwarnings("ignore", "torch.distributed is")
    print(in_new_process(setup.describe), flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = Path(folder, "checkpoint")
        cases: list[tuple[Any, ...]] = [
            ("dcp.save, our Writer", speed, setup, with_writer, path, setup.repeats),
            ("save_state", speed, setup, save_state, path, setup.repeats),
            ("dcp.save, PyTorch's on 16 threads", speed, setup, with_their_writer, path, 1),
            ("pause: a raw copy to pinned memory", raw_copy, setup),
            ("pause: save_state in the background", pause, setup, in_background, path),
            ("pause: dcp.async_save, our Writer", pause, setup, with_writer_in_background, path),
        ]
        for label, *case in cases:
            print(f"{label:40}{in_new_process(*case)}", flush=True)


if __name__ == "__main__":
    main()
