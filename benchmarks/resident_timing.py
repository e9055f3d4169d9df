"""What the benchmarks of resident models share: made-up models, and measuring their speed and memory."""

import copy
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

import weightpack
from harness import Setup
from weightpack._resident import Mode

PROMPT = 16
# Seconds for each token, and the logits.
Run = Callable[[], tuple[float, torch.Tensor]]


def made_up(setup: Setup, config: Any) -> Any:
    """The sample is divided by 8 to suit the width, which changes no weight's entropy."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Allocated first and from an empty cache, the weights leave no gaps that would hide a copy's memory.
    free_memory()
    parameters = dict(model.to_empty(device=setup.device).named_parameters())
    for name, values in setup.weights({name: weight.shape for name, weight in parameters.items()}).items():
        parameters[name].data.copy_(values.mul_(0.125) if values.ndim >= 2 else values.fill_(1))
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
            # Once a token differs, so does all that follows it. Only the first step is sure of the same
            # inputs.
            error = distance(rounds[0][name][1][0], wanted[0])
            verdict = f"logits DIFFER, by {error:.1%} of their norm in the first step"
        spread = f"{statistics.median(speeds):7.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})"
        print(f"  {name:<22}{spread}, {ratio:.2f} times; {verdict}", flush=True)


def free_memory() -> int:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def size_of(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def passing_memory(setup: Setup, model: Any, batch: int) -> int:
    """The most that a prompt and one more step allocate at once."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model.generate(prompt(setup, batch), max_new_tokens=2)
    return torch.cuda.max_memory_allocated() - before


def compressed(
    setup: Setup, raw: Any, mode: Mode, batches: tuple[int, ...] = (1, 128), **options: Any
) -> Any:
    """A compressed copy. It prints the GPU memory that the copy holds, and with the buffers of a pass
    besides."""
    # The first passes load kernels and make cuBLAS's workspace.
    passing_memory(setup, raw, 1)
    free, allocated = free_memory(), torch.cuda.memory_allocated()
    model = copy.deepcopy(raw)
    start = time.perf_counter()
    weightpack.compress_model(model, mode, **options)
    seconds = time.perf_counter() - start
    held = free - free_memory()
    counted = torch.cuda.memory_allocated() - allocated
    buffers = max(passing_memory(setup, model, n) - passing_memory(setup, raw, n) for n in batches)
    size = size_of(raw)
    print(f"{mode}, {options}: compressed {size / 1e9:.2f} GB in {seconds:.1f} s")
    print(f"  it holds {held / size:.1%} by the driver's count, and {counted / size:.1%} by PyTorch's")
    print(f"  with all buffers, {(max(held, counted) + max(buffers, 0)) / size:.1%}", flush=True)
    return model
