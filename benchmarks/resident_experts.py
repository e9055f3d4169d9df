"""A mixture of experts with its weights compressed, beside the raw one."""

from typing import Any

import torch
import transformers

from harness import Setup
from resident_timing import Run, compare, compressed, generating, made_up

EXPERTS, ACTIVE, LAYERS = 128, 8, 6


def mixture(setup: Setup) -> Any:
    """The layers of Qwen3-30B-A3B, with Llama 2's vocabulary."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=LAYERS,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=EXPERTS,
        num_experts_per_tok=ACTIVE,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=32_000,
    )
    return made_up(setup, config)


def grouped_products(setup: Setup, model: Any, batch: int) -> Run:
    """A CUDA graph of the two grouped products of each layer, for tokens that choose their experts at
    random."""
    generator = torch.Generator(setup.device).manual_seed(0)
    scores = torch.rand(batch, EXPERTS, generator=generator, device=setup.device)
    ends = scores.topk(ACTIVE).indices.flatten().bincount(minlength=EXPERTS).cumsum(0, dtype=torch.int32)
    stacks = [weight for weight in model.parameters() if weight.ndim == 3]
    inputs = [
        torch.randn(batch * ACTIVE, stack.shape[2], generator=generator, device=setup.device).bfloat16()
        for stack in stacks
    ]

    def multiply() -> list[torch.Tensor]:
        return [torch._grouped_mm(x, stack.mT, ends) for x, stack in zip(inputs, stacks, strict=True)]

    multiply()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = multiply()

    def replay() -> None:
        for _ in range(20):
            graph.replay()

    def run(_alive: object = multiply) -> tuple[float, torch.Tensor]:
        return setup.seconds(replay) / 20, torch.cat(outputs, dim=1)[None]

    return run


def run(setup: Setup, tokens: int) -> None:
    raw = mixture(setup)
    models = {"raw": raw, "exact": compressed(setup, raw, "gpu")}
    models["fused"] = compressed(setup, raw, "gpu", fused=True)
    runs = {name: generating(setup, model, 1, tokens) for name, model in models.items()}
    compare(setup, "generate with experts", 1, runs)
    for batch in 1, 32:
        runs = {name: grouped_products(setup, models[name], batch) for name in ("raw", "fused")}
        compare(setup, "The grouped products alone, in a CUDA graph", batch, runs)
    models = {"raw": raw, "exact, from the host": compressed(setup, raw, "host", batches=(1,))}
    runs = {name: generating(setup, model, 1, tokens) for name, model in models.items()}
    compare(setup._replace(repeats=min(2, setup.repeats)), "generate with experts", 1, runs)
