"""Write the same weights in each container, and compare their packed sizes with that of safetensors.

Each archive is verified. Quantised files stand beside `zstd -19`.
"""

import argparse
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnx
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModel

from sample import SMOL

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def folder_of(model: str) -> Path:
    """The model's folder, which is downloaded unless `model` is one."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))


def write_gguf(tensors: dict[str, torch.Tensor], kind: gguf.GGMLQuantizationType, path: Path) -> None:
    """Matrices get this type. Vectors are F32, as llama.cpp keeps them."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, tensor in tensors.items():
        values = tensor.float().numpy()
        if tensor.dim() == 2:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Encoder(torch.nn.Module):
    """A model with the plain inputs and outputs that tracing needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.model(input_ids=tokens)
        return output.last_hidden_state, output.pooler_output


def write_files(smol: Path, minilm: Path, folder: Path) -> dict[Path, Path | None]:
    """Each file that was written, and the safetensors file of the same values if there is one."""
    tensors = load_file(smol / "model.safetensors")
    torch.save(tensors, folder / "smol.bin")
    torch.save(tensors, folder / "smol.old.bin", _use_new_zipfile_serialization=False)
    for name, weights in ("smol.tar", smol / "model.safetensors"), ("smol.nemo", folder / "smol.bin"):
        with tarfile.open(folder / name, "w", dereference=True) as archive:
            archive.add(smol / "config.json", "config.json")
            archive.add(weights, weights.name)
    # NumPy has no bfloat16, so these are the values' bits.
    bits: dict[str, Any] = {name: tensor.view(torch.uint16).numpy() for name, tensor in tensors.items()}
    np.savez(folder / "smol.npz", **bits)
    for kind in "BF16", "Q8_0", "Q4_0":
        write_gguf(tensors, gguf.GGMLQuantizationType[kind], folder / f"smol.{kind}.gguf")
    tokens = torch.ones(1, 8, dtype=torch.int64)
    torch.onnx.export(Encoder(minilm).eval(), (tokens,), folder / "minilm.onnx", dynamo=False)
    external = folder / "minilm.external"
    shutil.rmtree(external, ignore_errors=True)
    external.mkdir()
    onnx.save(
        onnx.load(folder / "minilm.onnx"), external / "m.onnx", save_as_external_data=True, location="weights"
    )
    names = "smol.bin", "smol.old.bin", "smol.tar", "smol.nemo", "smol.npz", "smol.BF16.gguf"
    peers: dict[Path, Path | None] = {folder / name: smol / "model.safetensors" for name in names}
    peers |= dict.fromkeys([folder / "minilm.onnx", external], minilm / "model.safetensors")
    return peers | {folder / f"smol.{kind}.gguf": None for kind in ("Q8_0", "Q4_0")}


def packed_share(command: str, path: Path, archive: Path) -> float:
    report = json.loads(subprocess.check_output([command, "compress", path, "-fo", archive, "--json"]))
    if report["warnings"]:
        raise RuntimeError(report["warnings"])
    subprocess.run([command, "verify", "-q", archive], check=True)
    shutil.rmtree(archive) if archive.is_dir() else archive.unlink()
    return float(report["stored_bytes"] / report["bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weightpack", help="the weightpack command")
    parser.add_argument("folder", type=Path, help="where the files are written, and left")
    parser.add_argument("--smol", default=SMOL, help="a name on the Hub, or a folder")
    parser.add_argument("--minilm", default=MINILM, help="likewise")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = write_files(folder_of(arguments.smol), folder_of(arguments.minilm), arguments.folder)
    archive = arguments.folder / "archive.wpk"
    print(f"{'':16} {'MB':>5} {'weightpack':>10}  peer")
    for path, peer in files.items():
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        ours = packed_share(arguments.weightpack, path, archive)
        if peer:
            theirs = f"{packed_share(arguments.weightpack, peer, archive):.2%} as safetensors"
        else:
            theirs = f"{len(subprocess.check_output(['zstd', '-19', '-c', path])) / size:.2%} by zstd -19"
        print(f"{path.name:16} {size / 1e6:5.0f} {ours:10.2%}  {theirs}", flush=True)


if __name__ == "__main__":
    main()
