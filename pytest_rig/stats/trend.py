"""Steps and slow drift in one metric's history.

The history is cut into flat and sloping stretches. Each cut and each slope must explain more than noise could,
so noise alone leaves one flat stretch.

The fit is by least squares on the logarithms, or on the values if any is zero or negative. The price of a cut or a
slope comes from Student's t, and the noise from the differences between neighbouring runs. One or two odd runs in a row
are ignored, so a regression shows from its third run. `benchmarks/ab_simulation.py trends` gives the error rates.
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

_ALPHA = 0.005
"""The chance that noise alone shows a step; and again that it shows a drift."""
_SHORTEST_LEVEL = 3
_SHORTEST_SLOPE = 6
_OUTLIER_SIGMAS = 3.5
_JUMP_SIGMAS = 3.0
"""Where a slope begins or ends, a smaller jump is only a bend."""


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
    """The runs from `start` to `end`, with the fitted values at both."""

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
    in_logs = min(points.values()) > 0
    scale = max(map(abs, points.values()))
    scaled = {run: math.log(value) if in_logs else value / scale for run, value in points.items()}

    def unscaled(fitted: float) -> float:
        return math.exp(fitted) if in_logs else fitted * scale

    sigma = _noise(list(scaled.values()))
    stretches = _partition(_without_outliers(scaled, sigma), sigma)
    found = []
    for stretch in stretches:
        if stretch.sloping:
            found.append(Shift("drift", stretch.start, stretch.end, unscaled(stretch.first), unscaled(stretch.last)))
    for old, new in pairwise(stretches):
        is_a_bend = (old.sloping or new.sloping) and abs(new.first - old.last) < _JUMP_SIGMAS * sigma
        if not is_a_bend:
            found.append(Shift("step", old.end, new.start, unscaled(old.last), unscaled(new.first)))
    large = [shift for shift in found if abs(shift.after - shift.before) > min_change * abs(shift.before)]
    return sorted(large, key=lambda shift: shift.start)


def _noise(values: list[float]) -> float:
    """One run's standard deviation, from neighbours' differences less the largest fifth (steps and outliers)."""
    squares = sorted((new - old) ** 2 for old, new in pairwise(values))
    kept_variance = 0.4377  # of a standard normal variable without its largest fifth
    return max(math.sqrt(fmean(squares[: math.ceil(0.8 * len(squares))]) / kept_variance / 2), 1e-4)


def _without_outliers(points: dict[int, float], sigma: float) -> dict[int, float]:
    """The points that lie near the median of the five around them. That ignores two odd runs, yet follows a step."""
    values = list(points.values())
    kept = {}
    for place, (run, value) in enumerate(points.items()):
        start = min(max(place - 2, 0), len(values) - 5)
        if abs(value - median(values[start : start + 5])) <= _OUTLIER_SIGMAS * sigma:
            kept[run] = value
    return kept


def _partition(points: dict[int, float], sigma: float) -> list[_Stretch]:
    """Cuts the points, given by run, into the flat and sloping stretches that fit them best."""
    if len(points) < 2 * _SHORTEST_LEVEL:
        return []
    runs = list(points)
    values = list(points.values())
    last_stretches = _best_last_stretches(runs, values, sigma)

    stretches: list[_Stretch] = []
    end = len(points)
    while end:
        start, is_sloping = last_stretches[end]
        if is_sloping:
            stretches = _slope_or_step(runs[start:end], values[start:end], sigma) + stretches
        else:
            stretches = [_flat(runs[start:end], values[start:end]), *stretches]
        end = start
    return stretches


def _best_last_stretches(runs: list[int], values: list[float], sigma: float) -> dict[int, tuple[int, bool]]:
    """For each number of first points: where the last stretch of their best partition starts, and whether it slopes.

    The best has the least squared error plus a price for each cut and each slope. This is dynamic programming.
    """
    import numpy as np
    from scipy.special import stdtrit

    count = len(values)
    freedom = 0.4 * (count - 1)  # about what the trimmed estimate of sigma is worth
    cut_price = float(stdtrit(freedom, _ALPHA / count / 2)) ** 2
    slope_price = float(stdtrit(freedom, _ALPHA / 2)) ** 2

    x = np.array(runs, dtype=float)
    y = (np.array(values) - values[0]) / sigma
    # Running sums from zero, so that the sums over any stretch are a difference of two columns.
    sums = np.pad(np.cumsum([np.ones(count), x, y, x * x, x * y, y * y], axis=1), ((0, 0), (1, 0)))
    least_cost = np.full(count + 1, np.inf)
    least_cost[0] = 0
    last_stretches = {}
    for end in range(_SHORTEST_LEVEL, count + 1):
        # Each array has an entry for each place at which the last stretch could start.
        starts = end - _SHORTEST_LEVEL + 1
        n, sum_x, sum_y, sum_xx, sum_xy, sum_yy = sums[:, [end]] - sums[:, :starts]
        error_if_flat = sum_yy - sum_y * sum_y / n
        explained_by_slope = (sum_xy - sum_x * sum_y / n) ** 2 / (sum_xx - sum_x * sum_x / n)
        gain_of_slope = np.where(n >= _SHORTEST_SLOPE, explained_by_slope - slope_price, 0)
        costs = least_cost[:starts] + cut_price + error_if_flat - np.maximum(gain_of_slope, 0)
        start = int(costs.argmin())
        least_cost[end] = costs[start]
        last_stretches[end] = (start, bool(gain_of_slope[start] > 0))
    return last_stretches


def _flat(runs: list[int], values: list[float]) -> _Stretch:
    return _Stretch(runs[0], runs[-1], fmean(values), fmean(values), sloping=False)


def _slope_or_step(runs: list[int], values: list[float], sigma: float) -> list[_Stretch]:
    """One sloping stretch, or two flat ones if a step fits these points clearly better.

    A slope has a lower price than a cut, so a modest step first shows as a slope.
    """
    slope, intercept = linear_regression(runs, values)
    middle = fmean(runs)
    explained_by_slope = slope**2 * sum((run - middle) ** 2 for run in runs)

    count = len(values)
    mean = fmean(values)
    excess_before = [0.0, *accumulate(value - mean for value in values)]
    steps = []
    for cut in range(_SHORTEST_LEVEL, count - _SHORTEST_LEVEL + 1):
        steps.append((excess_before[cut] ** 2 * count / (cut * (count - cut)), cut))
    explained_by_step, cut = max(steps)

    if explained_by_step > explained_by_slope + sigma**2:
        return [_flat(runs[:cut], values[:cut]), _flat(runs[cut:], values[cut:])]
    return [_Stretch(runs[0], runs[-1], intercept + slope * runs[0], intercept + slope * runs[-1], sloping=True)]
