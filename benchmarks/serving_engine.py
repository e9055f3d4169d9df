"""One vLLM engine in this process, and the figures that `serving.py` takes from it."""

import argparse
import os
import random
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.worker.gpu_worker import Worker

from serving import PROMPT_LEN, REPLY_LEN

BATCHES = (1, 8, 16, 32, 64)


class Figures(dict[str, float]):
    """Each is printed at once, so that a failure loses none."""

    def __setitem__(self, name: str, value: float) -> None:
        super().__setitem__(name, value)
        print(f"FIGURE {name}: {value:.3f}", flush=True)


def options_for(engine: str, model: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """All that differs from vLLM's defaults."""
    options: dict[str, Any] = {"model": str(model), "skip_tokenizer_init": True}
    if engine == "tiles":
        options["quantization"] = "weightpack"
    elif any(model.glob("*.wpk")):
        options["load_format"] = "weightpack"
    if "sleep" in arguments.parts and engine != "loader":
        options["enable_sleep_mode"] = True
    if "updates" in arguments.parts and engine != "loader":
        options |= import_module("serving_updates").engine_options(model.parent)
    return options


def _used_on_gpu() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


@contextmanager
def _watching_memory(figures: Figures) -> Iterator[None]:
    """It asks the driver, and so also counts what PyTorch does not know of."""
    start = peak = _used_on_gpu()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, _used_on_gpu())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    torch.cuda.empty_cache()
    figures["GPU memory after loading, GB"] = (_used_on_gpu() - start) / 1e9
    figures["peak while loading, GB"] = (max(peak, _used_on_gpu()) - start) / 1e9


class _Loaded(BaseException):
    """Stops an engine once it has its weights."""


def start(options: dict[str, Any], figures: Figures, only_loads: bool = False) -> Any:
    from weightpack._integrations.vllm.loader import WeightpackModelLoader

    is_ours = "load_format" in options or "quantization" in options
    loader: Any = WeightpackModelLoader if is_ours else DefaultModelLoader
    load_weights, load_model = loader.load_weights, Worker.load_model

    def timed(self: Any, model: Any, *arguments: Any) -> None:
        torch.cuda.synchronize()
        began = time.perf_counter()
        load_weights(self, model, *arguments)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        figures["loading, GB/s"] = sum(weight.nbytes for weight in model.parameters()) / 1e9 / seconds

    def watched(worker: Any, **named: Any) -> None:
        with _watching_memory(figures):
            load_model(worker, **named)
        figures["weights by vLLM's count, GB"] = worker.model_runner.model_memory_usage / 1e9

    def stopping(worker: Any, **named: Any) -> NoReturn:
        (watched if "quantization" in options else load_model)(worker, **named)
        raise _Loaded

    with (
        patch.object(loader, "load_weights", timed),
        patch.object(Worker, "load_model", stopping if only_loads else watched),
    ):
        try:
            return LLM(**options)
        except _Loaded:
            return None


class Bench:
    def __init__(self, llm: Any, figures: Figures) -> None:
        self._llm, self._figures = llm, figures
        self._random = random.Random(0)

    def _generate(self, prompts: list[list[int]], reply_len: int) -> list[Any]:
        sampling = SamplingParams(temperature=0, max_tokens=reply_len, ignore_eos=True, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(requests, sampling, use_tqdm=False)  # type: ignore[no-any-return]

    def _seconds(self, requests: int, prompt_len: int, reply_len: int) -> float:
        """The prompts are new each time, so the prefix cache has none of them."""
        prompts = [self._random.choices(range(100_000), k=prompt_len) for _ in range(requests)]
        began = time.perf_counter()
        self._generate(prompts, reply_len)
        return time.perf_counter() - began

    def cache(self) -> None:
        cache = self._llm.llm_engine.vllm_config.cache_config
        self._figures["KV cache, tokens"] = cache.num_gpu_blocks * cache.block_size
        self._figures["GPU memory with the cache, GB"] = _used_on_gpu() / 1e9

    def decoding(self, steps: int) -> None:
        for batch in BATCHES:
            self._seconds(batch, 16, 4)
            times = [self._seconds(batch, 16, 4 + steps) - self._seconds(batch, 16, 4) for _ in range(3)]
            self._figures[f"decoding at batch {batch}, tokens/s"] = batch * steps / statistics.median(times)
        first = statistics.median(self._seconds(1, PROMPT_LEN, 1) for _ in range(7))
        self._figures["first token, ms"] = 1e3 * first

    def requests(self, counts: list[int]) -> None:
        self._seconds(min(16, max(counts)), PROMPT_LEN, 2)
        for count in counts:
            self._figures[f"{count} at once, requests/s"] = count / self._seconds(
                count, PROMPT_LEN, REPLY_LEN
            )

    def sleep(self) -> None:
        import psutil

        def reply() -> list[int]:
            return list(self._generate([list(range(100, 110))], 16)[0].outputs[0].token_ids)

        def wake(*steps: list[str] | None) -> float:
            """Returns the seconds that the first step takes."""
            self._llm.sleep(level=1)
            # The driver goes on clearing freed memory for a while, and a new allocation waits for that.
            time.sleep(1)
            resident.append(psutil.Process().memory_info().rss)
            began = time.perf_counter()
            self._llm.wake_up(steps[0])
            torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            for tags in steps[1:]:
                self._llm.wake_up(tags)
            return seconds

        before, resident = reply(), [psutil.Process().memory_info().rss]
        self._figures["waking, s"] = statistics.median(wake(None) for _ in range(3))
        self._figures["waking the weights alone, s"] = wake(["weights"], ["kv_cache"])
        self._figures["host memory while asleep, GB"] = (resident[-1] - resident[0]) / 1e9
        if reply() != before:
            raise RuntimeError("the model replies differently after waking")

    def profile(self) -> None:
        for requests, prompt_len, reply_len in (1, 16, 33), (32, 16, 33), (16, PROMPT_LEN, 1):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                seconds = self._seconds(requests, prompt_len, reply_len)
            print(
                f"PROFILE {requests} prompts of {prompt_len}, {reply_len} tokens each: {1e3 * seconds:.1f} ms"
            )
            for kernel in sorted(profiler.key_averages(), key=lambda k: k.device_time_total, reverse=True)[
                :20
            ]:
                total, each = kernel.device_time_total / 1e3, kernel.device_time
                print(f"PROFILE {total:8.2f} ms = {kernel.count:5} x {each:7.1f} us {kernel.key[:90]}")


def measure(engine: str, model: Path, arguments: argparse.Namespace, figures: Figures) -> None:
    only_loads = engine == "loader" or not arguments.parts
    llm = start(options_for(engine, model, arguments), figures, only_loads)
    if llm is None:
        return
    bench = Bench(llm, figures)
    bench.cache()
    if "decoding" in arguments.parts:
        bench.decoding(arguments.steps)
    if "requests" in arguments.parts:
        bench.requests(arguments.requests)
    if "sleep" in arguments.parts:
        bench.sleep()
    if "profile" in arguments.parts:
        bench.profile()
    if "updates" in arguments.parts:
        for name, value in import_module("serving_updates").measure(llm, model, model.parent).items():
            figures[name] = value
