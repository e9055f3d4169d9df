"""Putting the functions of `filesystem` in place of Python's own, and taking them out again."""

import builtins
import glob
import io
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..hooks import rebind
from . import filesystem
from .state import current


class _Hook:
    """Stands for a built-in function. Unlike a Python function it does not become a method in a class, and it
    equals the real one, for tests such as `os.stat in os.supports_fd`."""

    def __init__(self, real: Any, address: str, serve: Callable[..., Any]) -> None:
        self.__wrapped__, self._address, self._serve = real, address, serve
        self.__doc__, self.__module__ = real.__doc__, real.__module__

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if (view := current()) is None:
            return self.__wrapped__(*arguments, **options)
        return self._serve(view, self.__wrapped__, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._address,)


def _places() -> Iterator[tuple[Any, str, str, Callable[..., Any]]]:
    """Where each function is kept, its name there, its usual address, and what serves it."""
    yield builtins, "open", "io:open", filesystem.open_file
    yield io, "open", "io:open", filesystem.open_file
    for name, serve in filesystem.IN_OS.items():
        yield os, name, f"os:{name}", serve
        # `Path.glob` of Python 3.13 has its own references to these.
        for kind in vars(glob).values():
            if isinstance(kind, type) and getattr(kind, name, None) == getattr(os, name):
                yield kind, name, f"os:{name}", serve
    if os.name == "nt":
        # Elsewhere these call `os.stat`.
        for name in ("exists", "isfile", "lexists"):
            yield os.path, name, f"os.path:{name}", filesystem.exists


_lock = threading.Lock()
_holders = 0
_installed: list[tuple[Any, str, _Hook]] = []


def hold() -> None:
    """The hooks are in place from the first `hold` to the last `release`."""
    global _holders
    with _lock:
        _holders += 1
        if _holders == 1:
            for owner, name, address, serve in list(_places()):
                if not isinstance(real := getattr(owner, name), _Hook):
                    _installed.append((owner, name, _Hook(real, address, serve)))
                    setattr(owner, name, _installed[-1][2])


def hold_for_good() -> None:
    """It also reaches the modules that have copied a function, as `tarfile` does `open`."""
    hold()
    # Python's own modules in C have the real functions, and ours keep some of them to see the disk.
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in sys.builtin_module_names and name.partition(".")[0] != "weightpack"
    ]
    rebind([(hook.__wrapped__, hook) for _, _, hook in _installed], modules)


def release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        while _holders == 0 and _installed:
            owner, name, hook = _installed.pop()
            # Someone else may have put a function of their own over ours.
            if getattr(owner, name) is hook:
                setattr(owner, name, hook.__wrapped__)
