"""Keeping the ranks of a publisher in step. They exchange only small descriptions, and never weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ..._core import WeightpackError

T = TypeVar("T")


class Ranks:
    """With no group, there is only this process."""

    def __init__(self, group: Any, place: str) -> None:
        self._group, self._place = group, place
        self.rank = 0 if group is None else dist.get_rank(group)

    def together(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If one fails, all do."""
        if self._group is None:
            return [work()]
        outcomes: list[Any] = [None] * dist.get_world_size(self._group)
        try:
            result = work()
        except Exception as failure:
            dist.all_gather_object(outcomes, (None, f"{type(failure).__name__}: {failure}"), self._group)
            raise
        dist.all_gather_object(outcomes, (result, None), self._group)
        for rank, (_, cause) in enumerate(outcomes):
            if cause is not None:
                raise WeightpackError._about(self._place, None, f"rank {rank} has failed with {cause}")
        return [result for result, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get its result."""
        return self.together(lambda: [work()] if self.rank == 0 else [])[0][0]
