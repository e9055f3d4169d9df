"""vLLM with `--quantization weightpack`, beside the same vLLM on raw bf16.

The model has a real one's shape, and the sample's values. Each engine has a process of its own.
"""

import argparse
import fcntl
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_NAMES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama3-8b": ("Llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),
    "qwen3-32b": ("Qwen3", (64, 5120, 25600, 64, 8), {"vocab_size": 151936}),
    "qwen3-30b-a3b": ("Qwen3Moe", (48, 2048, 6144, 32, 4), {"vocab_size": 151936, **_EXPERTS}),
}
ENGINES = ("raw", "weightpack")
BATCHES = (1, 8, 16, 32, 64)
PROMPT_LEN, REPLY_LEN = 1024, 256
_SHARD_LEN = 2 << 30


def write_model(arguments: argparse.Namespace, folder: Path) -> None:
    import torch
    import transformers

    from weightpack.torch import save_file

    family, sizes, others = SHAPES[arguments.shape]
    settings = dict(zip(_NAMES, sizes, strict=True)) | others
    settings["num_hidden_layers"] = arguments.layers or sizes[0]
    architecture = f"{family}ForCausalLM"
    config = getattr(transformers, f"{family}Config")(
        **settings, head_dim=128, dtype="bfloat16", architectures=[architecture]
    )
    with torch.device("meta"):
        model = getattr(transformers, architecture)(config)
    shapes = {}
    for name, weight in model.named_parameters():
        # Checkpoints hold each expert's matrices apart.
        stack, _, kind = name.rpartition(".")
        if weight.ndim < 3:
            shapes[name] = weight.shape
        for expert in range(len(weight) if weight.ndim == 3 else 0):
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            shape = torch.Size((weight.shape[1] // len(parts), weight.shape[2]))
            shapes |= {f"{stack}.{expert}.{part}.weight": shape for part in parts}

    # With an odd length, no two rows are alike.
    sample = torch.frombuffer(bytearray(arguments.sample.read_bytes()), dtype=torch.bfloat16).cuda()[:-1] / 8
    shard: dict[str, torch.Tensor] = {}
    for number, (name, shape) in enumerate(shapes.items()):
        values = sample.roll(977 * number).repeat(shape.numel() // len(sample) + 1)[: shape.numel()]
        shard[name] = values.view(shape).clone() if len(shape) == 2 else sample.new_ones(shape)
        if number == len(shapes) - 1 or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_LEN:
            save_file(shard, folder / f"model-{number:05}.safetensors", {"format": "pt"})
            shard.clear()
    config.save_pretrained(folder)
    (folder / "written").touch()


def start_engine(arguments: argparse.Namespace, folder: Path, results: dict[str, Any]) -> Any:
    import torch
    from vllm import LLM
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def measured(*given: Any, **options: Any) -> Any:
        start = time.perf_counter()
        model = load_model(*given, **options)
        results["loading, s"] = time.perf_counter() - start
        results["peak while loading, GB"] = torch.cuda.max_memory_reserved() / 1e9
        torch.cuda.empty_cache()
        results["weights, GB"] = torch.cuda.memory_reserved() / 1e9
        return model

    BaseModelLoader.load_model = measured
    options: dict[str, Any] = {} if arguments.step == "raw" else {"quantization": "weightpack"}
    if arguments.cache_gb:
        options |= {"kv_cache_memory_bytes": int(arguments.cache_gb * 1e9), "gpu_memory_utilization": 0.05}
    if arguments.max_num_seqs:
        options["max_num_seqs"] = arguments.max_num_seqs
    while not (folder / "written").exists():
        time.sleep(0.1)
    return LLM(
        str(folder), skip_tokenizer_init=True, max_model_len=2048, enable_prefix_caching=False, **options
    )


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    """Engines may start side by side, but each is timed while all others wait."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    results: dict[str, Any] = {}
    with open(arguments.lock, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        engine = start_engine(arguments, folder, results)
        import torch
        from vllm import SamplingParams

        def seconds(requests: int, prompt_len: int, reply_len: int) -> float:
            tokens = torch.randint(
                100_000, (requests, prompt_len), generator=torch.Generator().manual_seed(0)
            )
            prompts = [{"prompt_token_ids": prompt} for prompt in tokens.tolist()]
            sampling = SamplingParams(temperature=0, max_tokens=reply_len, ignore_eos=True, detokenize=False)
            start = time.perf_counter()
            engine.generate(prompts, sampling, use_tqdm=False)
            return time.perf_counter() - start

        def note(name: str, value: float) -> None:
            results[name] = value
            print(f"{arguments.shape}, {arguments.step}: {name}: {value:.2f}", flush=True)

        for name, value in list(results.items()):
            note(name, value)
        for batch in BATCHES:
            seconds(batch, 16, 4)
        seconds(1, PROMPT_LEN, 1)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for batch in BATCHES:
            steps = [seconds(batch, 16, 4 + arguments.steps) - seconds(batch, 16, 4) for _ in range(3)]
            note(f"decoding at batch {batch}, tokens/s", batch * arguments.steps / statistics.median(steps))
        note("first token, ms", 1e3 * statistics.median(seconds(1, PROMPT_LEN, 1) for _ in range(5)))
        for requests in arguments.requests:
            note(
                f"{requests} requests at once, requests/s",
                requests / seconds(requests, PROMPT_LEN, REPLY_LEN),
            )
    (folder / f"{arguments.step}.json").write_text(json.dumps(results))


def plot(results: dict[str, dict[str, float]], counts: list[int], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots()
    for engine, found in results.items():
        rates = [found[f"{count} requests at once, requests/s"] for count in counts]
        latencies = [count / rate for count, rate in zip(counts, rates, strict=True)]
        axes.plot(latencies, [rate * REPLY_LEN for rate in rates], marker="o", label=engine)
    axes.set(xlabel="Seconds until the last request ends", ylabel="Tokens out a second", xscale="log")
    axes.legend()
    figure.savefig(path)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    def start(step: str) -> "subprocess.Popen[bytes]":
        shared = ["--lock", str(arguments.lock or folder / "lock"), "--step", step, "--model", str(folder)]
        return subprocess.Popen([sys.executable, *sys.argv, *shared])

    steps = ["write", *ENGINES]
    together = {step: start(step) for step in steps} if arguments.cache_gb else {}
    try:
        failed = []
        for step in steps:
            if (together.get(step) or start(step)).wait() != 0:
                failed.append(step)
                if step == "write":
                    break
    finally:
        for process in together.values():
            process.kill()
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}")

    results = {engine: json.loads((folder / f"{engine}.json").read_text()) for engine in ENGINES}
    print(f"| {arguments.shape} | Raw | weightpack | Ratio |\n|---|---|---|---|")
    for name, raw in results["raw"].items():
        ours = results["weightpack"][name]
        print(f"| {name} | {raw:.2f} | {ours:.2f} | {ours / raw:.3f} |")
    if arguments.plot:
        plot(results, arguments.requests, arguments.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("folder", type=Path, help="where the model is kept while this runs")
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--steps", type=int, default=128, help="the decoding steps to time")
    parser.add_argument("--requests", type=int, nargs="*", default=[1, 8, 32, 128, 512])
    parser.add_argument("--max-num-seqs", type=int, help="as in vLLM; with fewer it starts sooner")
    parser.add_argument(
        "--cache-gb", type=float, help="give both this much KV cache, and start them together"
    )
    parser.add_argument("--lock", type=Path, help="a file by which several runs take turns to be timed")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--step", choices=["write", *ENGINES], help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step == "write":
        write_model(arguments, arguments.model)
    elif arguments.step:
        measure(arguments, arguments.model)
    else:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
