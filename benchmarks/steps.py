"""Updates on one core, beside XOR and `zstd -1`: from two versions to bytes, and those applied in place."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from weightpack.torch import apply_file, load_file, save

Weights = dict[str, torch.Tensor]
# The peer works in pieces of this many bytes, through one buffer that stays in the cache.
PIECE = 1 << 20


def trained(name: str, rate: float) -> tuple[Weights, Weights]:
    """The bf16 weights before and after a fifth step of AdamW. The f32 weights start anywhere within their
    rounding, as they are after a long run."""
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(topics.values())[:8000]
    batches = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :640].view(5, 2, 64)
    for weight in model.parameters():
        bits = weight.data.view(torch.int32)
        bits += torch.randint_like(bits, -32767, 32768) * (weight != 0)
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    versions = []
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        versions.append({key: weight.detach().bfloat16() for key, weight in model.named_parameters()})
        del versions[:-2]
    return versions[0], versions[1]


def pieces(weights: Weights) -> list[NDArray[np.uint8]]:
    arrays = [tensor.view(-1).view(torch.uint8).numpy() for tensor in weights.values()]
    return [array[start : start + PIECE] for array in arrays for start in range(0, len(array), PIECE)]


def xor_and_compress(old: Weights, new: Weights) -> list[bytes]:
    compressor, buffer = zstandard.ZstdCompressor(1), np.empty(PIECE, np.uint8)
    pairs = zip(pieces(old), pieces(new), strict=True)
    return [compressor.compress(np.bitwise_xor(a, b, out=buffer[: len(a)]).data) for a, b in pairs]


def decompress_and_xor(weights: Weights, frames: list[bytes]) -> None:
    decompressor = zstandard.ZstdDecompressor()
    for piece, frame in zip(pieces(weights), frames, strict=True):
        piece ^= np.frombuffer(decompressor.decompress(frame), np.uint8)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """Processor time, of all threads."""
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def compare(label: str, old: Weights, new: Weights, repeats: int) -> None:
    update, frames = save(new, base=old), xor_and_compress(old, new)
    ways = {
        "weightpack": (
            len(update),
            lambda: save(new, base=old, threads=1),
            lambda held: apply_file(held, update, threads=1),
        ),
        "XOR, zstd -1": (
            sum(map(len, frames)),
            lambda: xor_and_compress(old, new),
            lambda held: decompress_and_xor(held, frames),
        ),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for _ in range(repeats):
        for name, (_, encode, apply) in ways.items():
            held = {key: tensor.clone() for key, tensor in old.items()}
            times[name].append((seconds(encode), seconds(apply, held)))
            if not all(map(np.array_equal, pieces(held), pieces(new))):
                raise RuntimeError(f"{name} gave other weights")
    changes = sum(int((old[key] != new[key]).sum()) for key in old)
    gigabytes = sum(tensor.nbytes for tensor in old.values()) / 1e9
    print(f"{label}: {changes / sum(tensor.numel() for tensor in old.values()):.2%} of the weights change")
    for name, (size, _, _) in ways.items():
        encoding, applying = (gigabytes / min(column) for column in zip(*times[name], strict=True))
        print(
            f"  {name:14} {size:10,} bytes, {8 * size / changes:5.1f} bits a change; "
            f"encodes {encoding:5.2f} GB/s, applies {applying:5.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5], help="of learning")
    parser.add_argument("--files", type=Path, nargs=2, help="two versions to use, in place of training")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.files:
        compare(str(args.files[1]), load_file(args.files[0]), load_file(args.files[1]), args.repeats)
        return
    for rate in args.rates:
        compare(f"rate {rate:g}", *trained(args.model, rate), args.repeats)


if __name__ == "__main__":
    main()
