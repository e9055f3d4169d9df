"""Small files and models for the manual's examples, each made to suit its name."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import support
from resident_support import llama
from weightpack import compress
from weightpack.torch import save_model


def model(is_tuned=False):
    torch.manual_seed(0)
    made = llama().eval()
    made.config.architectures = [type(made).__name__]
    for weight in made.parameters() if is_tuned else ():
        weight.data += 0.001 * torch.randn_like(weight)
    made.lm_head.weight = torch.nn.Parameter(made.lm_head.weight.clone())
    made.config.tie_word_embeddings = False
    return made


_model = functools.cache(model)


def _training_state():
    layer = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    return {"model": layer.state_dict(), "optimizer": optimizer.state_dict()}


def make(path, has_base=False):
    """A name with "tune" in it gets a fine-tune of the one model that all other names get."""
    is_tuned = "tune" in path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".wpk":
            with tempfile.TemporaryDirectory() as scratch:
                make(inner := Path(scratch, path.stem))
                base = Path(scratch, "base") if is_tuned and has_base else None
                if base:
                    make(base)
                compress(inner, path, base=base)
        case ".zst" | ".hct":
            command = ["zstd"] if path.suffix == ".zst" else ["compress", "--codec", "hct"]
            with tempfile.TemporaryDirectory() as scratch:
                make(inner := Path(scratch, path.stem).with_suffix(Path(path.stem).suffix or ".safetensors"))
                support.command(*command, "-qo", path, inner)
        case ".safetensors":
            save_model(_model(is_tuned), path)
        case ".pt" | ".pth" | ".ckpt":
            torch.save(_training_state(), path)
        case ".bin":
            torch.save(_model(is_tuned).state_dict(), path)
        case ".npy":
            np.save(path, np.eye(64, dtype=np.float32))
        case ".npz":
            np.savez(path, weight=np.eye(64, dtype=np.float32))
        case "" if path.name == "flux":
            diffusers = pytest.importorskip("diffusers")
            blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
            unet = diffusers.UNet2DModel(block_out_channels=[64], layers_per_block=1, **blocks)
            diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(path)
        case suffix if suffix[1:].isalpha():
            path.write_text("to be or not to be\n" * 100)
        case _:
            _model(is_tuned).config.save_pretrained(path)
            save_model(_model(is_tuned), path / "model.safetensors")
