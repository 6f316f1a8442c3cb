"""Which cores a process's threads may run on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator


def _threads(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        with contextlib.suppress(OSError):
            yield from map(int, os.listdir(f"/proc/{pid}/task"))


def narrow(pids: Iterable[int]) -> dict[int, set[int]]:
    """Holds each thread to the last of its own cores. Returns what each had."""
    before = {}
    for thread in _threads(pids):
        with contextlib.suppress(OSError):
            before[thread] = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, {max(before[thread])})
    return before


def widen(pids: Iterable[int], before: dict[int, set[int]]) -> None:
    """A thread that began in between gets the cores of its process."""
    for pid in pids:
        for thread in _threads([pid]):
            if cores := before.get(thread) or before.get(pid):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, cores)
