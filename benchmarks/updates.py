"""Encoding a training step's changes from tensors on the GPU to bytes, and applying those in place.

The step moves each weight by about the same distance, from a random place within its rounding interval, as
Adam does. So small weights change most often. The distance is tuned to change the given share of them.
"""

import argparse
from pathlib import Path

import torch

from harness import Setup, rates
from weightpack.torch import apply_file, save


def stepped(weight: torch.Tensor, distance: float) -> torch.Tensor:
    bits = weight.float().view(torch.int32)
    exact = (bits + torch.randint_like(bits, -32767, 32768) * (weight != 0)).view(torch.float32)
    return (exact + distance * (2 * torch.rand_like(exact) - 1)).bfloat16()


def distance_for(weight: torch.Tensor, share: float) -> float:
    distance = 1e-6
    for _ in range(8):
        distance *= share / max(float((stepped(weight, distance) != weight).float().mean()), 1e-9)
    return distance


def measure(setup: Setup, share: float) -> None:
    old = setup.weights(setup.matrices())
    distance = distance_for(next(iter(old.values())), share)
    new = {name: stepped(weight, distance) for name, weight in old.items()}
    size = sum(weight.nbytes for weight in old.values())
    changes = sum(int((old[name] != new[name]).sum()) for name in old)
    target = {name: weight.clone() for name, weight in old.items()}
    update = save(new, base=old)

    def reset() -> None:
        for name, weight in old.items():
            target[name].copy_(weight)

    times: dict[str, list[float]] = {"tensors to bytes": [], "bytes applied": [], "a copy on the GPU": []}
    for _ in range(1 + setup.repeats):
        times["tensors to bytes"].append(setup.seconds(lambda: save(new, base=old)))
        times["a copy on the GPU"].append(setup.seconds(reset))
        times["bytes applied"].append(setup.seconds(lambda: apply_file(target, update)))
        if not all(torch.equal(target[name].view(torch.int16), new[name].view(torch.int16)) for name in new):
            raise RuntimeError("the update did not give the new weights")

    print(
        f"{2 * changes / size:.2%} changed: {len(update):,} bytes, {8 * len(update) / changes:.2f} bits each"
    )
    for name, seconds in times.items():
        print(f"  {name:<20}{rates(size, seconds[1:])} GB/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--gib", type=float, default=4, help="the size of the weights")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.003, 0.01, 0.1])
    arguments = parser.parse_args()
    setup = Setup(arguments.sample, arguments.device, int(arguments.gib * 2**30), arguments.repeats)
    print(setup.describe())
    torch.manual_seed(0)
    for share in arguments.shares:
        measure(setup, share)


if __name__ == "__main__":
    main()
