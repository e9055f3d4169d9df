"""Run by `test_vllm_tiles.py`, as `in_vllm_tiles.py` is. Two workers, joined by gloo, each load their share.

Each must get the weights that vLLM's own loader gives it, and read little else. Their tiled layers must then
together compute what the whole model's do.
"""

import json
import multiprocessing
import sys
from pathlib import Path
from unittest import TestCase

# It chooses Triton's interpreter, and so comes before vLLM.
from vllm_support import (  # isort: skip
    assert_close,
    assert_same_weights,
    failure_of,
    pretend_to_have_a_gpu,
    reload,
    run_experts,
    served,
    weights_as_loaded,
    why_not_serving,
)

import torch
from vllm.distributed import destroy_model_parallel, tensor_model_parallel_all_reduce
from vllm.plugins import load_general_plugins

from read_counts import counting_reads
from vllm_models import make
from weightpack import compress
from weightpack._integrations.view import hidden
from weightpack._resident.rewritable import tiles_in

FOLDER = Path(sys.argv[1])
TENSOR, PIPELINE = ["--tensor-parallel-size", "2"], ["--pipeline-parallel-size", "2"]
# Half of a matrix in these is at least one chunk of the archive.
LARGE = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 2048, "num_key_value_heads": 4}
MODELS = {
    "dense": lambda: make("Llama", num_key_value_heads=4),
    "other": lambda: make("Llama", seed=1, num_key_value_heads=4),
    "experts": lambda: make("Qwen3Moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=128),
    "large": lambda: make("Llama", **LARGE),
    "large_experts": lambda: make("Qwen3Moe", num_hidden_layers=1, moe_intermediate_size=1024),
}


def write_models():
    for name, made in MODELS.items():
        made().save_pretrained(FOLDER / name)
    (FOLDER / "empty").mkdir()
    (FOLDER / "large_pickled").mkdir()
    (FOLDER / "large_pickled/config.json").write_text((FOLDER / "large/config.json").read_text())
    torch.save(MODELS["large"]().state_dict(), FOLDER / "large_pickled/pytorch_model.bin")
    for name in *MODELS, "large_pickled":
        compress(FOLDER / name, FOLDER / f"{name}-packed")


def check_share_read(name, rank, words, most):
    folder = FOLDER / f"{name}-packed"
    with counting_reads() as reads:
        found = weights_as_loaded(folder, "--load-format", "weightpack", *words, quantization=None, rank=rank)
    assert_same_weights(found, weights_as_loaded(FOLDER / name, *words, quantization=None, rank=rank))
    with hidden():
        share = sum(reads) / sum(path.stat().st_size for path in folder.glob("*.wpk"))
    print(f"rank {rank} of {' '.join(words)} read {share:.3f} of {name}", flush=True)
    assert 0.45 < share < most


def check_tiles(model, name, rank, words):
    found = dict(model.named_parameters())
    assert_same_weights(found, weights_as_loaded(FOLDER / name, *words, quantization=None, rank=rank))
    tiled_len = sum(weight.nbytes for weight in found.values() if tiles_in(weight))
    assert tiled_len > 0.7 * sum(weight.nbytes for weight in found.values())


def inputs():
    return torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def output_of(layer, x):
    """Some of vLLM's layers also return their bias."""
    output = layer(x)
    return output[0] if isinstance(output, tuple) else output


def check_mlp(model, name, number):
    ours, theirs = model.model.layers[number].mlp, MODELS[name]().float().model.layers[number].mlp
    gate, up = output_of(ours.gate_up_proj, inputs()).chunk(2, dim=-1)
    assert_close(output_of(ours.down_proj, torch.nn.functional.silu(gate) * up), theirs(inputs().float()))


def tensor_parallel(rank):
    # A quarter of these models is sliced by columns, and so is read by both.
    check_share_read("large", rank, TENSOR, most=0.63)
    # Reading the zip file's headers costs some more.
    check_share_read("large_pickled", rank, TENSOR, most=0.75)
    with served(FOLDER / "dense-packed", *TENSOR, rank=rank) as (model, config):
        check_mlp(model, "dense", 0)
        original, tokens = MODELS["dense"](), torch.tensor([0, 999, 511, 512])
        assert torch.equal(model.model.embed_tokens(tokens), original.model.embed_tokens(tokens))
        if (logits := model.compute_logits(inputs())) is not None:
            assert_close(logits, inputs().float() @ original.lm_head.weight.float().T)
        # This worker cannot tell that the other has found no weights either.
        with TestCase().assertRaisesRegex(Exception, "Cannot find any model weights"):  # noqa: PT027
            reload(model, config, FOLDER / "empty")
        assert "partly old" in why_not_serving()
        reload(model, config, FOLDER / "other-packed")
        assert not why_not_serving()
        check_mlp(model, "other", 1)
    check_tiles(model, "other", rank, TENSOR)


def pipeline_parallel(rank):
    check_share_read("large", rank, PIPELINE, most=0.51)
    with served(FOLDER / "dense-packed", *PIPELINE, rank=rank) as (model, _):
        check_mlp(model, "dense", rank)
    check_tiles(model, "dense", rank, PIPELINE)


def check_experts(rank, words):
    scales = torch.tensor([[0.25, 0.75]] * 3)
    picks = torch.tensor([[0, 1], [3, 1], [2, 3]], dtype=torch.int32)
    with served(FOLDER / "experts-packed", *words, rank=rank) as (model, _):
        layer = model.model.layers[0].mlp.experts.routed_experts
        assert all(map(tiles_in, (layer.w13_weight, layer.w2_weight)))
        total = tensor_model_parallel_all_reduce(run_experts(layer, inputs(), picks, scales))
    theirs = MODELS["experts"]().float().model.layers[0].mlp.experts
    assert_close(total, theirs(inputs().float(), picks.long(), scales))
    check_tiles(model, "experts", rank, words)


def expert_parallel(rank):
    check_share_read("large_experts", rank, [*TENSOR, "--enable-expert-parallel"], most=0.56)
    check_experts(rank, [*TENSOR, "--enable-expert-parallel"])


def experts_in_slices(rank):
    check_experts(rank, TENSOR)


CASES = [expert_parallel, experts_in_slices, tensor_parallel, pipeline_parallel]


def as_rank(rank, results):
    load_general_plugins()
    pretend_to_have_a_gpu()
    for case in CASES:
        failure = failure_of(case, rank)
        results.put((case.__name__, rank, failure))
        if failure is not None:
            return
        destroy_model_parallel()


if __name__ == "__main__":
    # A forked child would wait for PyTorch's threads, which it does not have.
    torch.set_num_threads(1)
    write_models()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    ranks = [context.Process(target=as_rank, args=(rank, results)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    failures = {case.__name__: ["it did not run"] * 2 for case in CASES}
    while not results.empty():
        name, rank, failure = results.get()
        failures[name][rank] = failure
    (FOLDER / "failures.json").write_text(json.dumps(failures))
