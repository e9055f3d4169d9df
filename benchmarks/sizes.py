"""Compare whole models' sizes with ZipNN's, which is told each tensor's dtype. All archives are verified."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from zipnn import ZipNN

from sample import SMOL, fetch, tensors

MODELS = [
    SMOL,
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "EleutherAI/pythia-70m",
    "FacebookAI/roberta-base",
]
FINE_TUNES = {
    SMOL: "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "distilbert/distilbert-base-uncased",
}
ZIPNN_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def quantise(source: Path, dtype: torch.dtype, output: Path) -> Path:
    """Scale each row of each matrix to fill the range of an 8-bit type, and keep the scales."""
    result = {}
    for name, tensor in load_file(source).items():
        if tensor.dim() == 2:
            largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
            scale = tensor.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / largest
            scaled = tensor.float() / scale
            result[f"{name}_scale"] = scale.to(tensor.dtype)
            tensor = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
        result[name] = tensor
    save_file(result, output)
    return output


def zipnn_size(path: Path) -> int:
    """The header as it is, and each tensor by the smaller of ZipNN's form and its own."""
    size = path.stat().st_size
    for _, entry, data in tensors(path):
        dtype = ZIPNN_DTYPES.get(entry["dtype"], "float8_e4m3fn")
        packed = ZipNN(input_format="byte", bytearray_dtype=dtype).compress(bytearray(data))
        size -= max(0, len(data) - len(packed))
    return size


def our_size(command: str, path: Path, *flags: str | Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "archive.wpk")
        report = json.loads(
            subprocess.check_output([command, "compress", path, "-o", archive, "--json", *flags])
        )
        subprocess.run(
            [command, "verify", "-q", archive, *(flag for flag in flags if flag != "--best")], check=True
        )
        return float(report["stored_bytes"] / report["bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weightpack", help="the weightpack command")
    command = parser.parse_args().weightpack
    print(f"{'':44} {'MB':>6} {'weightpack':>10} {'--best':>7} {'ZipNN':>7}")
    with tempfile.TemporaryDirectory() as folder:
        files = {name: fetch(name) for name in MODELS}
        for name, dtype in ("fp8", torch.float8_e4m3fn), ("int8", torch.int8):
            files[f"{SMOL} as {name}"] = quantise(files[SMOL], dtype, Path(folder, name))
        for name, path in files.items():
            size, ours, best = path.stat().st_size, our_size(command, path), our_size(command, path, "--best")
            print(f"{name:44} {size / 1e6:6.0f} {ours:10.2%} {best:7.2%} {zipnn_size(path) / size:7.2%}")
    for tuned, base in FINE_TUNES.items():
        print(f"{tuned} over {base}: {our_size(command, fetch(tuned), '--base', fetch(base)):.2%}")


if __name__ == "__main__":
    main()
