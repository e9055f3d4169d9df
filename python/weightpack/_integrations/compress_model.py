"""`weightpack.compress_model`.

Imports are local, to keep `import weightpack` quick.
"""

from typing import TYPE_CHECKING, Any, TypeVar

from .._core import bad_argument
from .._resident import Mode

if TYPE_CHECKING:
    from torch.nn import Module

    from .._resident.packing import Packer
    from .._resident.settings import Settings

Model = TypeVar("Model")


def compress_model(
    model: Model,
    resident: Mode = "gpu",
    *,
    device: Any = None,
    gpu_budget: int | None = None,
    group_size: int | None = None,
    fused: bool = False,
) -> Model:
    """Compresses the weights of a module or a diffusers pipeline in place, and returns it. Its outputs stay
    the same, bit for bit.

    `resident` says where the compressed weights live: in the GPU's memory, in pinned host memory from which
    they stream to the GPU, or in ordinary memory for the CPU. The rest of the model moves to `device`,
    which is by default the model's GPU, or else the current one.

    `gpu_budget` is the bytes of GPU memory that weights and buffers may take. As many weights as fit stay
    there, uncompressed if there is room. `group_size` is the bytes that are decoded at once.

    `fused` keeps bf16 matrices in tiles, three quarters of their size, and multiplies straight from those.
    The weights are still exact, but the sums are in another order, so the outputs are close and not the same.
    """
    from .._resident.packing import Packer
    from .._resident.settings import Settings

    settings = Settings.checked(resident, device, gpu_budget, group_size, fused, _modules_of(model))
    make_resident(model, settings, Packer(settings.device, stages=resident != "cpu"))
    return model


def make_resident(model: object, settings: "Settings", packer: "Packer") -> None:
    from .._resident.compressing import compress
    from . import adapters, offloading

    modules = _modules_of(model)
    for module in modules:
        offloading.refuse_group_offloaded(module)
    adapters.install()
    offloading.install()
    compress(modules, settings, packer)


def _modules_of(model: object) -> list["Module"]:
    """The model itself, or a pipeline's parts. Those that run at every step come first."""
    from torch.nn import Module

    if isinstance(model, Module):
        return [model]
    parts = getattr(model, "components", None)
    if not isinstance(parts, dict):
        cause = f"a {type(model).__name__} is neither a torch.nn.Module nor a diffusers pipeline"
        raise bad_argument(None, None, cause)
    names = sorted(parts, key=lambda name: not any(word in name for word in ("transformer", "unet")))
    return list(dict.fromkeys(parts[name] for name in names if isinstance(parts[name], Module)))
