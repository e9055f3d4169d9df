"""Finding the rows that an index touches, so that only they are read."""

import operator
from typing import Any


def _is_integer(item: Any) -> bool:
    """Arrays do not count: one of a single element converts to an integer, but does not index like one."""
    return hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0 and not _is_mask(item)


def _is_mask(item: Any) -> bool:
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))


def _rank(item: Any) -> int:
    if isinstance(item, list | tuple):
        return 1 + (_rank(item[0]) if item else 0)
    return getattr(item, "ndim", 0)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return _rank(item) if _is_mask(item) else 1


def axes_of(index: tuple[Any, ...], rank: int) -> list[int]:
    """For each item, the first axis that no item before it has taken."""
    spare = max(rank - sum(map(_axes_taken, index)), 0)
    axes = [0]
    for item in index:
        axes.append(axes[-1] + (spare if item is Ellipsis else _axes_taken(item)))
    return axes[:-1]


def narrow(index: tuple[Any, ...], shape: list[int]) -> tuple[range, tuple[Any, ...]] | None:
    """A range of the first axis, and an index that picks the same values from those rows alone. There is
    none if all rows must be read."""
    first = [place for place, axis in enumerate(axes_of(index, len(shape))) if axis == 0]
    if not shape or not first:
        return None
    place, count = first[-1], shape[0]
    item: Any = index[place]
    if isinstance(item, slice):
        picked = range(*item.indices(count))
        rows = range(min(picked[0], picked[-1]), max(picked[0], picked[-1]) + 1) if picked else range(0)
        item = slice(None, None, picked.step)
    elif _is_integer(item):
        row = _row(item, count)
        rows, item = range(row, row + 1), 0
    elif isinstance(item, list) and item and all(map(_is_integer, item)):
        listed = [_row(row, count) for row in item]
        rows = range(min(listed), max(listed) + 1)
        item = [row - rows.start for row in listed]
    else:
        return None
    return rows, (*index[:place], item, *index[place + 1 :])


def _row(item: Any, count: int) -> int:
    row = operator.index(item)
    if not -count <= row < count:
        raise IndexError(f"index {row} is out of range for its {count} rows")
    return row % count
