"""Versions of a small model that any process can make again, to check what a subscriber holds."""

import torch

from support import assert_same, weights
from weightpack._integrations.sync import layout


def use_small_batches():
    """A matrix then has several pieces."""
    layout._MIN_BATCH_LEN = 40_000


def stepped(tensor, step):
    """One value in fifty has moved by up to three units in its last place."""
    moved = tensor.clone()
    bits = moved.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).view(-1)
    bits[::50] += (step + torch.arange(len(bits[::50]), device=bits.device)).remainder(4).to(bits.dtype)
    return moved


def state(step, seed=0, device="cpu"):
    start = {
        "embed": weights(301, 128, seed=seed),
        "up": weights(96, 130, seed=seed + 1),
        "norm": weights(128, dtype=torch.float32, seed=seed + 2),
        "fp8": weights(64, 64, seed=seed + 3).mul(50).to(torch.float8_e4m3fn),
    }
    tensors = {name: stepped(tensor, step) for name, tensor in start.items()}
    tensors |= {"frozen": weights(40, 40), "empty": weights(0, 3), "label": torch.tensor([step, seed])}
    tensors["scale"] = torch.tensor(step / 2)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def blank(device="cpu"):
    return {name: torch.zeros_like(tensor) for name, tensor in state(0, device=device).items()}


def assert_is_a_version(model):
    """Returns its step and seed."""
    step, seed = model["label"].tolist()
    assert_same(model, state(step, seed))
    return step, seed
