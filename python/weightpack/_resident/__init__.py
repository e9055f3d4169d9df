"""Models whose weights stay compressed, and are decoded just before each use.

Imports are local, to keep `import weightpack` quick.
"""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

if TYPE_CHECKING:
    import torch

Mode: TypeAlias = Literal["gpu", "host", "cpu"]
Model = TypeVar("Model", bound="torch.nn.Module")


def compress_model(
    model: Model,
    resident: Mode = "gpu",
    *,
    device: Any = None,
    gpu_budget: int | None = None,
    group_size: int | None = None,
    fused: bool = False,
) -> Model:
    """Compresses a model's weights in place, and returns it. Its outputs stay the same, bit for bit.

    `resident` says where the compressed weights live: in the GPU's memory, in pinned host memory from which
    they stream to the GPU, or in ordinary memory for the CPU. The rest of the model moves to `device`,
    which is by default the model's GPU, or else the current one.

    `gpu_budget` is the bytes of GPU memory that weights and buffers may take. As many weights as fit stay
    there, uncompressed if there is room. `group_size` is the bytes that are decoded at once.

    `fused` keeps bf16 matrices in tiles, three quarters of their size, and multiplies straight from those.
    The weights are still exact, but the sums are in another order, so the outputs are close and not the same.
    """
    from .packing import Packer
    from .placing import place
    from .settings import Settings

    settings = Settings.checked(resident, device, gpu_budget, group_size, fused, model)
    Packer(settings.device).adopt(model)
    place(model, settings)
    return model
