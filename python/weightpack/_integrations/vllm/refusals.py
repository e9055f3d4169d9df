"""What `--quantization weightpack` cannot serve. Each case stops vLLM as it starts."""

import re
from typing import Any

from ..._core import bad_argument

_OLDEST_VLLM = (0, 26)


def refusal(cause: str) -> Exception:
    return bad_argument(None, None, f"--quantization weightpack cannot serve this: {cause}")


def is_too_old() -> bool:
    import vllm

    version = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    # A build from source may have no number.
    return (0, 1) < version < _OLDEST_VLLM


def refusing_old_vllm(real: Any) -> Any:
    def create(self: Any, *arguments: Any, **options: Any) -> Any:
        import vllm

        if "weightpack" in (str(self.quantization).lower(), str(self.load_format).lower()):
            raise bad_argument(
                None, None, f"weightpack needs vLLM 0.26 or later, and this is {vllm.__version__}"
            )
        return real(self, *arguments, **options)

    return create


def check_platform() -> None:
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        raise refusal(f"it needs an NVIDIA GPU, and vLLM's device is {current_platform.device_type!r}")


def check_settings(config: Any) -> None:
    from vllm import envs

    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise refusal("tiles cannot be offloaded to the CPU")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("the order of its sums depends on the batch, which VLLM_BATCH_INVARIANT forbids")
    if getattr(envs, "VLLM_RELOAD_MODE", "layerwise") != "layerwise":
        raise refusal("tiles can be reloaded only with VLLM_RELOAD_MODE=layerwise")
