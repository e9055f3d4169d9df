"""Tiny models in the layouts for which vLLM reads weight files outside its loader, or chooses among them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).half()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not None})
    )


def sharded(folder):
    """A file that the index does not list must be left out."""
    llama().save_pretrained(folder, max_shard_size="100KB")
    save_file(llama().state_dict(), folder / "old.safetensors")


def pickled(folder):
    llama().save_pretrained(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    torch.save({"rate": torch.ones(1)}, folder / "training_args.bin")
    (folder / "model.safetensors").unlink()


def untied_head(folder):
    llama().save_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)


def no_dtype(folder):
    llama().save_pretrained(folder)
    edit_config(folder, dtype=None)


def mistral(folder):
    folder.mkdir()
    sizes = {"dim": 128, "hidden_dim": 128, "head_dim": 64, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    others = {"norm_eps": 1e-5, "vocab_size": 64, "rope_theta": 1e6, "max_position_embeddings": 128}
    (folder / "params.json").write_text(json.dumps(sizes | others))
    shapes = {"tok_embeddings": (64, 128), "output": (64, 128), "norm": (128,)}
    shapes |= {f"layers.0.{name}_norm": (128,) for name in ("attention", "ffn")}
    shapes |= {f"layers.0.attention.w{name}": (128, 128) for name in "qkvo"}
    shapes |= {f"layers.0.feed_forward.w{name}": (128, 128) for name in "123"}
    weights = {f"{name}.weight": torch.randn(shape).half() for name, shape in shapes.items()}
    save_file(weights, folder / "consolidated.safetensors")


def projector(folder):
    transformers.BertModel(transformers.BertConfig(**SHAPE)).save_pretrained(folder)
    parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in parts.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    dense = {
        "in_features": 128,
        "out_features": 32,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    for path, config in ("1_Pooling", {"pooling_mode_mean_tokens": True}), ("2_Dense", dense):
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    weights = {"linear.weight": torch.randn(32, 128), "linear.bias": torch.randn(32)}
    save_file(weights, folder / "2_Dense/model.safetensors")


def secondary_files(folder):
    """The model names them with `allow_patterns_overrides`."""
    transformers.XLMRobertaModel(transformers.XLMRobertaConfig(**SHAPE)).save_pretrained(folder)
    edit_config(folder, architectures=["BgeM3EmbeddingModel"])
    for name, width in ("sparse", 1), ("colbert", 128):
        torch.save(torch.nn.Linear(128, width).state_dict(), folder / f"{name}_linear.pt")


def partly_quantised(folder):
    """Only the header says which of its layers are."""
    llama().save_pretrained(folder)
    weights, layer = load_file(folder / "model.safetensors"), "model.layers.0.mlp.down_proj"
    del weights[f"{layer}.weight"]
    for name, shape in {"qweight": (16, 128), "qzeros": (1, 16)}.items():
        weights[f"{layer}.{name}"] = torch.randint(1 << 30, shape, dtype=torch.int32)
    weights |= {
        f"{layer}.scales": torch.rand(1, 128).half(),
        f"{layer}.g_idx": torch.zeros(128, dtype=torch.int32),
    }
    save_file(weights, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    edit_config(folder, quantization_config=settings)


LAYOUTS = [sharded, pickled, untied_head, no_dtype, mistral, projector, secondary_files, partly_quantised]
