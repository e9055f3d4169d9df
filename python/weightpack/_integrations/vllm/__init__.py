"""The vLLM plugin. Importing it imports nothing of vLLM; `register` does."""

from functools import cache


@cache
def register() -> None:
    """vLLM calls this in each of its processes, sometimes more than once."""
    from vllm.model_executor.model_loader import register_model_loader

    from .loader import WeightpackModelLoader

    register_model_loader("weightpack")(WeightpackModelLoader)
