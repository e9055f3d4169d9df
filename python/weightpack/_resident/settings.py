"""What the caller asked for, checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from .._core.errors import GpuError, bad_argument
from .._frameworks.base import NoGpu, Unsuitable
from .._frameworks.torch import Torch


class Settings(NamedTuple):
    mode: str
    device: torch.device
    gpu_budget: int | None = None
    group_size: int | None = None
    fused: bool = False

    @classmethod
    def checked(
        cls,
        mode: str,
        device: Any = None,
        gpu_budget: int | None = None,
        group_size: int | None = None,
        fused: bool = False,
        models: Sequence[torch.nn.Module] = (),
    ) -> Self:
        if mode not in ("gpu", "host", "cpu"):
            raise bad_argument(None, None, f"resident is {mode!r}, and not 'gpu', 'host' or 'cpu'")
        for name, size in ("gpu_budget", gpu_budget), ("group_size", group_size):
            if size is not None and (not isinstance(size, int) or size <= 0):
                raise bad_argument(
                    None, None, f"{name} is {size!r}, and not a positive whole number of bytes"
                )
        if mode == "cpu" and (fused or gpu_budget is not None):
            raise bad_argument(None, None, "fused and gpu_budget need a GPU, and resident is 'cpu'")
        kind = "cpu" if mode == "cpu" else "cuda"
        if device is None:
            devices = (parameter.device for model in models for parameter in model.parameters())
            device = next((found for found in devices if found.type == kind), kind)
        try:
            device = Torch().device(device)
        except NoGpu as cause:
            raise GpuError._about(None, None, f"{cause}; resident='cpu' needs none") from None
        except Unsuitable as cause:
            raise bad_argument(None, None, cause) from None
        if device.type != kind:
            raise bad_argument(None, None, f"resident={mode!r} cannot run on {device}")
        return cls(mode, torch.device("cpu") if mode == "cpu" else device, gpu_budget, group_size, fused)
