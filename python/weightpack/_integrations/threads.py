"""Running jobs side by side. An executor would not do, since it takes no work once the main thread has ended,
and a save in the background must finish then too."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(jobs: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """After a failure no more jobs start. None is still running when this returns or raises."""
    waiting = deque(enumerate(jobs))
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                number, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = job()
            except BaseException as failure:
                failures.append(failure)

    helpers = []
    for _ in range(min(threads, len(jobs)) - 1):
        helper = threading.Thread(target=work, name="weightpack")
        try:
            helper.start()
        except RuntimeError:
            # The system has no more threads, or this is an early Python 3.12 that is exiting.
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as interruption:
                failures.append(interruption)
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(jobs))]
