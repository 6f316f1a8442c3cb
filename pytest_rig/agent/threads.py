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
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def future_of(function: Callable[..., T], *args: object) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    in_background(run)
    return future


def is_done_within(seconds: float, future: Future[T]) -> bool:
    return bool(concurrent.futures.wait([future], seconds).done)


def within(seconds: float, function: Callable[[], T]) -> T:
    """For calls into a driver, which may never return."""
    if not is_done_within(seconds, future := future_of(function)):
        raise TimeoutError(f"no answer for {seconds:g} s")
    return future.result()


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Waits for all, then raises the first failure."""
    futures = [future_of(function, item) for item in list(items)]
    concurrent.futures.wait(futures)
    return [future.result() for future in futures]


def wait_until(condition: Callable[[], object], seconds: float, step: float = 0.02) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(step)
    return True
