"""How much of the host's memory this process may count on."""

import os
from contextlib import suppress
from functools import cache

# Where the system does not say.
_ASSUMED = 8 << 30
# A container's limit, in the two versions of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def host_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _ASSUMED
    for path in _LIMITS:
        with suppress(OSError, ValueError), open(path) as limit:
            size = min(size, int(limit.read()))
    return size
