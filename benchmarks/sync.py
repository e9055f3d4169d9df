"""Times `weightpack.sync` for steps that change 1% of the weights, and measures what a publisher holds."""

import statistics
import tempfile
from pathlib import Path

import torch

from harness import Setup, in_new_process, parser, setup_from
from weightpack.sync import Publisher, Subscriber


def take_step(tensors: dict[str, torch.Tensor]) -> None:
    """One weight in a hundred moves by a unit in its last place."""
    for tensor in tensors.values():
        bits = tensor.view(-1).view(torch.int16)
        places = torch.randint(len(bits), (len(bits) // 100,), device=tensor.device)
        bits[places] = bits[places] ^ 1


def host_memory() -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) << 10


def gpu_memory_beside_pytorch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure(setup: Setup, keep_on: str, folder: Path) -> str:
    trained = setup.weights(setup.matrices())
    served = {name: torch.zeros_like(tensor) for name, tensor in trained.items()}
    size, is_gpu = sum(tensor.nbytes for tensor in trained.values()), setup.device != "cpu"
    with tempfile.TemporaryDirectory(dir=folder) as place:
        # What any first call allocates is not the publisher's.
        warm, first = Publisher(Path(place, "warm"), keep_on=keep_on), dict(list(trained.items())[:2])
        for _ in range(2):
            take_step(first)
            warm.publish(first)
        del warm
        host_before, gpu_before = host_memory(), torch.cuda.memory_allocated() if is_gpu else 0
        beside_before = gpu_memory_beside_pytorch() if is_gpu else 0
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        publisher = Publisher(place, keep_on=keep_on)
        anchor = setup.seconds(lambda: publisher.publish(trained))
        publishing, on_host = [], 0
        for _ in range(setup.repeats):
            take_step(trained)
            publishing.append(setup.seconds(lambda: publisher.publish(trained)))
            on_host = max(on_host, host_memory() - host_before)
        on_gpu = 0
        if is_gpu:
            on_gpu = torch.cuda.max_memory_allocated() - gpu_before
            on_gpu += max(0, gpu_memory_beside_pytorch() - beside_before)
        subscriber = Subscriber(place)
        joining = setup.seconds(lambda: subscriber.update(served, 1))
        fetching, applying = [], []
        for version in range(2, 2 + setup.repeats):
            fetching.append(setup.seconds(lambda: subscriber.fetch(served, version)))  # noqa: B023
            applying.append(setup.seconds(subscriber.apply))
        update_len = sum(file.stat().st_size for file in Path(place).rglob(f"{2:010}*"))
    if not all(
        torch.equal(served[name].view(torch.int16), t.view(torch.int16)) for name, t in trained.items()
    ):
        raise RuntimeError("the subscriber's weights differ from the trainer's")
    return (
        f"the publisher adds {on_host / size:.1%} on the host and at most {on_gpu / size:.1%} on the GPU, "
        f"{(on_host + on_gpu) / size:.1%} in all\n"
        f"  an anchor: publish {anchor * 1e3:.0f} ms, join {joining * 1e3:.0f} ms\n"
        f"  an update of {update_len / 1e6:.1f} MB: publish {statistics.median(publishing) * 1e3:.0f} ms "
        f"(at most {max(publishing) * 1e3:.0f}), fetch {statistics.median(fetching) * 1e3:.0f} ms, "
        f"pause {statistics.median(applying) * 1e3:.1f} ms"
    )


def main() -> None:
    arguments = parser(__doc__).parse_args()
    setup = setup_from(arguments)
    print(in_new_process(setup.describe), flush=True)
    for keep_on in dict.fromkeys(["cpu", setup.device]):
        print(f"keep_on={keep_on}: {in_new_process(measure, setup, keep_on, arguments.folder)}", flush=True)


if __name__ == "__main__":
    main()
