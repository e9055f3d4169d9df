"""Counting the bytes that loads read. It needs neither pytest nor vLLM, since no environment has both."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from weightpack import _native


@contextmanager
def counting_reads() -> Iterator[list[int]]:
    """Gives a list, to which each load adds the bytes that it has read."""
    found: list[int] = []
    real = _native.load

    def load(*arguments: Any) -> Any:
        counts = real(*arguments)
        found.append(counts[0])
        return counts

    with patch.object(_native, "load", load):
        yield found
