"""GPU memory for compressed bytes and their buffers. It is PyTorch's, so that PyTorch's figures count it."""

import torch


def allocate(device: torch.device, size: int) -> torch.Tensor:
    """Memory that any stream may write at once."""
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    # The allocator hands out memory that work on the current stream may still be using.
    torch.cuda.current_stream(device).synchronize()
    return memory


def free_memory(device: torch.device) -> int:
    """The bytes that are free once PyTorch's cache has been emptied."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
