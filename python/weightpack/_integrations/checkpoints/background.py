"""The process's saves in the background. They run one at a time, in order, and the process waits for them
before it exits."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..._core import warn

_lock = threading.Lock()
_last: Future[None] | None = None


def start(work: Callable[[], None], name: str) -> Future[None]:
    """A failure is the result's exception. It is a warning too, since no one may ask for the result."""
    global _last
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    with _lock:
        earlier, _last = _last, done
        threading.Thread(
            target=_run, args=([work], name, earlier, done), name="weightpack", daemon=False
        ).start()
    return done


def _run(work: list[Callable[[], None]], name: str, earlier: Future[None] | None, done: Future[None]) -> None:
    if earlier is not None:
        earlier.exception()
    try:
        # The work holds pinned memory, which must be free by the time that the next save asks for it.
        work.pop()()
    except BaseException as failure:
        try:
            warn(name, None, f"this save in the background has failed: {failure}")
        finally:
            done.set_exception(failure)
    else:
        done.set_result(None)


def wait() -> None:
    if (last := _last) is not None:
        last.exception()


def _forget() -> None:
    """A forked child has none of its parent's threads."""
    global _last, _lock
    _last, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
