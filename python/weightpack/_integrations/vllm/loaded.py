"""Comparing the names that a model's `load_weights` reports with those of its parameters."""

from collections.abc import Iterable


def not_among(names: Iterable[str], reported: Iterable[str]) -> set[str]:
    """Those of the parameters' names that the load has not reported."""
    loaded = set(map(_without_wrappers, reported))
    return {name for name in names if _without_wrappers(name) not in loaded}


def _without_wrappers(name: str) -> str:
    """LoRA wraps layers after the first load. vLLM 0.26 reports experts without their inner module's name."""
    return name.replace(".base_layer.", ".").replace(".routed_experts.", ".")
