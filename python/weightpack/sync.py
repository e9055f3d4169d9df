"""Sends a model's weights from a trainer to servers after every step, through a folder or an object store."""

from ._integrations.sync.publisher import Publisher
from ._integrations.sync.subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
