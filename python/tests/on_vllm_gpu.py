"""Cases for `test_vllm_cuda.py`, in vLLM's environment: `python on_vllm_gpu.py CASE FOLDER`.

Each serves a small model, with compilation and CUDA graphs, and compares its log-probabilities with those of
transformers in float32. They must be about as close as transformers' own in bf16.
"""

import copy
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest import TestCase

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from vllm_models import VOCABULARY, make, save_adapter, save_eagle_draft
from weightpack import compress


def serve(model, folder, quantization="weightpack", is_packed=False, **options):
    model.save_pretrained(folder / "plain")
    if is_packed:
        compress(folder / "plain", folder / "packed")
    return LLM(
        str(folder / ("packed" if is_packed else "plain")),
        quantization=quantization,
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=8,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.02,
        **options,
    )


def chosen_log_probabilities(model, tokens, count):
    with torch.no_grad():
        logits = model(tokens[None, :-1]).logits[0, -count:].float()
    return logits.log_softmax(-1).gather(1, tokens[-count:, None])[:, 0]


def check(what, engine, model, **options):
    """One short prompt, and then a batch with one that is too long for a CUDA graph."""
    generator = torch.Generator().manual_seed(0)
    sampling = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True, detokenize=False)
    replies = []
    for lengths in [5], [3, 9, 20, 33, 64, 600]:
        prompts = [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
        replies += engine.generate(
            [{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False, **options
        )
    exact, rounded = copy.deepcopy(model).float(), copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    ours, theirs = [], []
    for reply in replies:
        out = reply.outputs[0]
        tokens = torch.tensor([*reply.prompt_token_ids, *out.token_ids])
        found = torch.tensor(
            [step[token].logprob for step, token in zip(out.logprobs, out.token_ids, strict=True)]
        )
        expected = chosen_log_probabilities(exact.cuda(), tokens.cuda(), len(found)).cpu()
        ours.append((found - expected).abs().mean())
        theirs.append(
            (chosen_log_probabilities(rounded.cuda(), tokens.cuda(), len(found)).cpu() - expected)
            .abs()
            .mean()
        )
    ours, theirs = torch.stack(ours), torch.stack(theirs)
    print(
        f"CHECK {what}: error {ours.mean():.5f}, at worst {ours.max():.5f}; transformers {theirs.mean():.5f}",
        flush=True,
    )
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 4 * theirs.max()


def serve_sleep_and_reload(family, folder):
    model, other = make(family), make(family, seed=1)
    other.save_pretrained(folder / "other")
    engine = serve(model, folder, is_packed=True, enable_sleep_mode=True)
    check("first", engine, model)
    engine.sleep(level=1)
    engine.wake_up()
    check("woken", engine, model)
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "other")})
    check("reloaded", engine, other)
    engine.sleep(level=2)
    engine.wake_up()
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "packed")})
    check("discarded and reloaded", engine, model)
    del other.model.norm.weight
    other.save_pretrained(folder / "lacking")
    with TestCase().assertRaisesRegex(Exception, "norm.weight.*lacks this weight"):  # noqa: PT027
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "lacking")})
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "packed")})
    check("mended", engine, model)
    with suppress(Exception):
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "lacking")})
    # An engine in another process only says that it has died.
    with TestCase().assertRaisesRegex(Exception, "partly old|EngineCore"):  # noqa: PT027
        engine.generate([{"prompt_token_ids": [1, 2]}], SamplingParams(detokenize=False))


def serve_with_adapter(family, folder, targets):
    model, merged = make(family), make(family)
    save_adapter(merged, folder / "adapter", targets)
    engine = serve(model, folder, enable_lora=True, max_lora_rank=8)
    check("with the adapter", engine, merged, lora_request=LoRARequest("adapter", 1, str(folder / "adapter")))
    check("without it", engine, model)


def serve_once(family, folder, **options):
    model = make(family)
    check(family, serve(model, folder, **options), model)


def speculative(folder):
    save_eagle_draft(folder / "draft")
    draft = {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    serve_once("Llama", folder, speculative_config=draft)


CASES = {
    "raw_dense": lambda folder: serve_once("Qwen2", folder, quantization=None),
    "raw_experts": lambda folder: serve_once("Qwen3Moe", folder, quantization=None),
    "dense": lambda folder: serve_sleep_and_reload("Qwen2", folder),
    "experts": lambda folder: serve_sleep_and_reload("Qwen3Moe", folder),
    "experts_bias": lambda folder: serve_once("GptOss", folder),
    "latent": lambda folder: serve_once("DeepseekV3", folder),
    "dense_lora": lambda folder: serve_with_adapter("Llama", folder, ["q_proj", "v_proj", "down_proj"]),
    "experts_lora": lambda folder: serve_with_adapter(
        "Qwen3Moe", folder, ["q_proj", "gate_proj", "up_proj", "down_proj"]
    ),
    "speculative": speculative,
}

if __name__ == "__main__":
    case, folder = sys.argv[1:]
    # One case has its engine in another process, as a server does. The others start sooner without.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1" if case == "dense" else "0"
    # As `vllm serve` has it. A forked engine would wait for PyTorch's threads when it copies a large buffer.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    CASES[case](Path(folder))
    print("CHECK passed", flush=True)
