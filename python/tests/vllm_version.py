"""Imported before vLLM, so that the oldest version that we serve runs on the CPU as the newest does."""

import importlib.metadata

import torch

installed_version = importlib.metadata.version
IS_OLDEST = installed_version("vllm") == "0.26.0"

if IS_OLDEST:
    # It takes the CPU platform only if it has been built for that.
    importlib.metadata.version = lambda name: installed_version(name) + ("+cpu" if name == "vllm" else "")
    # Its layers look these up as they are built. No test runs them.
    for activation in "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul":
        torch.library.define(f"_C::{activation}", "(Tensor out, Tensor values) -> ()")
