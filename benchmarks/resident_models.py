"""Whether real models give the same logits and tokens, bit for bit, with their weights compressed.

Each folder, packed or plain, has the config.json and weights of a text model of transformers or an image
model of timm. Nothing is downloaded. The exit status is 1 if any output differs.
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


def check(folder: Path, modes: list[Mode], tokens: int) -> Iterator[bool]:
    config = json.loads((folder / "config.json").read_text())
    raw, is_text = raw_model(folder, config), "architectures" in config
    outputs = text_outputs if is_text else image_outputs
    ways: dict[str, Callable[[Mode], Any]] = {
        "compress_model": lambda mode: weightpack.compress_model(copy.deepcopy(raw), mode)
    }
    if is_text:
        ways["from_pretrained"] = lambda mode: weightpack.from_pretrained(folder, resident=mode)
    for mode in modes:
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
    parser.add_argument("--modes", nargs="+", choices=["gpu", "host", "cpu"], default=["gpu", "host"])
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
