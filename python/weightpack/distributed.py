"""Storage for `torch.distributed.checkpoint`: each rank writes one archive, and reads only what it needs."""

from ._integrations.distributed.reader import Reader
from ._integrations.distributed.writer import Writer

__all__ = ["Reader", "Writer"]
