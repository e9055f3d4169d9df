"""The process's saves in the background. They run one at a time, in order, and the process waits for them
before it exits."""

import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..._core import warn

_lock = threading.Lock()
_last: Future[None] | None = None


def start(work: Callable[[], None], name: str) -> Future[None]:
    """A failure is the result's exception. It is a warning too, since no one may ask for the result."""
    global _last
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    with _lock:
        run = partial(_run, [work], name, _last, done)
        is_started = _started(run)
        _last = done
    if not is_started:
        run()
    return done


def _started(run: Callable[[], None]) -> bool:
    """Whether a thread that the process will wait for has taken the work."""
    # This is an `atexit` handler, and those run after that wait.
    if not threading.current_thread().is_alive():
        return False
    try:
        threading.Thread(target=run, name="weightpack", daemon=False).start()
    except RuntimeError:
        return False
    return True


def _run(work: list[Callable[[], None]], name: str, earlier: Future[None] | None, done: Future[None]) -> None:
    if earlier is not None:
        earlier.exception()
    try:
        # The work holds pinned memory, which must be free by the time that the next save asks for it.
        work.pop()()
    except BaseException as failure:
        _drop_frames(failure)
        try:
            warn(name, None, f"this save in the background has failed: {failure}")
        finally:
            done.set_exception(failure)
    else:
        done.set_result(None)


def _drop_frames(failure: BaseException) -> None:
    """They hold the copy of the state. Their text stays, as notes."""
    if (frames := failure.__traceback__) is not None:
        failure.__traceback__ = None
        failure.add_note("".join(["In the background:\n", *traceback.format_tb(frames)]).rstrip())
        for earlier in failure.__cause__, failure.__context__:
            if earlier is not None:
                _drop_frames(earlier)


def wait() -> None:
    if (last := _last) is not None:
        last.exception()


def _forget() -> None:
    """A forked child has none of its parent's threads."""
    global _last, _lock
    _last, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
