"""Whether real models give the same logits and tokens, bit for bit, with their weights compressed.

Each folder, packed or plain, has the config.json and weights of a text model of transformers or an image
model of timm. Nothing is downloaded. The exit status is 1 if any output differs.

The mode `fused` is for bf16 language models. It gives the KL divergence of their fused predictions from the
raw model's, beside the raw model's own between batch sizes, and fails if it is more than that.
"""

import argparse
import copy
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import weightpack
from weightpack._resident import Mode
from weightpack._resident.weight import CompressedWeight

Outputs = dict[str, torch.Tensor]
MODES: list[Mode] = ["gpu", "host", "cpu"]


def text_outputs(model: Any, device: str, tokens: int) -> Outputs:
    outputs = {}
    for batch in 1, 4:
        prompt = torch.arange(300, 300 + 16 * batch, device=device).view(batch, 16)
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        outputs[f"tokens at batch {batch}"] = result.sequences
        outputs[f"logits at batch {batch}"] = torch.stack(result.logits)
    return outputs


def image_outputs(model: Any, device: str, _tokens: int) -> Outputs:
    images = torch.randn(4, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(device)
    return {f"logits at batch {batch}": model(images[:batch]) for batch in (1, 4)}


def raw_model(folder: Path, config: dict[str, Any]) -> Any:
    """The model as its own library loads it, from a restored copy if the folder is packed."""
    with tempfile.TemporaryDirectory() as scratch:
        if any(folder.glob("*.wpk")):
            weightpack.decompress(folder, Path(scratch, "raw"))
            folder = Path(scratch, "raw")
        if "architectures" in config:
            model = getattr(transformers, config["architectures"][0]).from_pretrained(folder)
        else:
            import timm

            model = timm.create_model(config["architecture"], num_classes=config["num_classes"])
            model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        # Weights that are mapped from a file may be misaligned, and some libraries then round differently.
        return copy.deepcopy(model).eval()


def differences(found: Outputs, wanted: Outputs) -> list[str]:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().view(torch.uint8)

    return [name for name in wanted if not torch.equal(bits(found[name]), bits(wanted[name]))]


def predictions(model: Any, texts: torch.Tensor) -> torch.Tensor:
    """The log-probabilities after each token of each text, taken a step at a time as in generating."""
    cache, steps = None, []
    for token in texts.split(1, dim=1):
        result = model(token, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        steps.append(result.logits.double().log_softmax(-1))
    return torch.cat(steps, dim=1)


def divergence(wanted: torch.Tensor, found: torch.Tensor) -> float:
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def check_fused(folder: Path, raw: Any, tokens: int) -> bool:
    """The texts are the raw model's own samples. The first few are run alone, and then in a batch of 32."""
    torch.manual_seed(0)
    starts = torch.arange(300, 332, device="cuda:0")[:, None]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": True}
    texts = raw.to("cuda:0").generate(starts, attention_mask=torch.ones_like(starts), **options)
    fused = weightpack.from_pretrained(folder, resident="gpu", fused=True)
    raw_alone, fused_alone = (
        torch.cat([predictions(m, text[None]) for text in texts[:4]]) for m in (raw, fused)
    )
    raw_batched, fused_batched = (predictions(model, texts)[:4] for model in (raw, fused))
    own = divergence(raw_alone, raw_batched)
    alone, batched = divergence(raw_alone, fused_alone), divergence(raw_batched, fused_batched)
    print(
        f"{folder.name:<28}fused: KL from the raw model {alone:.2e} at batch 1 and {batched:.2e} at 32; "
        f"the raw model's own between those is {own:.2e}",
        flush=True,
    )
    return max(alone, batched) <= own


def check(folder: Path, modes: list[str], tokens: int) -> Iterator[bool]:
    config = json.loads((folder / "config.json").read_text())
    raw, is_text = raw_model(folder, config), "architectures" in config
    outputs = text_outputs if is_text else image_outputs
    ways: dict[str, Callable[[Mode], Any]] = {
        "compress_model": lambda mode: weightpack.compress_model(copy.deepcopy(raw), mode)
    }
    if is_text:
        ways["from_pretrained"] = lambda mode: weightpack.from_pretrained(folder, resident=mode)
    if "fused" in modes and is_text and raw.dtype == torch.bfloat16 and not raw.config.is_encoder_decoder:
        yield check_fused(folder, raw, tokens)
    for mode in (mode for mode in MODES if mode in modes):
        device = "cpu" if mode == "cpu" else "cuda:0"
        wanted = outputs(raw.to(device), device, tokens)
        if not all(output.isfinite().all() for output in wanted.values()):
            raise RuntimeError(f"{folder}: the raw model's logits are not finite")
        for way, make in ways.items():
            model = make(mode)
            sizes = [weight.nbytes for weight in model.parameters() if isinstance(weight, CompressedWeight)]
            share = sum(sizes) / sum(weight.nbytes for weight in raw.parameters())
            differing = differences(outputs(model, device, tokens), wanted)
            verdict = f"DIFFERENT {', '.join(differing)}" if differing else "the same"
            print(
                f"{folder.name:<28}{mode:<6}{way:<17}{share:6.1%} of weights compressed: {verdict}",
                flush=True,
            )
            yield bool(sizes) and not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--modes", nargs="+", choices=[*MODES, "fused"], default=["gpu", "host", "fused"])
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    with torch.no_grad():
        results = [
            same for folder in arguments.folders for same in check(folder, arguments.modes, arguments.tokens)
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
