"""Makes model checkpoints smaller and loads them straight into GPU memory, bit for bit.

`weightpack.torch` and `weightpack.numpy` stand in for the safetensors modules of those names, and
`weightpack.distributed` serves `torch.distributed.checkpoint`. Importing this package imports no array
library and does not start CUDA.
"""

from ._core.errors import (
    ArgumentError,
    FormatError,
    GpuError,
    MissingTensorError,
    SafetensorError,
    TooNewError,
    WeightpackError,
    WeightpackWarning,
    WrongBaseError,
)
from ._core.files import compress, decompress, verify
from ._core.open import TensorSlice, safe_open
from ._core.reports import Loss, Report, Stats
from ._integrations.compress_model import compress_model
from ._integrations.enable import enable
from ._integrations.pretrained import from_pretrained
from ._native import VERSION as __version__

__all__ = [
    "ArgumentError",
    "FormatError",
    "GpuError",
    "Loss",
    "MissingTensorError",
    "Report",
    "SafetensorError",
    "Stats",
    "TensorSlice",
    "TooNewError",
    "WeightpackError",
    "WeightpackWarning",
    "WrongBaseError",
    "__version__",
    "compress",
    "compress_model",
    "decompress",
    "enable",
    "from_pretrained",
    "safe_open",
    "verify",
]
