"""Does something grow with every request, or has it only filled up? docs/soak.md has the method."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

WARM_UP = 1 / 3
"""The share of the requests that is left out. It grows with the run, so that in time every early step falls in it."""
_BLOCKS = 6
_REACH = 3.747
"""Student's t at 99%, for the five steps between the blocks."""


@dataclass(frozen=True)
class Growth:
    """By request."""

    rate: float
    low: float
    high: float
    levels_off: bool


def growth(requests: Sequence[int], values: Sequence[float]) -> Growth | None:
    """None for too few readings. The steps between blocks are the samples, as readings are not independent."""
    last = max(requests, default=0)
    blocks: list[list[tuple[int, float]]] = [[] for _ in range(_BLOCKS)]
    for count, value in zip(requests, values, strict=True):
        if last and (place := (count / last - WARM_UP) / (1 - WARM_UP)) >= 0:
            blocks[min(int(place * _BLOCKS), _BLOCKS - 1)].append((count, value))
    if not all(blocks):
        return None
    centres = [[median(column) for column in zip(*block, strict=True)] for block in blocks]
    steps = [(after - before) / (end - start) for (start, before), (end, after) in itertools.pairwise(centres)]
    rate, reach = fmean(steps), _REACH * stdev(steps) / math.sqrt(len(steps))
    return Growth(rate, rate - reach, rate + reach, levels_off=fmean(steps[-2:]) < 0.7 * fmean(steps[:2]))
