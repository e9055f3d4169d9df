"""Makes CPU tensors stand in for a GPU's, in a process that has the mock driver with unified memory.

The kernels and all of our own code are the real ones. Only PyTorch's questions about the GPU get made-up
answers.
"""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from weightpack._native import Placer
from weightpack._resident.settings import Settings

MEMORY = 1 << 34


def install():
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    checked = Settings.checked

    def on_the_cpu(*arguments, **options):
        with patch.multiple(
            torch.cuda, is_available=lambda: True, current_device=int, device_count=lambda: 1
        ):
            return checked(*arguments, **options)._replace(device=torch.device("cpu"))

    for replacement in (
        patch.object(Settings, "checked", on_the_cpu),
        patch("weightpack._resident.placing.Placer", wraps=Placer, side_effect=lambda _: Placer(0)),
        patch("torch._C._cuda_getCurrentRawStream", lambda _: 0, create=True),
        patch("torch.cuda.current_stream", lambda _=None: stream),
        patch("torch.cuda.mem_get_info", lambda _=None: (MEMORY, MEMORY)),
    ):
        replacement.start()
