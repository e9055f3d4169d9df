"""Times `save_file` beside safetensors. Rates are GB/s of weights, and all output is read back and checked.

A folder in memory, such as /dev/shm, shows the libraries' speed and not the disk's.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import weightpack.torch
from harness import Setup, in_new_process, parser, rates, setup_from


def measure(setup: Setup, save: Callable[[dict[str, torch.Tensor], Path], object], path: Path) -> str:
    tensors = setup.weights(setup.matrices())
    size, times = sum(tensor.nbytes for tensor in tensors.values()), []
    for _ in range(1 + setup.repeats):
        path.unlink(missing_ok=True)
        times.append(setup.seconds(lambda: save(tensors, path)))
    setup.check(weightpack.torch.load_file(path, setup.device), setup.matrices())
    share = path.stat().st_size / size
    path.unlink()
    return f"first {rates(size, times[:1])}   then {rates(size, times[1:]):24}   size {share:.1%}"


def main() -> None:
    arguments = parser(__doc__).parse_args()
    setup = setup_from(arguments)
    print(in_new_process(setup.describe), flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for label, save, name in [
            ("weightpack save_file", weightpack.torch.save_file, "w.safetensors.wpk"),
            ("safetensors save_file", safetensors.torch.save_file, "w.safetensors"),
            ("weightpack save_file, plain file", weightpack.torch.save_file, "w.safetensors"),
        ]:
            print(f"{label:36}{in_new_process(measure, setup, save, Path(folder, name))}", flush=True)


if __name__ == "__main__":
    main()
