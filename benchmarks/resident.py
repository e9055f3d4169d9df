"""A 7B Llama with its weights compressed, beside the raw one and accelerate's offload."""

import argparse
import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

import weightpack
from harness import Setup
from weightpack._native import Packed
from weightpack._resident.packing import Packer
from weightpack._resident.placing import place
from weightpack._resident.settings import Settings
from weightpack.torch import save_file

PROMPT = 16
# Seconds for each token, and the logits.
Run = Callable[[], tuple[float, torch.Tensor]]


def llama(setup: Setup, layers: int, width: int) -> Any:
    """Llama 2's shapes. The sample is divided by 8 to suit the width, which changes no weight's entropy."""
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_attention_heads=width // 128,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    state = setup.weights(shapes)
    for weight in state.values():
        weight.mul_(0.125) if weight.ndim == 2 else weight.fill_(1)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(setup.device)
    model.generation_config.update(do_sample=False, eos_token_id=None, pad_token_id=0)
    return model.eval()


def prompt(setup: Setup, batch: int) -> torch.Tensor:
    return torch.arange(5, 5 + batch * PROMPT, device=setup.device).view(batch, PROMPT)


def generating(setup: Setup, model: Any, batch: int, tokens: int) -> Run:
    """Plain `generate`, with the prompt's pass counted as one token."""

    def run() -> tuple[float, torch.Tensor]:
        results = []
        options = {"max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}
        seconds = setup.seconds(lambda: results.append(model.generate(prompt(setup, batch), **options)))
        return seconds / tokens, torch.stack(results[0].logits)

    return run


def replaying(setup: Setup, model: Any, batch: int, tokens: int) -> Run:
    """A CUDA graph of the step after the prompt. Each replay is that same step."""
    filled = model(prompt(setup, batch)).past_key_values
    token, caches = prompt(setup, batch)[:, :1].clone(), [copy.deepcopy(filled) for _ in range(2)]
    # The graph reads these tensors, which the step drops from the cache.
    read = [copy.copy(layer) for layer in caches[1].layers]
    options = {
        "position_ids": torch.full_like(token, PROMPT),
        "attention_mask": torch.ones(batch, 1, 1, PROMPT + 1, dtype=torch.bool, device=setup.device),
    }
    model(token, past_key_values=caches[0], **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=caches[1], **options).logits

    def replay() -> None:
        for _ in range(tokens):
            graph.replay()

    def run(_alive: object = (model, read, token, options)) -> tuple[float, torch.Tensor]:
        return setup.seconds(replay) / tokens, logits[None].clone()

    return run


def distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def compare(setup: Setup, title: str, batch: int, runs: Mapping[str, Run]) -> None:
    """The runs take turns, after one round to warm up. The first is the one that the others are held to."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(1 + setup.repeats)][1:]
    first = next(iter(runs))
    wanted = rounds[0][first][1].float()
    if not wanted.isfinite().all():
        raise RuntimeError("the logits are not finite")
    print(f"{title}, batch {batch}")
    for name in runs:
        speeds = [batch / results[name][0] for results in rounds]
        ratio = statistics.median(results[first][0] / results[name][0] for results in rounds)
        if all(torch.equal(results[name][1].float(), wanted) for results in rounds):
            verdict = "the same logits"
        else:
            # Once a token differs, so does all that follows it.
            error = distance(rounds[0][name][1][:2][-1], wanted[:2][-1])
            verdict = f"logits DIFFER, by {error:.1%} of their norm in the step after the prompt"
        spread = f"{statistics.median(speeds):7.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})"
        print(f"  {name:<22}{spread}, {ratio:.2f} times; {verdict}", flush=True)


def free_memory() -> int:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def size_of(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def on_gpu(setup: Setup, raw: Any, tokens: int) -> None:
    models = {"raw": raw}
    variants: dict[str, dict[str, Any]] = {
        "gpu": {},
        "gpu, fused": {"fused": True},
    }
    for name, options in variants.items():
        before, start = free_memory(), time.perf_counter()
        models[name] = weightpack.compress_model(copy.deepcopy(raw), "gpu", **options)
        seconds, used = time.perf_counter() - start, before - free_memory()
        share = f"{used / 1e9:.2f} of {size_of(raw) / 1e9:.2f} GB ({used / size_of(raw):.1%})"
        print(f"{name}: weights and buffers take {share}; compressed in {seconds:.1f} s", flush=True)
    alone, among_others = (replaying(setup, raw, batch, 1)()[1][0, 0] for batch in (1, 32))
    print(f"The raw model's own logits move by {distance(among_others, alone):.1%} between batch 1 and 32")
    for title, runner in ("generate", generating), ("CUDA graph", replaying):
        for batch in 1, 4, 32:
            chosen = {name: model for name, model in models.items() if batch <= 4 or name != "gpu, fused"}
            compare(
                setup,
                title,
                batch,
                {name: runner(setup, model, batch, tokens) for name, model in chosen.items()},
            )


class Uncoded(Packer):
    def encode(self, values: torch.Tensor) -> Packed:
        values = values.cpu()
        return Packed.from_host((values.data_ptr(), values.nbytes, None), None)


def from_host(setup: Setup, raw: Any, tokens: int) -> None:
    device = torch.device(setup.device)
    # The groups that the full depth has, whatever this model's is.
    group_size = size_of(raw.model.layers[0].mlp)
    streamed = copy.deepcopy(raw)
    Uncoded(device).adopt(streamed)
    place(streamed, Settings("host", device, group_size=group_size))
    models = {
        "raw, streamed": streamed,
        "host": weightpack.compress_model(copy.deepcopy(raw), "host", group_size=group_size),
        "accelerate's offload": accelerate.cpu_offload(copy.deepcopy(raw), device),
    }
    for batch in 1, 32:
        runs = {name: generating(setup, model, batch, tokens) for name, model in models.items()}
        compare(setup, f"generate from the host, {size_of(raw) / 1e9:.2f} GB", batch, runs)


def under_a_cap(setup: Setup, raw: Any, tokens: int) -> None:
    """Fills the GPU until the raw weights would not fit, and loads a packed folder."""
    with tempfile.TemporaryDirectory() as folder:
        raw.config.architectures = [type(raw).__name__]
        raw.config.save_pretrained(folder)
        raw.generation_config.save_pretrained(folder)
        save_file(raw.state_dict(), Path(folder, "model.safetensors.wpk"))
        wanted, room = generating(setup, raw, 1, tokens)()[1], size_of(raw) * 9 // 10
        ballast = torch.empty(free_memory() - room, dtype=torch.uint8, device=setup.device)
        start = time.perf_counter()
        model = weightpack.from_pretrained(folder, resident="gpu")
        seconds = time.perf_counter() - start
    verdict = (
        "the same logits"
        if torch.equal(generating(setup, model, 1, tokens)()[1], wanted)
        else "logits DIFFER"
    )
    print(f"{size_of(raw) / 1e9:.2f} GB with {room / 1e9:.2f} free: loaded in {seconds:.1f} s; {verdict}")
    # Left in the cache, its segment would be split between later tensors and never given back.
    del ballast
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--host-layers", type=int, default=32, help="the depth of the model that streams")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    setup = Setup(arguments.sample, "cuda:0", 0, arguments.repeats)
    # cuDNN's attention builds a plan for each new length, which slows all models and hides our cost.
    torch.backends.cuda.enable_cudnn_sdp(False)
    print(f"{setup.describe()}, transformers {transformers.__version__}")
    with torch.no_grad():
        raw = llama(setup, arguments.layers, arguments.width)
        on_gpu(setup, raw, arguments.tokens)
        under_a_cap(setup, raw, arguments.tokens)
        from_host(setup, llama(setup, arguments.host_layers, arguments.width), min(2, arguments.tokens))


if __name__ == "__main__":
    main()
