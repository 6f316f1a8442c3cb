"""The host's memory. Of the cards, only NVIDIA's are read on Windows.

Commit charge includes what the driver backs of a card's memory. A page file that Windows may enlarge counts at its
present size, so the floor can trip while memory is free. A model's mapped pages count as available, even with
`--mlock`.
"""

from __future__ import annotations

import contextlib
import struct

from ..wire import Json
from . import api
from .jobs import Job

RUNNING_JOBS: set[Job] = set()
"""The job of each of our children, for as long as it runs."""
_STATUS = "2I7Q"
"""MEMORYSTATUSEX."""


def _mapped_by_us() -> int:
    """Return the most bytes of files that any one of our processes has in memory. Several may map the same file."""
    mapped = 0
    for job in list(RUNNING_JOBS):
        with contextlib.suppress(OSError):
            for task in job.members():
                mapped = max(mapped, task.memory()["mapped"])
    return mapped


class HostMemory:
    """The sensor of the host's own memory."""

    def read(self) -> tuple[int, int]:
        """Return free and total bytes. Free is the lesser of what is available and what can still be committed.

        Windows counts the pages of a mapped model as in use, but drops them when memory is short, as Linux does.
        """
        status = api.packed(_STATUS, struct.calcsize(_STATUS))
        api.GlobalMemoryStatusEx(status)
        total, available, _, can_commit = struct.unpack(_STATUS, status)[2:6]
        return min(total, available + _mapped_by_us(), can_commit), total

    def details(self) -> Json:
        return {}


class AmdMemory(HostMemory):
    def __init__(self, folder: str) -> None:
        raise OSError("AMD's cards are read only on Linux")


def amd_gpus() -> list[Json]:
    return []
