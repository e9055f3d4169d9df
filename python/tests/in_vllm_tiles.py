"""Run by `test_vllm_tiles.py`, in vLLM's environment and on the mock driver. Records how each case ended.

vLLM's CPU platform builds and loads the models, and their layers then run the real tile kernels.
"""

import json
import os
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import TestCase
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import vllm.triton_utils
from safetensors.torch import load_file, save_file
from torch.nn import functional
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

import mock_torch
from vllm_models import OTHER_FAMILIES, make
from weightpack import compress
from weightpack._native import Placer
from weightpack._resident.rewritable import tiles_in

FOLDER = Path(sys.argv[1])


def pretend_to_have_a_gpu():
    mock_torch.install()
    patch("weightpack._resident.rewritable.Placer", wraps=Placer, side_effect=lambda _: Placer(0)).start()
    with patch.multiple(vllm.triton_utils, triton=triton, tl=triton.language):
        from weightpack._integrations.vllm import experts  # noqa: F401

    def activation(self, kind, out, values):
        gate, up = values.chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    patch.multiple(TritonExperts, _supports_current_device=lambda: True, activation=activation).start()
    patch("weightpack._integrations.vllm.quantization.check_installation").start()
    # It would rearrange the small layers for kernels that PyPI's vLLM lacks.
    patch("vllm.model_executor.layers.linear.UnquantizedLinearMethod.process_weights_after_loading").start()


def saved(name, model, edit=None):
    model.save_pretrained(FOLDER / name)
    if edit:
        tensors = {
            key: value.clone() for key, value in load_file(FOLDER / name / "model.safetensors").items()
        }
        edit(tensors)
        save_file(tensors, FOLDER / name / "model.safetensors")
    return FOLDER / name


@contextmanager
def served(folder, *words, quantization="weightpack"):
    words = ["--model", str(folder), "--skip-tokenizer-init", *words]
    words += ["--quantization", quantization] if quantization else []
    words += ["--enforce-eager", "--max-model-len", "64"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    with patch("vllm.triton_utils.HAS_TRITON", True):
        config = EngineArgs.from_cli_args(arguments).create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{FOLDER}/meeting", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        yield get_model_loader(config.load_config).load_model(config, config.model_config), config


def reload(model, config, folder):
    config.model_config.model = str(folder)
    initialize_layerwise_reload(model)
    model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    finalize_layerwise_reload(model, config.model_config)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=float(expected.abs().max()) / 50)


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
        x, scales = torch.randn(5, 256).bfloat16(), torch.rand(5, 2)
        picks = torch.tensor([[0, 1], [3, 1], [2, -1], [1, 0], [3, 2]], dtype=torch.int32)
        expected = theirs.float()(x.float(), picks.long().clamp(min=0), scales * (picks >= 0))
        for most_unsorted in 512, 0:
            with patch("weightpack._integrations.vllm.experts._MAX_UNSORTED", most_unsorted):
                out = torch.empty_like(x)
                layer.quant_method.moe_kernel.fused_experts.apply(
                    output=out,
                    hidden_states=x,
                    w1=layer.w13_weight,
                    w2=layer.w2_weight,
                    topk_weights=scales,
                    topk_ids=picks,
                    activation=layer.activation,
                    expert_map=None,
                    apply_router_weight_on_input=False,
                )
            assert_close(out, expected)


def architectures():
    """Each has the weights that vLLM gives it raw, though they load in many ways."""
    failures = {}
    for family in OTHER_FAMILIES:
        try:
            folder = saved(family, make(family, vocab_size=256))
            # The step after loading would rearrange raw weights for kernels.
            with patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
                with served(folder, quantization=None) as (raw, _):
                    expected = dict(raw.named_parameters())
                with served(folder) as (model, _):
                    found = dict(model.named_parameters())
            assert found.keys() == expected.keys()
            assert [name for name in found if not torch.equal(found[name], expected[name])] == []
            tiled_len = sum(weight.nbytes for weight in found.values() if tiles_in(weight))
            assert tiled_len > 0.6 * sum(weight.nbytes for weight in found.values())
        except Exception:
            failures[family] = traceback.format_exc()
    assert not failures, "\n".join(f"{family}: {text}" for family, text in failures.items())


def gathered_weights():
    """What a model gathers beyond a limit must go to the host. The meta device stands for the GPU."""
    from weightpack._integrations.vllm import loader

    def devices(kept):
        destination, chosen, last = loader._Destination(torch.device("meta")), [], None
        for _ in range(6):
            device = destination.choose()
            chosen.append(device.type)
            last = torch.empty(200 << 20, dtype=torch.uint8, device=device)
            destination.watch(last)
            if kept is not None:
                kept.append(last)
        return chosen

    assert devices(kept=None) == ["meta"] * 6
    assert devices(kept=[]) == ["meta"] * 3 + ["cpu"] * 3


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
    failures = {}
    # The first model decides whether vLLM makes the process group that experts need.
    cases = [no_gpu, pretend_to_have_a_gpu, experts, dense, architectures, gathered_weights]
    for case in [*cases, missing_weights, other_dtypes, other_settings]:
        try:
            case()
            failures[case.__name__] = None
        except BaseException:
            failures[case.__name__] = traceback.format_exc()
            traceback.print_exc()
    (FOLDER / "failures.json").write_text(json.dumps(failures))
