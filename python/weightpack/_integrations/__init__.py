"""Serving other libraries: transformers, vLLM and `torch.distributed.checkpoint`."""
