"""Models with a real one's shape and the sample's values, for `serving.py`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from weightpack.torch import save_file

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama3-8b": ("Llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),
    "qwen3-32b": ("Qwen3", (64, 5120, 25600, 64, 8), {"vocab_size": 151936}),
    "qwen3-30b-a3b": ("Qwen3Moe", (48, 2048, 6144, 32, 4), {"vocab_size": 151936, **_EXPERTS}),
}
# Raw, Qwen3 32B leaves too little of 80 GB for one request of its real length.
_CONTEXT_LEN = 8192
_SHARD_LEN = 2 << 30


def config_of(shape: str, layers: int | None) -> Any:
    family, sizes, others = SHAPES[shape]
    settings = dict(zip(_SIZES, sizes, strict=True)) | others | {"num_hidden_layers": layers or sizes[0]}
    return getattr(transformers, f"{family}Config")(
        **settings,
        head_dim=128,
        max_position_embeddings=_CONTEXT_LEN,
        dtype="bfloat16",
        architectures=[f"{family}ForCausalLM"],
    )


def _shapes_in_checkpoint(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    shapes = {}
    for name, weight in model.named_parameters():
        if weight.ndim < 3:
            shapes[name] = weight.shape
            continue
        # Checkpoints hold each expert's matrices apart.
        stack, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        shape = torch.Size((weight.shape[1] // len(parts), weight.shape[2]))
        shapes |= {
            f"{stack}.{expert}.{part}.weight": shape for expert in range(len(weight)) for part in parts
        }
    return shapes


def write_model(config: Any, sample: Path, folder: Path, is_packed: bool) -> None:
    shapes = _shapes_in_checkpoint(config)
    # With an odd period, and a start of its own for each tensor, hardly any two rows or chunks are alike.
    period = torch.frombuffer(bytearray(sample.read_bytes()), dtype=torch.bfloat16)[:-1] / 8
    values = period.repeat(max(shape.numel() for shape in shapes.values()) // len(period) + 2)
    shards: list[dict[str, torch.Tensor]] = []
    shard_len = _SHARD_LEN
    for number, (name, shape) in enumerate(shapes.items()):
        if shard_len >= _SHARD_LEN:
            shards.append({})
            shard_len = 0
        start = 977 * number % len(period)
        tensor = (
            values[start : start + shape.numel()].view(shape) if len(shape) == 2 else values.new_ones(shape)
        )
        shards[-1][name] = tensor
        shard_len += tensor.nbytes

    def write(number: int) -> None:
        name = f"model-{number:05}.safetensors{'.wpk' if is_packed else ''}"
        save_file(shards[number], folder / name, {"format": "pt"}, threads=2)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(len(shards))))
    config.save_pretrained(folder)
