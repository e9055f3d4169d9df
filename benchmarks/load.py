"""Times loading a checkpoint, and a transformers model, beside the peers. Rates are GB/s of weights.

Each contender has a process of its own, in which CUDA has started. "first" is its first load, "warm" those
that follow, and "cold" one with the file evicted from the page cache. All output is checked.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

import weightpack
import weightpack.torch
from harness import SIDE, Setup, evict, files_of, in_new_process, parser, rates, setup_from

Tensors = Mapping[str, torch.Tensor]
Shapes = Mapping[str, Sequence[int]]


class Contender(NamedTuple):
    label: str
    load: Callable[[Path, str], Tensors]
    path: Path
    # These are imported before the clock starts.
    modules: Sequence[str] = ()
    environment: Mapping[str, str] = {}
    # The most cores that it may use.
    cores: int | None = None


def one_by_one(path: Path, device: str) -> Tensors:
    with weightpack.safe_open(path, "pt", device) as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def with_safetensors(path: Path, device: str) -> Tensors:
    tensors = safetensors.torch.load_file(path, device)
    # On the CPU it only maps the file.
    return {name: tensor.clone() for name, tensor in tensors.items()} if device == "cpu" else tensors


def with_instanttensor(path: Path, device: str) -> Tensors:
    import instanttensor

    buffered = instanttensor.BackendPolicy.BUFFERED
    with instanttensor.safe_open(str(path), "pt", torch.device(device).index, backend=buffered) as file:
        return dict(file.tensors())


def our_model(path: Path, device: str) -> Tensors:
    return dict(weightpack.from_pretrained(path, device_map=device).state_dict())


def their_model(path: Path, device: str) -> Tensors:
    import transformers

    return dict(transformers.AutoModelForCausalLM.from_pretrained(path, device_map=device).state_dict())


def enabled_model(path: Path, device: str) -> Tensors:
    weightpack.enable()
    return their_model(path, device)


def their_pickle(path: Path, device: str) -> Tensors:
    return dict(torch.load(path, map_location=device))


def enabled_pickle(path: Path, device: str) -> Tensors:
    weightpack.enable()
    return their_pickle(path, device)


def measure(setup: Setup, contender: Contender, shapes: Shapes, cold: bool) -> str:
    os.environ.update(contender.environment)
    if contender.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: contender.cores])
    for module in contender.modules:
        importlib.import_module(module)
    setup.start_device()
    load = partial(contender.load, contender.path, setup.device)
    size = sum(2 * torch.Size(shape).numel() for shape in shapes.values())
    # Once `enable` has been called, a folder lists its original files in place of the archives.
    stored = files_of(contender.path)
    first = setup.seconds(load)
    warm = [setup.seconds(load) for _ in range(setup.repeats)]
    line = f"first {rates(size, [first])}   warm {rates(size, warm):24}"
    if cold:
        evict(stored)
        line += f"   cold {rates(size, [setup.seconds(load)])}"
    setup.check(load(), shapes)
    return line


def compare(setup: Setup, contenders: Sequence[Contender], shapes: Shapes, cold: bool) -> None:
    for contender in contenders:
        print(f"{contender.label:44}{in_new_process(measure, setup, contender, shapes, cold)}", flush=True)


def write(setup: Setup, shapes: Shapes, path: Path) -> None:
    weightpack.torch.save_file(setup.weights(shapes), path, {"format": "pt"})


def sizes(report: weightpack.Report) -> str:
    return f"{report.bytes / 2**30:.2f} GiB, packed to {report.stored_bytes / report.bytes:.1%}"


def pinned_copy(setup: Setup) -> str:
    """The most that any loader of the raw file could reach."""
    size = min(setup.size, 1 << 30)
    pinned = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    target = torch.empty(size, dtype=torch.uint8, device=setup.device)
    return rates(size, [setup.seconds(lambda: target.copy_(pinned)) for _ in range(setup.repeats)])


def rust_loader(setup: Setup, plain: Path) -> str:
    command = [sys.executable, "-m", "weightpack", "bench", str(plain), "--device", setup.device, "--json"]
    answer = subprocess.check_output(command, env={**os.environ, "TMPDIR": str(plain.parent)})
    return f"{json.loads(answer)['load_bytes_per_second'] / 1e9:6.2f}"


def files(setup: Setup, folder: Path, cold: bool) -> None:
    plain, packed, shapes = folder / "w.safetensors", folder / "w.safetensors.wpk", setup.matrices()
    in_new_process(write, setup, shapes, plain)
    report = weightpack.compress(plain, packed)
    print(f"{len(shapes)} matrices: {sizes(report)}")
    ours, on_gpu = weightpack.torch.load_file, setup.device != "cpu"
    contenders = [
        Contender("weightpack load_file", ours, packed),
        Contender("weightpack get_tensor, one by one", one_by_one, packed),
        Contender("weightpack load_file, plain file", ours, plain),
        Contender("safetensors load_file", with_safetensors, plain),
    ]
    if on_gpu:
        # The driver keeps what it compiles. With no such cache, the load is as on a new machine.
        no_cache = {"CUDA_CACHE_DISABLE": "1"}
        variants = [
            Contender("weightpack load_file, on a new machine", ours, packed, environment=no_cache),
            Contender("weightpack load_file, on 8 cores", ours, packed, cores=8),
        ]
        compare(setup, variants, shapes, cold=False)
    if on_gpu and find_spec("instanttensor"):
        contenders.append(Contender("InstantTensor, buffered", with_instanttensor, plain, ["instanttensor"]))
    else:
        print("InstantTensor is skipped: it needs a GPU and its package")
    compare(setup, contenders, shapes, cold)
    print(f"{'weightpack bench (Rust)':59}warm {rust_loader(setup, plain)}", flush=True)
    if on_gpu:
        print(f"{'a copy of the raw bytes from pinned memory':59}warm {in_new_process(pinned_copy, setup)}")


def llama(size: int) -> tuple[dict[str, Any], Shapes]:
    """The configuration and weights of a model of about this many bytes, with the layers of Llama 3 8B."""
    width, inner, shared, vocabulary = SIDE, 14336, 1024, 16384
    layer: Shapes = {
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (shared, width) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
        "mlp.down_proj": (width, inner),
        **{f"{name}_layernorm": (width,) for name in ("input", "post_attention")},
    }
    layers = max(
        1, (size // 2 - 2 * vocabulary * width) // sum(torch.Size(s).numel() for s in layer.values())
    )
    shapes = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {
        "model.embed_tokens": (vocabulary, width),
        "lm_head": (vocabulary, width),
        "model.norm": (width,),
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
    }
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def models(setup: Setup, folder: Path, cold: bool) -> None:
    plain, packed, (config, shapes) = folder / "plain", folder / "packed", llama(setup.size)
    plain.mkdir()
    (plain / "config.json").write_text(json.dumps(config))
    in_new_process(write, setup, shapes, plain / "model.safetensors")
    report = weightpack.compress(plain, packed)
    print(f"a Llama: {sizes(report)}")
    modules = ["transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"]
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    contenders = [
        Contender("weightpack from_pretrained", our_model, packed, modules, quiet),
        Contender("transformers from_pretrained, under enable", enabled_model, packed, modules, quiet),
        Contender("transformers from_pretrained, raw folder", their_model, plain, modules, quiet),
    ]
    compare(setup, contenders, shapes, cold)


def write_pickle(setup: Setup, shapes: Shapes, path: Path) -> None:
    torch.save(setup.weights(shapes), path)


def pickles(setup: Setup, folder: Path, cold: bool) -> None:
    plain, packed, shapes = folder / "plain.pt", folder / "packed.pt", setup.matrices()
    in_new_process(write_pickle, setup, shapes, plain)
    report = weightpack.compress(plain, f"{packed}.wpk")
    print(f"a PyTorch file: {sizes(report)}")
    contenders = [
        Contender("torch.load, under enable", enabled_pickle, packed),
        Contender("torch.load, raw file", their_pickle, plain),
    ]
    compare(setup, contenders, shapes, cold=False)


def import_time(repeats: int) -> str:
    program = "import time; t = time.perf_counter(); import weightpack; print(time.perf_counter() - t)"
    times = sorted(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(repeats))
    return f"{times[len(times) // 2] * 1e3:.1f} ms"


def main() -> None:
    parts = {"files": files, "models": models, "pickles": pickles}
    options = parser(__doc__)
    options.add_argument("--only", choices=parts)
    options.add_argument("--no-cold", action="store_true", help="leave out the loads from disk")
    arguments = options.parse_args()
    setup = setup_from(arguments)
    print(
        f"{in_new_process(setup.describe)}; import weightpack takes {import_time(setup.repeats)}", flush=True
    )
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            parts[name](setup, Path(folder), not arguments.no_cold)


if __name__ == "__main__":
    main()
