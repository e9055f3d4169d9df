"""Times denoising steps of a transformer of FLUX's shape, with its weights compressed and raw.

The weights are the sample, scaled by a power of two. Each output must have the raw model's bits.
"""

import argparse
import gc
import statistics
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import weightpack
from harness import Setup

PARTS = ("resident", "streamed", "offloaded", "changes")
TEXT_TOKENS = 512
# What a streamed model's weights and buffers may take. That leaves 2 GB of 8 to activations and CUDA itself.
BUDGET = 6 * 10**9
# A budget on the GPU, as a share of the raw weights. It lets about a fifth of them stay raw.
RESIDENT_SHARE = 0.78
OFFLOADINGS: dict[str, dict[str, Any]] = {
    "blocks": {"offload_type": "block_level", "num_blocks_per_group": 1},
    "leaves": {"offload_type": "leaf_level"},
}


class Flux:
    """Makes copies of one model, and runs them on one input."""

    def __init__(self, setup: Setup, blocks: int, side: int) -> None:
        self.setup = setup
        self._config = {"num_layers": blocks, "num_single_layers": 2 * blocks, "guidance_embeds": True}
        patches = torch.cartesian_prod(torch.arange(1), *[torch.arange(side // 16)] * 2)
        torch.manual_seed(0)
        inputs = {
            "hidden_states": torch.randn(1, len(patches), 64),
            "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.5]),
            "guidance": torch.tensor([3.5]),
            "img_ids": patches,
            "txt_ids": torch.zeros(TEXT_TOKENS, 3),
        }
        self._inputs = {name: value.to(setup.device, torch.bfloat16) for name, value in inputs.items()}
        raw = self.model()
        self.size = sum(weight.nbytes for weight in raw.parameters())
        self._wanted = self.step(raw)
        if not self._wanted.isfinite().all():
            raise RuntimeError("the raw model's output is not finite, so comparing it would show nothing")

    def _outline(self) -> Any:
        with torch.device("meta"):
            return FluxTransformer2DModel(**self._config).eval().requires_grad_(False)

    def weights(self) -> dict[str, torch.Tensor]:
        weights = self.setup.weights({name: w.shape for name, w in self._outline().named_parameters()})
        for name, weight in weights.items():
            if weight.ndim == 1 and name.endswith("weight"):
                weight.fill_(1)
            else:
                weight /= 8
        return weights

    def model(self, weights: Mapping[str, torch.Tensor] | None = None) -> Any:
        model = self._outline()
        model.load_state_dict(weights or self.weights(), assign=True)
        return model

    @torch.no_grad()
    def step(self, model: Any) -> torch.Tensor:
        out: torch.Tensor = model(**self._inputs).sample
        return out

    def check(self, model: Any) -> None:
        if not torch.equal(self.step(model).view(torch.int16), self._wanted.view(torch.int16)):
            raise RuntimeError("the output differs from the raw model's")

    def seconds(self, *models: Any) -> list[float]:
        """The median time of a step, in rounds of three. The models take turns."""
        times: list[list[float]] = [[] for _ in models]
        for model in models:
            self.check(model)
        for _ in range(self.setup.repeats):
            for found, model in zip(times, models, strict=True):
                found.append(self.setup.seconds(lambda model=model: [self.step(model) for _ in range(3)]) / 3)  # type: ignore[misc]
        return [statistics.median(found) for found in times]


def in_use() -> int:
    """The GPU's memory that is taken once PyTorch's cache is empty, with what CUDA itself holds."""
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def report_alone(flux: Flux, label: str, model: Any) -> float:
    """Times the only model on the GPU, and prints the most memory that the process had meanwhile."""
    outside = in_use() - torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    [seconds] = flux.seconds(model)
    peak = outside + torch.cuda.max_memory_reserved()
    print(f"{label:44}{seconds * 1e3:7.1f} ms a step, in {peak / 1e9:5.2f} GB of GPU memory", flush=True)
    return seconds


def compressed(flux: Flux, model: Any, mode: Any, **options: Any) -> Any:
    source = model.device.type
    seconds = flux.setup.seconds(
        lambda: weightpack.compress_model(model, mode, device=flux.setup.device, **options)
    )
    print(f"{f'compressing, from {source} to {mode!r}':44}{seconds:7.2f} s", flush=True)
    return model


def resident(flux: Flux) -> None:
    raw = flux.model()
    for label, budget in ("resident", None), ("resident, with a budget", int(RESIDENT_SHARE * flux.size)):
        before = in_use()
        ours = compressed(flux, flux.model(), "gpu", gpu_budget=budget)
        share = (in_use() - before) / flux.size
        raw_seconds, seconds = flux.seconds(raw, ours)
        speed = (
            f"{raw_seconds / seconds:.3f} times raw ({raw_seconds * 1e3:.1f}), in {share:.1%} of the memory"
        )
        print(f"{label:44}{seconds * 1e3:7.1f} ms a step: {speed}", flush=True)
        del ours


def streamed(flux: Flux) -> dict[str, float]:
    times = {}
    for label, options in ("streamed", {}), ("streamed, with a budget", {"gpu_budget": BUDGET}):
        times[label] = report_alone(flux, label, compressed(flux, flux.model(), "host", **options))
    return times


def offloaded(flux: Flux) -> float:
    """The time of diffusers' fastest way that keeps the model off the GPU. Its weights are pinned already."""
    pinned = {
        name: torch.empty_like(weight, device="cpu", pin_memory=True).copy_(weight)
        for name, weight in flux.weights().items()
    }
    times = []
    for label, options in OFFLOADINGS.items():
        model = flux.model(pinned)
        model.enable_group_offload(flux.setup.device, use_stream=True, record_stream=True, **options)
        # The first pass only learns the order of the layers.
        flux.step(model)
        times.append(report_alone(flux, f"diffusers' group offloading, {label}", model))
    del model
    flux.check(compressed(flux, flux.model(pinned), "gpu"))
    return min(times)


def changes(flux: Flux) -> None:
    from peft import LoraConfig

    model = weightpack.compress_model(flux.model())
    lora = LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_mlp"])
    steps = {
        "to the CPU": lambda: model.to("cpu"),
        "back to the GPU": lambda: model.to(flux.setup.device),
        "adding a LoRA": lambda: model.add_adapter(lora),
        "fusing it": model.fuse_lora,
    }
    for label, step in steps.items():
        print(f"{label:44}{flux.setup.seconds(step):7.2f} s", flush=True)
    # A new LoRA adds zeros.
    flux.check(model)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument(
        "--blocks", type=int, default=19, help="double blocks; there are twice as many single"
    )
    options.add_argument("--side", type=int, default=1024, help="of the image, in pixels")
    options.add_argument("--repeats", type=int, default=3)
    arguments = options.parse_args()
    setup = Setup(arguments.sample, "cuda:0", 0, arguments.repeats)
    flux = Flux(setup, arguments.blocks, arguments.side)
    print(f"{setup.describe()}, diffusers {version('diffusers')}; {flux.size / 1e9:.2f} GB", flush=True)
    if "resident" in arguments.parts:
        resident(flux)
    ours = streamed(flux) if "streamed" in arguments.parts else {}
    if "offloaded" in arguments.parts:
        theirs = offloaded(flux)
        for label, seconds in ours.items():
            print(f"{label:44}{theirs / seconds:7.2f} times diffusers' fastest", flush=True)
    if "changes" in arguments.parts:
        changes(flux)


if __name__ == "__main__":
    main()
