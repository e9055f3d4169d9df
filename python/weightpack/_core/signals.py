"""Making Ctrl-C wait for work that must not stop half-way."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = signal.valid_signals()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers, any of which may raise, run once the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        # They interrupt no other thread.
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}

    def deliver(number: signal.Signals) -> None:
        if number in arrived:
            handlers[number](number, arrived[number])

    # The stack runs every callback, last first, even if one raises.
    with ExitStack() as stack:
        for number in handlers:
            stack.callback(deliver, number)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, arrived.__setitem__)
        yield
