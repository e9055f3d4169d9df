"""Run by `test_vllm_tiles.py`, in vLLM's environment and on the mock driver. Records how each case ended,
or each one that is named.

vLLM's CPU platform builds and loads the models, and their layers then run the real tile kernels.
"""

import itertools
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import TestCase
from unittest.mock import patch

# It chooses Triton's interpreter, and so comes before vLLM.
from vllm_support import (  # isort: skip
    IS_OLDEST,
    assert_close,
    assert_same_weights,
    failures_of,
    pretend_to_have_a_gpu,
    reload,
    run_experts,
    served,
    start_reload,
    weights_as_loaded,
    why_not_serving,
    worker_of,
)

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu_worker import Worker

from read_counts import counting_reads
from vllm_models import OTHER_FAMILIES, make
from weightpack import compress
from weightpack._integrations.vllm.loader import WeightpackModelLoader
from weightpack._resident.rewritable import RewritableTiles, tiles_in

FOLDER = Path(sys.argv[1])


def saved(name, model, edit=None):
    model.save_pretrained(FOLDER / name)
    if edit:
        tensors = {
            key: value.clone() for key, value in load_file(FOLDER / name / "model.safetensors").items()
        }
        edit(tensors)
        save_file(tensors, FOLDER / name / "model.safetensors")
    return FOLDER / name


def assert_tiled(weight, expected):
    assert tiles_in(weight)
    assert torch.equal(weight, expected)


