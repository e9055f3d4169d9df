"""Writes checkpoints that are ordinary but awkward into a folder: make_checkpoints.py FOLDER.

valid/      safetensors files that follow the format
folders/    model folders, and a Hugging Face cache
other/      files that are not safetensors, or do not say so in their names
invalid/    bad downloads, which must fail to load and still be archived exactly

Both the Rust and the Python tests read them. This needs only the standard library.
"""

import hashlib
import io
import json
import math
import random
import struct
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

DTYPES_BY_BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "I8", "U8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"],
    16: ["BF16", "F16", "I16", "U16"],
    32: ["F32", "I32", "U32"],
    64: ["C64", "F64", "I64", "U64"],
}
BITS = {dtype: bits for bits, dtypes in DTYPES_BY_BITS.items() for dtype in dtypes}
PYTORCH = {"format": "pt"}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 48120\n" % (b"5a" * 32)

rng = random.Random(1)
# Drawing from a pool is many times faster than a call of `gauss` for each value.
POOL = [rng.gauss(0, 0.02) for _ in range(1 << 16)]


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


def numbers(code, values):
    return struct.pack(f"<{len(values)}{code}", *values)


def bf16(values):
    wide = numbers("f", values)
    return memoryview(wide).cast("H")[1::2].tobytes()


def bell(count):
    return rng.choices(POOL, k=count)


