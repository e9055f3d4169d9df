"""Measure what `--bits` does to SmolLM2-135M-Instruct's predictions, beside GGUF's Q4_0 and Q8_0.

Only the linear layers are rounded. The model runs in f32, on the start of the English text that Python's own
`pydoc` carries, and each row gives the mean KL divergence of its predictions from the original's.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import load_file

from sample import SMOL, fetch

RATES = [3, 3.5, 4, 4.5, 5, 6, 8]
SEQUENCES, LENGTH = 8, 512

Weights = Mapping[str, torch.Tensor]


def in_blocks(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """A weight after Q4_0 or Q8_0, which give each 32 values an f16 scale."""
    blocks = weight.float().view(-1, 32)
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scale = extreme / -8 if bits == 4 else extreme.abs() / 127
    steps = (blocks / scale).nan_to_num().round().clamp(max=2 ** (bits - 1) - 1)
    return (steps * scale.half().float()).view_as(weight)


def rounded(command: str, source: Path, bits: float) -> tuple[float, Weights]:
    """The bits that each rounded weight really takes, and the weights."""
    with tempfile.TemporaryDirectory() as folder:
        archive, restored = Path(folder, "archive.wpk"), Path(folder, "restored.safetensors")
        report = subprocess.check_output(
            [command, "compress", source, "-o", archive, f"--bits={bits}", "--json"]
        )
        subprocess.run([command, "decompress", "-q", archive, "-o", restored], check=True)
        loss = json.loads(report)["loss"]
        return 8 * loss["stored_bytes"] / loss["weights"], {
            n: t.clone() for n, t in load_file(restored).items()
        }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weightpack", help="the weightpack command")
    parser.add_argument("--json", type=Path, help="a file to write the rows to")
    args = parser.parse_args()
    source = fetch(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = "\n".join(topics[topic] for topic in ("execmodel", "objects", "naming", "exceptions", "types"))
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(text[:40_000], return_tensors="pt").input_ids
    sequences = tokens[0, : SEQUENCES * LENGTH].view(SEQUENCES, 1, LENGTH)
    expected = [model(sequence).logits.log_softmax(-1) for sequence in sequences]
    linear = {name: weight for name, weight in load_file(source).items() if name.endswith("_proj.weight")}
    rows = []

    def measure(name: str, bits: float, weights: Weights) -> None:
        model.load_state_dict(weights, strict=False)
        found = (model(sequence).logits.log_softmax(-1) for sequence in sequences)
        sums = ((p.exp() * (p - q)).sum().item() for p, q in zip(expected, found, strict=True))
        rows.append({"name": name, "bits": round(bits, 3), "kl": round(sum(sums) / sequences.numel(), 5)})
        print("{name:12} {bits:6.3f} bits   KL {kl:.4f}".format(**rows[-1]), flush=True)

    for bits in 4, 8:
        measure(f"Q{bits}_0", bits + 0.5, {name: in_blocks(weight, bits) for name, weight in linear.items()})
    for rate in RATES:
        measure("weightpack", *rounded(args.weightpack, source, rate))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
