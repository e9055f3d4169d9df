"""Small bf16 models whose matrices are large enough for tiles, with an adapter and a draft for them."""

import json

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 1000
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.05,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 256, "num_attention_heads": 16, "num_key_value_heads": 16}
FAMILIES = {
    "Llama": {},
    # It has biases, and its head is its embeddings.
    "Qwen2": {"tie_word_embeddings": True},
    "Qwen3Moe": EXPERTS | {"num_experts": 8, "head_dim": 64, "norm_topk_prob": True},
    # It has shared experts, and makes its attention's matrices from the weights of a linear layer.
    "DeepseekV3": EXPERTS
    | LATENT
    | {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
OTHER_FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Phi3": {"pad_token_id": 0},
    "Gemma3Text": {"head_dim": 64},
    "GPTNeoX": {},
    "GPT2": {"activation_function": "relu"},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256},
    "DeepseekV3": FAMILIES["DeepseekV3"],
    "Qwen3Next": EXPERTS
    | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
    | {"linear_num_key_heads": 2},
    "Mamba2": {"num_heads": 8, "n_groups": 1},
}


def make(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**SHAPE | (FAMILIES | OTHER_FAMILIES)[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            weight.data.normal_(std=0.5)
        weight.data = weight.data.bfloat16()
    return model.eval()


def save_adapter(model, folder, targets):
    """Also merges it into the model, whose weights become float32."""
    matrices = {}
    for name, layer in model.float().named_modules():
        if isinstance(layer, torch.nn.Linear):
            matrices[name] = layer.weight.data
        elif name.endswith(".experts"):
            for number, (merged, down) in enumerate(
                zip(layer.gate_up_proj.data, layer.down_proj.data, strict=True)
            ):
                parts = zip(("gate_proj", "up_proj", "down_proj"), (*merged.chunk(2), down), strict=True)
                matrices |= {f"{name}.{number}.{part}": matrix for part, matrix in parts}
    tensors = {}
    for name, matrix in matrices.items():
        if name.rpartition(".")[2] in targets:
            down, up = 0.1 * torch.randn(8, matrix.shape[1]), 0.1 * torch.randn(len(matrix), 8)
            tensors[f"base_model.model.{name}.lora_A.weight"] = down = down.bfloat16()
            tensors[f"base_model.model.{name}.lora_B.weight"] = up = up.bfloat16()
            matrix += up.float() @ down.float()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def save_eagle_draft(folder):
    """It has no embeddings and no head, and borrows those of the Llama."""
    draft = make("Llama", seed=2, num_hidden_layers=1, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    draft.config.save_pretrained(folder)
    tensors = {name: weight for name, weight in draft.model.state_dict().items() if name.startswith("layers")}
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = 0.05 * torch.randn(256, 512, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