def flat(dtype, data):
    return Tensor(dtype, (len(data) * 8 // BITS[dtype],), data)


def weights(*shape, dtype="BF16"):
    """Bell-shaped values for the usual types of weights, and random bits for the others."""
    count = math.prod(shape)
    if dtype == "BF16":
        data = bf16(bell(count))
    elif dtype in ("F16", "F32", "F64"):
        data = numbers({"F16": "e", "F32": "f", "F64": "d"}[dtype], bell(count))
    elif dtype == "I8":
        data = numbers("b", [round(value * 1000) for value in bell(count)])
    elif dtype == "BOOL":
        data = bytes(value > 0.02 for value in bell(count))
    else:
        data = rng.randbytes(count * BITS[dtype] // 8)
    return Tensor(dtype, shape, data)


def header_of(tensors, metadata=PYTORCH):
    header, end = {"__metadata__": metadata}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    return header


def safetensors(tensors, header=None, align=8, misalign=0, **style):
    """The data starts `misalign` bytes after a multiple of `align`. The other keywords go to `json.dumps`."""
    text = json.dumps(header_of(tensors) if header is None else header, **style).encode()
    text += b" " * ((misalign - 8 - len(text)) % align)
    return struct.pack("<Q", len(text)) + text + b"".join(tensor.data for tensor in tensors.values())


def small_model():
    return {"proj.weight": weights(48, 64), "proj.bias": weights(48, dtype="F32")}


def awkward_values():
    """Values that reach the edges of the codec's models."""
    widened = [struct.unpack("<f", b"\0\0" + bf16([value]))[0] for value in bell(65536)]
    halves = list(struct.unpack("<65536e", numbers("e", bell(65536))))
    special = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 1e-40, 3e38]
    mixed = [rng.choice(special) if rng.random() < 0.01 else value for value in bell(50_000)]
    patterns = numbers("H", range(65536))
    base = weights(256, 256)
    tuned = bytes(byte ^ (at % 46 == 0) for at, byte in enumerate(base.data))
    extremes = {
        dtype: flat(dtype, b"".join(byte * (BITS[dtype] // 8) for byte in (b"\0", b"\xff", b"\x7f", b"\x80")))
        for dtype in BITS
        if dtype[0] in "IU"
    }
    return {
        "all_zero": {"w": flat("BF16", bytes(1 << 20)), "b": flat("F32", bytes(2048))},
        "all_constant": {
            "one": flat("BF16", bf16([1.0]) * 80_000),
            "tenth": flat("F32", b"\xcd\xcc\xcc=" * 99_999),
        },
        "almost_constant": {"w": flat("BF16", bf16([1.0] * 123_456 + [-7.0] + [1.0] * 76_543))},
        "changing_scale": {
            "w": flat("BF16", bf16([v * 2.0 ** (i // 4000) for i, v in enumerate(bell(160_000))]))
        },
        "skewed_exponents": {
            "w": flat("BF16", bf16([2.0 ** -int(rng.expovariate(0.7)) for _ in range(120_000)]))
        },
        "every_bit_pattern": {"bf16": flat("BF16", patterns), "f16": flat("F16", patterns)},
        "special_floats": {"bf16": flat("BF16", bf16(mixed)), "f32": flat("F32", numbers("f", mixed))},
        "f16_holding_bf16": {"w": flat("F16", numbers("e", widened))},
        "f32_holding_bf16": {"w": flat("F32", numbers("f", widened))},
        "f32_almost_bf16": {"w": flat("F32", numbers("f", [*widened[:40_000], 0.1, *widened[40_001:]]))},
        "f32_holding_f16": {"w": flat("F32", numbers("f", halves))},
        "sparse_2_4": {"w": flat("BF16", bf16([v * (i % 4 in (1, 2)) for i, v in enumerate(bell(1 << 19))]))},
        "incompressible": {"w": flat("BF16", rng.randbytes(300_000))},
        "integer_extremes": extremes,
        "pair_base": {"w": base},
        "pair_finetuned": {"w": base._replace(data=tuned)},
        "quantized_layers": {
            "qweight": weights(64, 256, dtype="I32"),
            "scales": weights(4, 256, dtype="F16"),
            "g_idx": flat("I32", numbers("i", [index // 128 for index in range(512)])),
            "int8": weights(256, 256, dtype="I8"),
        },
        "buffers_and_optimizer": {
            "position_ids": flat("I64", numbers("q", range(4096))),
            "mask": Tensor("BOOL", (300, 300), bytes(c <= r for r in range(300) for c in range(300))),
            "exp_avg_sq": flat("F32", numbers("f", [value * value for value in bell(60_000)])),
            "step": Tensor("F32", (), numbers("f", [1000])),
        },
    }


def awkward_shapes():
    embedding = weights(1000, 160)
    edges = [size + step for size in (1024, 8192, 131_072, 1 << 19) for step in (-1, 0, 1)]
    return {
        **{f"dtype_{dtype}": {"weight": weights(67, 132, dtype=dtype)} for dtype in BITS},
        "dtypes_all": {dtype: weights(4, 12, dtype=dtype) for dtype in BITS},
        "subbyte_odd_rows": {"f4": weights(2, 3, dtype="F4"), "f6": weights(4, 3, dtype="F6_E2M3")},
        "chunk_edges": {f"w{count}": weights(count) for count in edges},
        "odd_lengths": {f"w{n}": weights(n) for n in (1, 2, 3, 31, 33, 127, 257, 4099, 10_007)},
        "one_large_tensor": {"w": weights(1451, 1459)},
        "high_rank": {"conv": weights(2, 3, 1, 5, 7), "ones": weights(*[1] * 12), "eight": weights(*[2] * 8)},
        "scalars": {dtype: weights(dtype=dtype) for dtype in ("BF16", "F32", "F64", "I64", "BOOL")},
        "zero_size": {
            "a": weights(0),
            "b": weights(5),
            "c": weights(3, 0, 2),
            "d": weights(0, 7),
            "e": weights(1),
        },
        "zero_size_only": {"a": weights(0), "b": weights(0, 4, dtype="F32")},
        "no_tensors": {},
        "tiny_tensors_20k": {f"layers.{index}.bias": weights(1 + index % 8) for index in range(20_000)},
        "tied_duplicates": {"embed.weight": embedding, "norm": weights(160), "lm_head.weight": embedding},
        "unaligned_tensors": {
            f"{index}.{dtype}": weights(1 + 200 * index, dtype=dtype)
            for index, dtype in enumerate(["U8", "F32", "I8", "BF16", "U8", "F64", "F16", "I64"])
        },
    }


def awkward_headers():
    """Whole files, with headers as other writers than the usual one make them."""
    model = small_model()
    header = header_of(model)
    named = {
        name: weights(9) for name in ["权重.0", "poids.é", "e\u0301", "🙂", "tab\there", 'a"b\\c', " ", ""]
    }
    layers = {f"layers.{index}": weights(20) for index in range(12)}
    return {
        "header_unpadded": safetensors(model, align=1, separators=(",", ":")),
        "header_padded_4k": safetensors(model, align=4096),
        "header_padded_64k": safetensors(model, align=65536),
        "header_pretty": safetensors(model, indent=2),
        "keys_reversed": safetensors(model, dict(reversed(header.items()))),
        "keys_sorted": safetensors(layers, sort_keys=True),
        "metadata_absent": safetensors(model, {name: header[name] for name in model}),
        "metadata_empty": safetensors(model, header_of(model, {})),
        "metadata_null": safetensors(model, header_of(model, None)),
        "metadata_large": safetensors(model, header_of(model, {"tags": json.dumps(POOL)})),
        "tied_alias": safetensors(model, header_of(model, {"lm_head.weight": "proj.weight"})),
        "nothing_at_all": safetensors({}, {}),
        "names_escaped": safetensors(named),
        "names_unicode": safetensors(named, ensure_ascii=False),
        "names_pathlike": safetensors({name: weights(9) for name in ["../up", "/root", "a/b", "C:\\d", "."]}),
        **{f"unaligned_start_{by}": safetensors(model, misalign=by) for by in range(1, 8)},
    }


def sharded(shards):
    """A model's folder, as a dictionary of its files."""
    files = {"config.json": b'{"model_type": "llama"}\n', ".gitattributes": b"*.safetensors filter=lfs\n"}
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        files[name] = safetensors(tensors)
        weight_map = dict.fromkeys(tensors, name) | weight_map
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


def pytorch_zip():
    """A `torch.save` file of an empty dictionary."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, data in {"data.pkl": b"\x80\x02}q\x00.", "byteorder": b"little", "version": b"3\n"}.items():
            file.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return archive.getvalue()


def bad_downloads():
    model = {"a": weights(128, 128), "b": weights(128, 128)}
    whole, header = safetensors(model), header_of(model)
    data_start = len(whole) - 65536
    return {
        "empty": b"",
        "truncated_in_length": whole[:5],
        "truncated_in_header": whole[: data_start // 2],
        "truncated_after_header": whole[:data_start],
        "truncated_in_data": whole[:40_000],
        "truncated_last_byte": whole[:-1],
        "trailing_bytes": whole + bytes(1000),
        "preallocated_zeros": bytes(len(whole)),
        "git_lfs_pointer": LFS_POINTER,
        "html_error_page": b"<!DOCTYPE html>\n<html><body><h1>403 Forbidden</h1></body></html>\n",
        "json_error_body": b'{"error":"Entry not found"}',
        "pytorch_zip_renamed": pytorch_zip(),
        "gguf_renamed": b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8),
        "metadata_number": safetensors(model, header_of(model, {"epoch": 3})),
        "shared_offsets": safetensors(model, header | {"tied": header["a"]}),
        "unknown_dtype": safetensors({"w": Tensor("F8_E3M4", (64,), bytes(64))}),
    }


def write(folder, files, extension=""):
    for name, data in files.items():
        path = folder / f"{name}{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def write_hub_cache(repository, files):
    """Two revisions, whose files are links to the same blobs."""
    revisions = ["6" * 40, "d" * 40]
    write(
        repository, {"refs/main": revisions[1].encode(), f".no_exist/{revisions[1]}/adapter_config.json": b""}
    )
    for name, data in files.items():
        blob = f"blobs/{hashlib.sha256(data).hexdigest()}"
        write(repository, {blob: data})
        for revision in revisions:
            link = repository / "snapshots" / revision / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to("../" * (2 + name.count("/")) + blob)


def write_folders(root):
    shards = [{f"layers.{n}.{part}": weights(128, 100) for part in ("up", "down")} for n in range(3)]
    files, second = sharded(shards), "model-00002-of-00003.safetensors"
    write(root / "folders/sharded", files)
    # The last shard has an older copy of a tensor that the index puts in the first.
    stale = shards[2] | {"layers.0.up": weights(128, 100)}
    write(root / "folders/sharded_stale_tensor", sharded([*shards[:2], stale]))
    consolidated = {"consolidated.safetensors": safetensors(shards[0] | shards[1] | shards[2])}
    write(root / "folders/sharded_plus_consolidated", files | consolidated)
    write_hub_cache(root / "folders/hf_cache/models--example--tiny", files | {"original/params.json": b"{}"})
    parts = ["text_encoder/model", "unet/diffusion_pytorch_model", "unet/diffusion_pytorch_model.fp16"]
    pipeline = {f"{part}.safetensors": safetensors(small_model()) for part in parts}
    write(root / "folders/pipeline v1.5 (模型)", pipeline | {"model_index.json": b"{}", "__init__.py": b""})
    write(root / "invalid/sharded_lfs_pointer", files | {second: LFS_POINTER})
    write(root / "invalid/sharded_missing_shard", {name: files[name] for name in files if name != second})


def main(root):
    models = awkward_values() | awkward_shapes()
    valid = {name: safetensors(tensors) for name, tensors in models.items()} | awkward_headers()
    write(root / "valid", valid, ".safetensors")
    write(root / "invalid", bad_downloads(), ".safetensors")
    other = {
        "empty.bin": b"",
        "one_byte.bin": b"\x07",
        "pytorch_model.bin": pytorch_zip(),
        "raw_bf16_odd.bin": weights(50_000).data[:-1],
        "vocab.json": json.dumps({f"token{index}": index for index in range(5000)}).encode(),
        "weights_without_extension": safetensors(small_model()),
    }
    write(root / "other", other)
    write_folders(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
