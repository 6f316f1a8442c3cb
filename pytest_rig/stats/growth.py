"""Does something grow with every request, or has it only filled up?

The readings after the warm-up are cut into six blocks. The five steps between the blocks' medians give the rate and its
Student's t interval. A leak keeps its pace, while a pool that fills takes ever smaller steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

WARM_UP = 1 / 3
"""The share of the requests that is left out. It grows with the run, so that in time every early step falls in it."""
_BLOCKS = 6
_STUDENTS_T = 3.747
"""At 99% on one side, for the five steps between the blocks."""


@dataclass(frozen=True)
class Growth:
    """A gain for each request, with its interval."""

    rate: float
    low: float
    high: float
    levels_off: bool
    """The last steps are clearly smaller than the first, as when a pool fills."""


def growth(requests: Sequence[int], values: Sequence[float]) -> Growth | None:
    """How `values` grow with the `requests` at which they were read, after the warm-up. None for too few readings.

    Readings are not independent. So they are cut into blocks, and the samples are the steps between their medians.
    """
    total = max(requests, default=0)
    if not total:
        return None
    blocks: list[list[tuple[int, float]]] = [[] for _ in range(_BLOCKS)]
    for count, value in zip(requests, values, strict=True):
        progress = (count / total - WARM_UP) / (1 - WARM_UP)
        if progress >= 0:
            blocks[min(int(progress * _BLOCKS), _BLOCKS - 1)].append((count, value))
    if not all(blocks):
        return None

    centres = []
    for block in blocks:
        centres.append((median(count for count, _ in block), median(value for _, value in block)))
    steps = []
    for (start, before), (end, after) in itertools.pairwise(centres):
        steps.append((after - before) / (end - start))
    rate = fmean(steps)
    half_width = _STUDENTS_T * stdev(steps) / math.sqrt(len(steps))
    levels_off = fmean(steps[-2:]) < 0.7 * fmean(steps[:2])
    return Growth(rate, rate - half_width, rate + half_width, levels_off)
