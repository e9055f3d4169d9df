"""Models for the tests of compressed weights. Their layers share shapes and short names."""

import copy
import os

import pytest
import torch
from torch import nn

import mock_torch
from support import weights
from weightpack import compress_model
from weightpack._resident.weight import CompressedWeight

WIDTH = 256
IS_MOCK = "MOCK_CUDA_UNIFIED" in os.environ
if IS_MOCK:
    mock_torch.install()

needs_kernels = pytest.mark.skipif(
    not (IS_MOCK or torch.cuda.is_available()), reason="it needs a GPU, or the mock driver"
)
GPU_MODES = [pytest.param("gpu", marks=needs_kernels), pytest.param("host", marks=needs_kernels)]
MODES = ["cpu", *GPU_MODES]


def device_of(mode):
    return "cpu" if mode == "cpu" or IS_MOCK else "cuda:0"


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


def layer(rows=192, columns=128, bias=True):
    made = nn.Linear(columns, rows, bias, dtype=torch.bfloat16)
    made.weight.data = weights(rows, columns)
    return made


class Experts(nn.Module):
    def __init__(self, is_transposed=False, count=8):
        super().__init__()
        self.is_transposed = is_transposed
        self.stack = nn.Parameter(weights(count, *((64, 128) if is_transposed else (128, 64))))

    def grouped(self, x, ends):
        return torch._grouped_mm(x, self.stack if self.is_transposed else self.stack.transpose(-2, -1), ends)

    def batched(self, x, ids):
        if self.is_transposed:
            return torch.bmm(x.unsqueeze(1), self.stack[ids]).squeeze(1)
        return torch.bmm(self.stack[ids], x.unsqueeze(-1)).squeeze(-1)


def routing(counts):
    """Tokens, the ends of each expert's, and each token's expert in reverse."""
    counts = torch.tensor(counts, device=device_of("gpu"))
    ids = torch.repeat_interleave(counts).flip(0)
    return inputs("gpu", len(ids), 64), counts.cumsum(0, dtype=torch.int32), ids


class Mixed(nn.Module):
    """Each of the operators that stand for tiles in a compiled graph."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(300, 64, dtype=torch.bfloat16)
        self.experts = Experts()
        self.out = layer()

    def forward(self, ids, ends):
        x = self.embed(ids)
        return self.out(self.experts.grouped(x, ends) + self.experts.batched(x, ids))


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
