"""Which cores a process's threads may run on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator


def _threads(pids: Iterable[int]) -> Iterator[int]:
    """Yield the id of every thread of these processes."""
    for pid in pids:
        with contextlib.suppress(OSError):
            yield from map(int, os.listdir(f"/proc/{pid}/task"))


def pin(pids: Iterable[int]) -> dict[int, set[int]]:
    """Pin each thread of these processes to the last of its own cores. Returns the cores that each had before."""
    before = {}
    for thread in _threads(pids):
        with contextlib.suppress(OSError):
            before[thread] = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, {max(before[thread])})
    return before


def restore(pids: Iterable[int], before: dict[int, set[int]]) -> None:
    """Give each thread the cores that `pin` returned. A thread that began since gets those of its process."""
    for pid in pids:
        for thread in _threads([pid]):
            cores = before.get(thread) or before.get(pid)
            if cores:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, cores)
