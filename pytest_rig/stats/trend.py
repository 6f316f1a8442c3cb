"""Steps and slow drift in one metric's history.

The history is cut into flat and sloping stretches. Each cut and each slope must explain more than noise could,
so noise alone leaves one flat stretch. docs/statistics.md has the method and its error rates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, linear_regression, median
from typing import Literal

from pytest_rig.core.outcomes import InputError

MIN_RUNS = 8
"""A shorter history says too little about its own noise, and is never flagged."""

_ALPHA = 0.005  # for steps, and again for drift
_SHORTEST_LEVEL = 3
_SHORTEST_SLOPE = 6
_OUTLIER_SIGMAS = 3.5
_JUMP_SIGMAS = 3.0


@dataclass(frozen=True)
class Shift:
    """The level went from `before` to `after` between the values at indexes `start` and `end`.

    For a step these are the last run at the old level and the first at the new one.
    """

    kind: Literal["step", "drift"]
    start: int
    end: int
    before: float
    after: float

    @property
    def change(self) -> float | None:
        """As a share of the old level, unless that was zero."""
        return (self.after - self.before) / abs(self.before) if self.before else None

    def __str__(self) -> str:
        size = "" if self.change is None else f" of {self.change:+.1%}"
        where = f"at run {self.end + 1}" if self.kind == "step" else f"over runs {self.start + 1} to {self.end + 1}"
        return f"{self.kind}{size} {where} ({self.before:.4g} to {self.after:.4g})"


@dataclass(frozen=True)
class _Stretch:
    start: int
    end: int
    first: float
    last: float
    sloping: bool


def shifts(values: Sequence[float | None], *, min_change: float = 0.02) -> list[Shift]:
    """The steps and drifts of at least `min_change` in values given oldest first. None and NaN are gaps."""
    if not min_change >= 0:
        raise InputError(f"the smallest change to flag is a share such as 0.02 for 2%, not {min_change}")
    points = {run: float(value) for run, value in enumerate(values) if value is not None and math.isfinite(value)}
    if len(points) < MIN_RUNS or len(set(points.values())) == 1:
        return []
    # Noise in a speed is proportional to it. Counts that touch zero have no logarithm, and are only scaled.
    relative = min(points.values()) > 0
    scale = max(map(abs, points.values()))
    points = {run: math.log(value) if relative else value / scale for run, value in points.items()}

    def level(fitted: float) -> float:
        return math.exp(fitted) if relative else fitted * scale

    sigma = _noise(list(points.values()))
    stretches = _partition(_without_outliers(points, sigma), sigma)
    found = [Shift("drift", s.start, s.end, level(s.first), level(s.last)) for s in stretches if s.sloping]
    for old, new in pairwise(stretches):
        bend = (old.sloping or new.sloping) and abs(new.first - old.last) < _JUMP_SIGMAS * sigma
        if not bend:
            found.append(Shift("step", old.end, new.start, level(old.last), level(new.first)))
    large = [shift for shift in found if abs(shift.after - shift.before) > min_change * abs(shift.before)]
    return sorted(large, key=lambda shift: shift.start)


def _noise(values: list[float]) -> float:
    """One run's standard deviation, from neighbours' differences less the largest fifth (steps and outliers)."""
    squares = sorted((new - old) ** 2 for old, new in pairwise(values))
    kept_variance = 0.4377  # of a standard normal variable without its largest fifth
    return max(math.sqrt(fmean(squares[: math.ceil(0.8 * len(squares))]) / kept_variance / 2), 1e-4)


def _without_outliers(points: dict[int, float], sigma: float) -> dict[int, float]:
    """A median of five ignores one or two odd runs, yet follows a step."""
    values = list(points.values())
    kept = {}
    for place, (run, value) in enumerate(points.items()):
        start = min(max(place - 2, 0), len(values) - 5)
        if abs(value - median(values[start : start + 5])) <= _OUTLIER_SIGMAS * sigma:
            kept[run] = value
    return kept


def _partition(points: dict[int, float], sigma: float) -> list[_Stretch]:
    """The stretches with the least squared error plus a price for each cut and slope, by dynamic programming."""
    import numpy as np
    from scipy.special import stdtrit

    count = len(points)
    if count < 2 * _SHORTEST_LEVEL:
        return []
    freedom = 0.4 * (count - 1)  # about what the trimmed estimate of sigma is worth
    cut_price = float(stdtrit(freedom, _ALPHA / count / 2)) ** 2
    slope_price = float(stdtrit(freedom, _ALPHA / 2)) ** 2

    runs, values = list(points), list(points.values())
    x, y = np.array(runs, dtype=float), (np.array(values) - values[0]) / sigma
    sums = np.pad(np.cumsum([np.ones(count), x, y, x * x, x * y, y * y], axis=1), ((0, 0), (1, 0)))
    cost = np.full(count + 1, np.inf)
    cost[0] = 0
    final: dict[int, tuple[int, bool]] = {}  # for the first `end` points: where their last stretch starts; its kind
    for end in range(_SHORTEST_LEVEL, count + 1):
        n, sx, sy, sxx, sxy, syy = sums[:, [end]] - sums[:, : end - _SHORTEST_LEVEL + 1]
        gain = np.where(n >= _SHORTEST_SLOPE, (sxy - sx * sy / n) ** 2 / (sxx - sx * sx / n) - slope_price, 0)
        totals = cost[: len(n)] + cut_price + syy - sy * sy / n - np.maximum(gain, 0)
        start = int(totals.argmin())
        cost[end], final[end] = totals[start], (start, bool(gain[start] > 0))

    stretches: list[_Stretch] = []
    end = count
    while end:
        start, sloping = final[end]
        part = runs[start:end], values[start:end]
        stretches[:0] = _slope_or_step(*part, sigma) if sloping else [_flat(*part)]
        end = start
    return stretches


def _flat(runs: list[int], values: list[float]) -> _Stretch:
    return _Stretch(runs[0], runs[-1], fmean(values), fmean(values), sloping=False)


def _slope_or_step(runs: list[int], values: list[float], sigma: float) -> list[_Stretch]:
    """A slope costs less than a cut, so a modest step first shows as one. Name it by what fits better."""
    count, mean, middle = len(values), fmean(values), fmean(runs)
    slope, intercept = linear_regression(runs, values)
    by_slope = slope**2 * sum((run - middle) ** 2 for run in runs)
    excess = [0.0, *accumulate(value - mean for value in values)]
    cuts = range(_SHORTEST_LEVEL, count - _SHORTEST_LEVEL + 1)
    by_step, cut = max((excess[cut] ** 2 * count / (cut * (count - cut)), cut) for cut in cuts)
    if by_step > by_slope + sigma**2:
        return [_flat(runs[:cut], values[:cut]), _flat(runs[cut:], values[cut:])]
    return [_Stretch(runs[0], runs[-1], intercept + slope * runs[0], intercept + slope * runs[-1], sloping=True)]
