"""The part of `serving.py` that times vLLM's pause for updates that change 1% of the weights."""

import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm import SamplingParams

from sync import take_step
from weightpack.sync import Publisher
from weightpack.torch import load_file

VERSIONS = 6


def engine_options(scratch: Path) -> dict[str, Any]:
    return {"weight_transfer_config": {"backend": "weightpack"}, "enable_sleep_mode": True}


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """It is the same however the tensors are merged."""
    parts = (part for tensor in tensors for part in tensor.detach().clone().view(-1).split(1 << 24))
    return sum(int(part.view(torch.int16).int().square().sum()) for part in parts)


def train(llm: Any, model: Path, folder: Path) -> dict[str, float]:
    """The trainer has the GPU while the engine sleeps."""
    llm.sleep(level=1)
    tensors, publisher = load_file(model, "cuda"), Publisher(folder, keep_on="cuda")
    times = []
    for _ in range(VERSIONS):
        take_step(tensors)
        torch.cuda.synchronize()
        began = time.perf_counter()
        publisher.publish(tensors)
        times.append(time.perf_counter() - began)
    results = {"checksum": checksum(tensors.values()), "publishing": statistics.median(times[1:])}
    del tensors, publisher
    torch.cuda.empty_cache()
    llm.wake_up()
    return results


def serve_until_ready(llm: Any, version: int) -> None:
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    while (versions := llm.collective_rpc("weightpack_versions")[0])["ready"] != version:
        if versions["error"]:
            raise RuntimeError(versions["error"])
        llm.generate([{"prompt_token_ids": [1, 2, 3]}], sampling, use_tqdm=False)


def measure(llm: Any, model: Path, scratch: Path) -> dict[str, float]:
    fetches, pauses = [], []
    with TemporaryDirectory(dir=scratch) as place:
        versions = Path(place, "versions").absolute()
        results = train(llm, model, versions)
        Path(place, "data").symlink_to(versions / "data")
        llm.init_weight_transfer_engine({"init_info": {"place": place, "poll_seconds": 0.01}})
        # The versions appear one at a time.
        for version, record in enumerate(sorted(versions.glob("*.version")), start=1):
            Path(place, record.name).hardlink_to(record)
            began = time.perf_counter()
            serve_until_ready(llm, version)
            fetches.append(time.perf_counter() - began)
            began = time.perf_counter()
            llm.start_weight_update()
            llm.update_weights({"update_info": {"version": version}})
            llm.finish_weight_update()
            pauses.append(time.perf_counter() - began)
            print(
                f"version {version}: fetched in {fetches[-1]:.2f} s, paused for {pauses[-1]:.3f} s",
                flush=True,
            )
    if llm.apply_model(lambda served: checksum(served.parameters())) != [results["checksum"]]:
        raise RuntimeError("the model's weights differ from the trainer's")
    return {
        "publishing a 1% update, ms": 1e3 * results["publishing"],
        "fetching it while serving, ms": 1e3 * statistics.median(fetches[1:]),
        "pause for it, ms": 1e3 * statistics.median(pauses[1:]),
        "pause for the first version, ms": 1e3 * pauses[0],
    }
