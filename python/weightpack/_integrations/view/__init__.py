"""Showing other libraries a packed folder as it was before packing, and serving the files that they open.

Each library has its own rules for which files are the model, and they change. None of them is copied here.
Python's file functions, and the few native openers that bypass them, answer for the original files instead,
and so does the Hub's client. The hooks act only where a `View` is current: in one thread during `showing`, or
in the whole process after `show_everywhere`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._core import Checkpoint, redirects
from .. import hooks
from . import changes, filesystem, hub, onnxruntime, openers, pickles, standing_in, state
from .mirrors import is_in_store, mirror_of
from .openers import Opened, keep_serving, reading_with
from .state import View, current, hidden

__all__ = [
    "Opened",
    "View",
    "as_one_load",
    "current",
    "hidden",
    "is_in_store",
    "keep_serving",
    "mirror_of",
    "reading_with",
    "show_everywhere",
    "showing",
]

_lock = threading.Lock()
_hook_libraries = hooks.once(filesystem.HOOKS | openers.HOOKS | pickles.HOOKS | onnxruntime.HOOKS | hub.HOOKS)


def show_everywhere() -> None:
    """Every thread sees packed folders as they were, for as long as the process runs."""
    _hook_libraries()
    with _lock:
        if state.everywhere is None:
            standing_in.hold_for_good()
            redirects.to_load, redirects.to_save = openers.stored_file, changes.saving
            state.everywhere = View(is_one_load=False)


@contextmanager
def showing(base: Checkpoint | None = None) -> Iterator[View]:
    """This thread sees packed folders as they were, for the load of one model.

    The block fails if a folder that gave weights has changed meanwhile, or if a file could not be served,
    even where the library has caught that error and carried on without the file.
    """
    _hook_libraries()
    outer = current()
    view = View(is_one_load=True, base=outer.base if base is None and outer else base)
    standing_in.hold()
    token = state.in_this_thread.set(view)
    try:
        yield view
    except Exception:
        # That error says more than what the library made of it.
        view.raise_first_failure()
        raise
    else:
        view.raise_first_failure()
        view.check_unchanged()
    finally:
        state.in_this_thread.reset(token)
        standing_in.release()


def as_one_load(real: Any) -> Any:
    """Wraps a library's function that loads a whole model, to give it the checks of `showing`."""

    def load(*arguments: Any, **options: Any) -> Any:
        view = current()
        if view is None or view.is_one_load:
            return real(*arguments, **options)
        with showing():
            return real(*arguments, **options)

    return load
