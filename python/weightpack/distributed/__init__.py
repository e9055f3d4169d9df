"""Storage for `torch.distributed.checkpoint`: each rank writes one archive, and reads only what it needs."""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]
