"""Try an installed weightpack: compress a folder and a file, verify, decompress, and compare the bytes.

main_job.py weightpack
main_job.py qemu-aarch64 path/to/weightpack
main_job.py --load weightpack        # also loads the archive with this interpreter's weightpack[numpy]
"""

import argparse
import json
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path


def sample_tensors() -> dict[str, tuple[str, bytes]]:
    """Return the dtype and bytes of tensors that are distributed as weights are."""
    generator = random.Random(0)
    values = [generator.gauss(0, 0.02) for _ in range(1_500_001)]
    singles = struct.pack(f"<{len(values)}f", *values)
    return {
        "bf16": ("BF16", memoryview(singles).cast("H")[1::2].tobytes()),
        "f16": ("F16", struct.pack("<100000e", *values[:100_000])),
        "f32": ("F32", singles[:400_000]),
    }


def safetensors(tensors: dict[str, tuple[str, bytes]]) -> bytes:
    header, data = {}, b""
    for name, (dtype, content) in tensors.items():
        shape = [len(content) // (4 if dtype == "F32" else 2)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def contents(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        sys.exit(f"main job: {otherwise}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--load", action="store_true", help="also load the archive from Python")
    parser.add_argument("command", nargs="+", help="how to start weightpack, from any folder")
    args = parser.parse_args()
    tensors = sample_tensors()
    model = safetensors(tensors)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(arguments: str, status: int = 0) -> None:
            command = [*args.command, *arguments.split()]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            require(done.returncode == status, f"`{arguments}` ended with {done.returncode}\n{done.stderr}")

        source, archive = folder / "model/model.safetensors", folder / "model/model.safetensors.wpk"
        source.parent.mkdir()
        source.write_bytes(model)
        (folder / "model/config.json").write_text("{}")
        run("compress model")
        run("verify model.wpk")
        run("decompress model.wpk -o restored")
        require(contents(folder / "restored") == contents(source.parent), "the folder came back different")

        for mode in ("--codec zstd", "--codec lz4", "--best", ""):
            run(f"compress model/model.safetensors --force {mode}")
            source.unlink()
            run("verify model/model.safetensors.wpk")
            run("decompress model/model.safetensors.wpk")
            require(source.read_bytes() == model, f"the file came back different {mode}")
        packed = bytearray(archive.read_bytes())
        share = len(packed) / len(model)
        require(share < 0.75, f"the archive is {share:.1%} of the file")

        if args.load:
            from weightpack.numpy import load_file

            loaded = {name: array.tobytes() for name, array in load_file(archive).items()}
            require(loaded == {name: data for name, (_, data) in tensors.items()}, "the tensors load wrong")

        packed[len(packed) // 2] ^= 1
        archive.write_bytes(packed)
        run("verify model/model.safetensors.wpk", status=1)
    print(f"main job: passed, with an archive of {len(packed)} bytes ({share:.1%})")


if __name__ == "__main__":
    main()
