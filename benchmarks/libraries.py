"""Has each library run a real model through its own calls, raw and packed, and compares the outputs' bits.

The raw ones run first, before `weightpack.enable()`.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

import weightpack

TEXTS = ["Exact weights take less room.", "Nothing was lost, and that is dreadful."]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(100, 116).view(2, 8)
FILES = ["*.json", "*.txt", "*.model", "model.safetensors", "*diffusion_pytorch_model.safetensors"]


def auto_model(folder: str) -> Any:
    return transformers.AutoModel.from_pretrained(folder)(TOKENS, decoder_input_ids=TOKENS).last_hidden_state


def pipeline(folder: str) -> Any:
    return [result["score"] for result in transformers.pipeline("text-classification", folder)(TEXTS)]


def with_sentence_transformers(folder: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder).encode(TEXTS)


def with_timm(folder: str) -> Any:
    import timm

    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(torch.randn(1, 3, 64, 64))


def with_diffusers(folder: str) -> Any:
    import diffusers

    return diffusers.DiffusionPipeline.from_pretrained(folder)(num_inference_steps=2, output_type="np").images


def with_peft(folder: str) -> Any:
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)(TOKENS).logits


def trainer(folder: str) -> Any:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    data = [{"input_ids": row, "labels": label} for label, row in enumerate(TOKENS)]
    with tempfile.TemporaryDirectory() as scratch:
        options = transformers.TrainingArguments(scratch, max_steps=2, save_strategy="no", use_cpu=True)
        transformers.Trainer(model, options, train_dataset=data).train()
    return model.eval()(TOKENS).logits


def with_onnxruntime(folder: str) -> Any:
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx")
    ones = torch.ones_like(TOKENS).numpy()
    return session.run(None, {"input_ids": TOKENS.numpy(), "attention_mask": ones, "token_type_ids": ones})[0]


class Case(NamedTuple):
    run: Callable[[str], Any]
    model: str
    files: list[str] = FILES


CASES = {
    "AutoModel": Case(auto_model, "google-t5/t5-small"),
    "pipeline": Case(pipeline, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "Trainer": Case(trainer, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "sentence-transformers": Case(with_sentence_transformers, "sentence-transformers/all-MiniLM-L6-v2"),
    "timm": Case(with_timm, "timm/resnet18.a1_in1k"),
    "diffusers": Case(with_diffusers, "google/ddpm-cifar10-32"),
    "PEFT": Case(with_peft, SMOL),
    "onnxruntime": Case(with_onnxruntime, "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]),
}


def add_adapter(raw: Path) -> None:
    """Saves a LoRA beside the model. It names the folder `model` as its base, wherever that then leads."""
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(raw), config)
    tuned.peft_config["default"].base_model_name_or_path = str(raw.with_name("model"))
    tuned.save_pretrained(raw / "adapter", save_embedding_layers=False)


def output(case: Case, folder: Path) -> torch.Tensor:
    link = folder.with_name("model")
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    torch.manual_seed(0)
    found = case.run(str(link / "adapter" if case.run is with_peft else link))
    return torch.as_tensor(found).detach()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("folder", type=Path, help="where to write; it is left as it was")
    options.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        wanted, shares = {}, {}
        for name in arguments.only:
            case, raw = CASES[name], Path(scratch, name, "raw")
            shutil.copytree(huggingface_hub.snapshot_download(case.model, allow_patterns=case.files), raw)
            if case.run is with_peft:
                add_adapter(raw)
            wanted[name] = output(case, raw)
            report = weightpack.compress(raw, raw.with_name("packed"))
            shares[name] = report.stored_bytes / report.bytes
            shutil.rmtree(raw)
        weightpack.enable()
        verdicts = []
        for name in arguments.only:
            verdicts.append(torch.equal(output(CASES[name], Path(scratch, name, "packed")), wanted[name]))
            verdict = "the same" if verdicts[-1] else "DIFFERENT"
            print(f"{name:24}{CASES[name].model:64}{shares[name]:6.1%}  {verdict}", flush=True)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
