"""Models with their weights compressed, beside the raw ones. Each part takes under a minute on an H100."""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import resident_experts
import weightpack
from harness import Setup
from resident_timing import (
    compare,
    compressed,
    distance,
    free_memory,
    generating,
    made_up,
    replaying,
    size_of,
)
from weightpack._native import Packed
from weightpack._resident.packing import Packer
from weightpack._resident.placing import place
from weightpack._resident.settings import Settings
from weightpack.torch import save_file


def llama(setup: Setup, layers: int, width: int) -> Any:
    """Llama 2's shapes."""
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_attention_heads=width // 128,
    )
    return made_up(setup, config)


def on_gpu(setup: Setup, raw: Any, tokens: int, fused: bool) -> None:
    models = {"raw": raw, "fused" if fused else "exact": compressed(setup, raw, "gpu", fused=fused)}
    if fused:
        alone, among_others = (replaying(setup, raw, batch, 1)()[1][0, 0] for batch in (1, 32))
        print(f"The raw model's own logits move by {distance(among_others, alone):.1%} from batch 1 to 32")
    for batch in 1, 32:
        runs = {name: replaying(setup, model, batch, tokens) for name, model in models.items()}
        compare(setup, "CUDA graph", batch, runs)
    # Python sets the pace here, whatever the batch.
    runs = {name: generating(setup, model, 1, tokens) for name, model in models.items()}
    compare(setup, "generate", 1, runs)


class Uncoded(Packer):
    def encode(self, tensor: torch.Tensor) -> Packed:
        values = tensor.cpu()
        return Packed.uncoded((values.data_ptr(), values.nbytes, None))


def from_host(setup: Setup, raw: Any, tokens: int) -> None:
    import accelerate

    device = torch.device(setup.device)
    # The groups that the full depth has, whatever this model's is.
    group_size = size_of(raw.model.layers[0].mlp)
    streamed = copy.deepcopy(raw)
    Uncoded(device).adopt(streamed)
    place([streamed], Settings("host", device, group_size=group_size))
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
        for fused in False, True:
            free_memory()
            start = time.perf_counter()
            model = weightpack.from_pretrained(folder, resident="gpu", fused=fused)
            seconds = time.perf_counter() - start
            error = distance(generating(setup, model, 1, tokens)()[1][0], wanted[0])
            print(
                f"{size_of(raw) / 1e9:.2f} GB with {room / 1e9:.2f} free, {fused=}: "
                f"loaded in {seconds:.1f} s; the first logits differ by {error:.1%} of their norm"
            )
            del model
    # Left in the cache, its segment would be split between later tensors and never given back.
    del ballast
    torch.cuda.empty_cache()


PARTS = {
    "fused": "a 7B Llama with fused=True: memory, a CUDA graph and generate",
    "exact": "the same without fused",
    "cap": "loading it where the raw weights would not fit",
    "host": "streaming it from the host, beside raw weights and accelerate's offload",
    "experts": "128 stacked experts in 6 layers, on the GPU and from the host, and the grouped product",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parts_help = "; ".join(f"{name}: {text}" for name, text in PARTS.items())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help=parts_help)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--host-layers", type=int, default=8, help="the depth of the model that streams")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    setup = Setup(arguments.sample, "cuda:0", 0, arguments.repeats)
    # cuDNN's attention builds a plan for each new length, which slows all models and hides our cost.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    print(f"{setup.describe()}, transformers {transformers.__version__}")
    for part in arguments.parts:
        start = time.perf_counter()
        if part == "experts":
            resident_experts.run(setup, arguments.tokens)
        elif part == "host":
            from_host(setup, llama(setup, arguments.host_layers, arguments.width), min(2, arguments.tokens))
        elif part == "cap":
            under_a_cap(setup, llama(setup, arguments.layers, arguments.width), arguments.tokens)
        else:
            on_gpu(setup, llama(setup, arguments.layers, arguments.width), arguments.tokens, part == "fused")
        print(f"({part} took {time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
