"""Write the benchmarks' sample: 12 MiB of bf16 weights from two layers of SmolLM2-135M-Instruct."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(repository: str) -> Path:
    """Download a model's weights into the hub's cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, "model.safetensors"))


def tensors(path: Path) -> Iterator[tuple[str, dict[str, Any], memoryview]]:
    """Yield the name, header entry and bytes of each tensor in a safetensors file."""
    file = memoryview(path.read_bytes())
    data = 8 + int.from_bytes(file[:8], "little")
    for name, entry in json.loads(bytes(file[8:data])).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            yield name, entry, file[data + first : data + end]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    matrices = [
        data
        for name, entry, data in tensors(fetch(SMOL))
        if len(entry["shape"]) == 2 and name.split(".")[2] in {"5", "20"}
    ]
    output.write_bytes(b"".join(matrices)[: 12 << 20])


if __name__ == "__main__":
    main()
