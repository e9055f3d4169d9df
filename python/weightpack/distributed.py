"""Storage for `torch.distributed.checkpoint`: each rank writes its own archives, and reads what it needs."""

from ._integrations.distributed.reader import Reader
from ._integrations.distributed.writer import Writer

__all__ = ["Reader", "Writer"]