def check_dense(model, original):
    ours, theirs = model.model.layers[0].self_attn.qkv_proj, original.model.layers[0].self_attn
    parts = theirs.q_proj, theirs.k_proj, theirs.v_proj
    weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
    assert_tiled(ours.weight, weight)
    x, tokens = torch.randn(3, 256).bfloat16(), torch.tensor([0, 999, 5])
    traced = torch.compile(
        lambda x: ours.quant_method.apply(ours, x, ours.bias), backend="aot_eager", fullgraph=True
    )
    assert_close(traced(x), functional.linear(x.float(), weight.float(), bias.float()))
    assert torch.equal(model.model.embed_tokens(tokens), original.model.embed_tokens(tokens))
    assert_tiled(model.lm_head.weight, functional.pad(original.lm_head.weight, (0, 0, 0, 24)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model.compute_logits(x), x.float() @ original.lm_head.weight.float().T)


def dense():
    first, second = (make("Qwen2", seed, num_hidden_layers=1) for seed in (0, 1))
    compress(saved("dense", first), FOLDER / "packed")
    with served(FOLDER / "packed") as (model, config):
        check_dense(model, first)
        address = tiles_in(model.lm_head.weight).memory.data_ptr()
        reload(model, config, saved("second", second))
        check_dense(model, second)
        assert tiles_in(model.lm_head.weight).memory.data_ptr() == address


def experts():
    original = make("Qwen3Moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=64)
    theirs = original.model.layers[0].mlp.experts
    with served(saved("experts", original)) as (model, _):
        layer = model.model.layers[0].mlp.experts.routed_experts
        assert_tiled(layer.w13_weight, theirs.gate_up_proj)
        assert_tiled(layer.w2_weight, theirs.down_proj)
        assert tiles_in(model.model.embed_tokens.weight)
        kernels = layer.quant_method.moe_kernel.fused_experts
        x, scales = torch.randn(5, 256).bfloat16(), torch.rand(5, 2)
        picks = torch.tensor([[0, 1], [3, 1], [2, -1], [1, 0], [3, 2]], dtype=torch.int32)
        biases = torch.randn(4, 128).bfloat16(), torch.randn(4, 256).bfloat16()
        for (up_bias, down_bias), most_unsorted in itertools.product([(None, None), biases], [512, 0]):
            inner = torch.einsum("tkoi,ti->tko", theirs.gate_up_proj[picks].float(), x.float())
            gate, up = (inner if up_bias is None else inner + up_bias[picks]).chunk(2, dim=-1)
            results = torch.einsum(
                "tkoi,tki->tko", theirs.down_proj[picks].float(), functional.silu(gate) * up
            )
            results = results if down_bias is None else results + down_bias[picks]
            with (
                patch("weightpack._integrations.vllm.experts._MAX_UNSORTED", most_unsorted),
                patch.multiple(type(kernels), w1_bias=up_bias, w2_bias=down_bias),
            ):
                out = run_experts(layer, x, picks, scales)
            assert_close(out, (results * (scales * (picks >= 0))[..., None]).sum(1))
        check_adapters(layer, theirs, x, picks, scales)


def check_adapters(layer, theirs, x, picks, scales):
    """PyTorch stands in for vLLM's kernels, which add to each pick's row."""
    up_change, down_change = torch.randn(4, 128, 256) / 16, torch.randn(4, 256, 64) / 16
    weights = (scales * (picks >= 0))[..., None]

    def add_up(self, context, *, y, x, topk_ids, **_):
        y += torch.einsum("tkoi,ti->tko", up_change[topk_ids], x.float())
        return None, None, None, None

    def add_down(self, context, *, y, x, **_):
        inner = x.view(5, 2, -1).float().where(weights > 0, 0)
        y += torch.einsum("tkoi,tki->tko", down_change[picks], inner) * weights

    gate, up = torch.einsum("tkoi,ti->tko", (theirs.gate_up_proj + up_change)[picks], x.float()).chunk(2, -1)
    results = torch.einsum(
        "tkoi,tki->tko", (theirs.down_proj + down_change)[picks], functional.silu(gate) * up
    )
    with (
        patch.multiple(
            type(layer.quant_method.moe_kernel.fused_experts),
            _lora_context=SimpleNamespace(original_hidden_states=None),
            apply_w13_lora=add_up,
            apply_w2_lora=add_down,
        ),
        patch.object(RewritableTiles, "decode_picked", None),
    ):
        assert_close(run_experts(layer, x, picks, scales), (results * weights).sum(1))


def architectures():
    """Each has the weights that vLLM gives it raw, though they load in many ways."""
    failures = {}
    for family in OTHER_FAMILIES:
        if IS_OLDEST and family.startswith("Deepseek"):
            print(f"skipped {family}: this vLLM has no latent attention on the CPU")
            continue
        try:
            folder = saved(family, make(family, vocab_size=256))
            found = weights_as_loaded(folder)
            assert_same_weights(found, weights_as_loaded(folder, quantization=None))
            tiled_len = sum(weight.nbytes for weight in found.values() if tiles_in(weight))
            assert tiled_len > 0.6 * sum(weight.nbytes for weight in found.values())
        except Exception:
            failures[family] = traceback.format_exc()
    assert not failures, "\n".join(f"{family}: {text}" for family, text in failures.items())


def gathered_weights():
    """Some models put all their weights in a list first. None is read for that, nor one that they drop."""
    get_all_weights = WeightpackModelLoader.get_all_weights

    def gather(*arguments):
        kept = [(name, weight) for name, weight in get_all_weights(*arguments) if name != "unused"]
        # Only the first bytes of the file, which tell its format.
        assert sum(reads) < 100
        return kept

    folder = saved("gathered", llama(), lambda tensors: tensors.update(unused=torch.ones(1 << 20)))
    with counting_reads() as reads, patch.object(WeightpackModelLoader, "get_all_weights", gather):
        found = weights_as_loaded(folder)
    assert_same_weights(found, weights_as_loaded(saved("whole", llama()), quantization=None))
    assert sum(reads) < (folder / "model.safetensors").stat().st_size - (3 << 20)


def refused(cause, folder, *words):
    with TestCase().assertRaisesRegex(Exception, cause), served(folder, *words):  # noqa: PT027
        pass


def llama(**changes):
    return make("Llama", num_hidden_layers=1, vocab_size=256, **changes)


def missing_weights():
    for name, cause in (
        ("self_attn.k_proj", "qkv_proj.weight"),
        ("mlp.down_proj", "down_proj.*lacks this weight"),
        ("input_layernorm", "not initialized.*input_layernorm"),
    ):
        key = f"model.layers.0.{name}.weight"
        refused(cause, saved(name, llama(), lambda tensors, key=key: tensors.pop(key)))


def missing_raw_matrix() -> None:
    key = "model.layers.0.mlp.gate.weight"
    model = make("Qwen3Moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=64, vocab_size=256)
    folder = saved("no_router", model, lambda tensors: tensors.pop(key))
    for quantization in "weightpack", None:
        with TestCase().assertRaisesRegex(ValueError, f"{key}.*lacks this weight"):  # noqa: PT027
            weights_as_loaded(folder, "--load-format", "weightpack", quantization=quantization)


def missing_on_reload():
    for name, cause in (
        ("self_attn.k_proj", "qkv_proj.weight.*lacks a part"),
        ("mlp.down_proj", "down_proj.*lacks this weight"),
        ("input_layernorm", "input_layernorm.*lacks this weight"),
    ):
        key = f"model.layers.0.{name}.weight"
        folder = saved(name, llama(), lambda tensors, key=key: tensors.pop(key))
        with served(saved("llama", llama())) as (model, config):  # noqa: SIM117
            with TestCase().assertRaisesRegex(Exception, cause):  # noqa: PT027
                reload(model, config, folder)


@contextmanager
def served_to_reload(mode: str) -> Iterator[tuple[Any, Any]]:
    """A model in tiles, or a raw one in that reload mode of vLLM's."""
    quantization = "weightpack" if mode == "tiles" else None
    with (
        patch.dict(os.environ, VLLM_RELOAD_MODE="auto" if mode == "tiles" else mode),
        patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"),
        served(saved("llama", llama()), "--load-format", "weightpack", quantization=quantization) as both,
    ):
        # No earlier case's failure counts after this.
        reload(*both, FOLDER / "llama")
        yield both


def assert_serves(model: torch.nn.Module, folder: Path) -> None:
    assert not why_not_serving()
    assert_same_weights(dict(model.named_parameters()), weights_as_loaded(folder, quantization=None))


def fail_and_mend(mode: str, edit: Any, cause: str) -> None:
    with served_to_reload(mode) as (model, config):
        with TestCase().assertRaisesRegex(Exception, cause):  # noqa: PT027
            reload(model, config, saved("faulty", llama(seed=1), edit))
        assert "partly old" in why_not_serving()
        reload(model, config, mended := saved("mended", llama(seed=2)))
        assert_serves(model, mended)


def failed_reload_of_tiles() -> None:
    key = "model.layers.0.self_attn.k_proj.weight"
    fail_and_mend("tiles", lambda tensors: tensors.pop(key), "qkv_proj.weight.*lacks a part")


def cut_short(tensors: dict[str, torch.Tensor]) -> None:
    """The load fails between the parts of a merged matrix."""
    del tensors["model.layers.0.mlp.gate_proj.weight"]
    tensors["model.layers.0.mlp.weight_unknown"] = torch.ones(1)


def failed_layerwise_reload() -> None:
    fail_and_mend("layerwise", cut_short, "weight_unknown")


def failed_direct_reload() -> None:
    fail_and_mend("auto", cut_short, "weight_unknown")


def failed_reload_in_kernel_format() -> None:
    tensors = [("model.norm.weight", torch.zeros(256)), ("unknown", torch.ones(1))]
    with served_to_reload("auto") as (model, config):
        with TestCase().assertRaisesRegex(Exception, "unknown"):  # noqa: PT027
            Worker.reload_weights(worker_of(model, config), tensors, is_checkpoint_format=False)
        assert "partly old" in why_not_serving()


def reload_after_an_abandoned_one() -> None:
    """A weight-transfer engine of vLLM's leaves the model so, if its trainer goes away."""
    with served_to_reload("tiles") as (model, config):
        start_reload(model)
        model.load_weights([("model.layers.0.mlp.up_proj.weight", torch.ones(512, 256).bfloat16())])
        reload(model, config, mended := saved("mended", llama(seed=2)))
        assert_serves(model, mended)


def reload_from_no_files() -> None:
    (FOLDER / "empty").mkdir()
    for mode in "tiles", "auto":
        with served_to_reload(mode) as (model, config):
            with TestCase().assertRaisesRegex(Exception, "Cannot find any model weights"):  # noqa: PT027
                reload(model, config, FOLDER / "empty")
            assert_serves(model, FOLDER / "llama")


def other_dtype_on_reload() -> None:
    key = "model.layers.0.mlp.down_proj.weight"
    cause = "down_proj.weight.*float16 in the checkpoint"
    fail_and_mend("tiles", lambda tensors: tensors.update({key: tensors[key].half()}), cause)


def few_reads():
    """Experts are read together, and a Zstandard file is decoded a few times at most, even in a reload."""
    first, second = (
        make("Qwen3Moe", seed, num_hidden_layers=1, num_experts=16, moe_intermediate_size=64, vocab_size=256)
        for seed in (0, 1)
    )
    plain = saved("reloaded", second) / "model.safetensors"
    size = plain.stat().st_size
    subprocess.run([sys.executable, "-m", "weightpack", "zstd", "-q", "--rm", plain], check=True)
    with (
        # A checkpoint has each expert's matrices in turn.
        patch("weightpack._integrations.vllm.tiling._MAX_OPEN", 1 << 20),
        counting_reads() as reads,
        served(saved("many", first)) as (model, config),
    ):
        assert len(reads) < 16
        reads.clear()
        reload(model, config, plain.parent)
        assert len(reads) < 16
        assert sum(reads) < 3 * size
        layer = model.model.layers[0].mlp.experts.routed_experts
        assert_tiled(layer.w13_weight, second.model.layers[0].mlp.experts.gate_up_proj)


def other_dtypes():
    refused("float16 is not supported", saved("half", llama().half()))
    refused("float16 in the checkpoint", FOLDER / "half", "--dtype", "bfloat16")
    refused("float32 in the checkpoint", saved("single", llama().float()), "--dtype", "bfloat16")


def other_settings():
    quantised = llama()
    quantised.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    refused("already quantised, with gptq", saved("quantised", quantised))
    refused(
        "none of the model's weights", saved("tiny", llama(hidden_size=64, intermediate_size=64, head_dim=32))
    )
    refused("the load format is dummy", saved("llama", llama()), "--load-format", "dummy")
    refused("offloaded", FOLDER / "llama", "--cpu-offload-gb", "1")


def no_gpu():
    refused("needs an NVIDIA GPU", saved("no_gpu", llama()))


if __name__ == "__main__":
    load_general_plugins()
    # The first model decides whether vLLM makes the process group that experts need.
    cases = [
        no_gpu,
        pretend_to_have_a_gpu,
        experts,
        dense,
        architectures,
        gathered_weights,
        missing_raw_matrix,
    ]
    cases += [few_reads, missing_weights, missing_on_reload, other_dtypes, other_settings]
    cases += [failed_reload_of_tiles, failed_layerwise_reload, failed_direct_reload, other_dtype_on_reload]
    cases += [failed_reload_in_kernel_format, reload_after_an_abandoned_one, reload_from_no_files]
    failures = failures_of(cases, sys.argv[2:] and [*sys.argv[2:], "pretend_to_have_a_gpu"])
    (FOLDER / "failures.json").write_text(json.dumps(failures))
