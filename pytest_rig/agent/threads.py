"""Work on other threads. All are daemons, so that neither Ctrl-C nor a stuck driver holds up an exit."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[..., object], *args: object) -> threading.Thread:
    """Call a function on a new thread, and return the thread."""
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def future_of(function: Callable[..., T], *args: object) -> Future[T]:
    """Call a function on a new thread, and return a future that gets its result or its exception."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    in_background(run)
    return future


def is_done_within(seconds: float, future: Future[T]) -> bool:
    """Wait up to `seconds` for a future, and tell whether it is done."""
    return bool(concurrent.futures.wait([future], seconds).done)


def within(seconds: float, function: Callable[[], T]) -> T:
    """Return a function's result, or raise TimeoutError and leave it running. A call into a driver may never return."""
    future = future_of(function)
    if not is_done_within(seconds, future):
        raise TimeoutError(f"no answer for {seconds:g} s")
    return future.result()


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call a function for every item at once, and return the results in order.

    If calls fail, the first item's failure is raised, but only after all calls have ended.
    """
    futures = [future_of(function, item) for item in list(items)]
    concurrent.futures.wait(futures)
    return [future.result() for future in futures]


def wait_until(condition: Callable[[], object], seconds: float, step: float = 0.02) -> bool:
    """Test a condition every `step` seconds, at least once. Returns whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(step)
    return True
