"""Models for the tests of compressed weights. Their layers share shapes and short names."""

import copy

import pytest
import torch
from torch import nn

from support import needs_gpu
from weightpack import compress_model
from weightpack._resident.weight import CompressedWeight

WIDTH = 256
GPU_MODES = [pytest.param("gpu", marks=needs_gpu), pytest.param("host", marks=needs_gpu)]
MODES = ["cpu", *GPU_MODES]


def device_of(mode):
    return "cpu" if mode == "cpu" else "cuda:0"


def compressed_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, CompressedWeight)]


def pair(model, mode, **options):
    """The model, and a compressed copy."""
    model = model.to(device_of(mode)).eval()
    ours = compress_model(copy.deepcopy(model), mode, **options)
    assert compressed_names(ours)
    return model, ours


def inputs(mode, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator).to(device_of(mode), torch.bfloat16)


class Stack(nn.Module):
    def __init__(self, depth=6, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=n % 2 == 0) for n in range(depth))
        self.bfloat16()

    def forward(self, x, order=None):
        for number in order or range(len(self.layers)):
            x = x + self.layers[number](x)
        return x


SMALL = {
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 500,
}


def llama():
    import transformers

    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tokens(mode):
    return torch.tensor([[5, 9, 3, 44], [7, 7, 300, 8]], device=device_of(mode))


def generate(model, prompt, **options):
    result = model.generate(
        prompt, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return {"tokens": result.sequences, "logits": torch.stack(result.logits)}
