"""Is the candidate faster or slower than the baseline? A sequential paired t interval on log ratios.

Call `compare` after every pair of boots. All its intervals, over every look and metric, hold together with
probability 1 - ALPHA, so the loop may stop at any look. docs/statistics.md has the method and its error rates.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import TypeVar

from pytest_rig.outcomes import InputError

ALPHA = 0.009
"""The chance of any wrong interval: a little under the promised 1 in 100, as real noise is not quite normal."""
DEFAULT_MARGIN = 0.05
DEFAULT_MAX_PAIRS = 16

_NO_SPREAD = 1e-9
_MOST_PAIRS_FORECAST = 1 << 16
_LARGEST_EXPONENT = 700.0

_Variant = TypeVar("_Variant")


class Speed(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Samples:
    """One metric, one value a boot. `baseline[i]` and `candidate[i]` are pair i."""

    baseline: Sequence[float]
    candidate: Sequence[float]
    higher_is_better: bool = True


@dataclass(frozen=True)
class Ratio:
    """Candidate over baseline, whichever way is better. What the samples cannot give is None."""

    verdict: Speed
    pairs: int
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    settled: bool = False
    """More pairs are of no use to this metric."""
    more_boots: int | None = None
    """If inconclusive: about how many more boots, two a pair, would decide."""
    reason: str = ""
    """Why there is no interval."""

    def __str__(self) -> str:
        text = str(self.verdict)
        if self.low is not None:
            text += f": {self.ratio:.3f}x ({self.low:.3g} to {self.high:.3g}) from {self.pairs} pairs"
        if self.reason:
            text += f": {self.reason}"
        if self.more_boots:
            text += f"; about {self.more_boots} more boots would decide"
        return text


@dataclass(frozen=True)
class Comparison:
    ratios: dict[str, Ratio]
    stop: bool


def boot_order(pair: int, variants: Sequence[_Variant]) -> tuple[_Variant, ...]:
    """The order of the boots of pair `pair`, counted from 0: AB, BA, BA, AB and so on.

    Every second pair mirrors the one before, which cancels steady drift. Rotation gives each variant each place.
    """
    shift = pair // 2 % max(len(variants), 1)
    order = (*variants[shift:], *variants[:shift])
    return order[::-1] if pair % 2 else order


def compare(
    metrics: Mapping[str, Samples],
    *,
    margin: float = DEFAULT_MARGIN,
    max_pairs: int = DEFAULT_MAX_PAIRS,
    family: int | None = None,
    last: bool = False,
    stop_at_loss: bool = True,
) -> Comparison:
    """Judge the pairs so far, and say whether to stop.

    `family` counts all the ratios that share one false-alarm budget (metrics x candidates x cells); by default,
    those given here. `last` says that no pair will follow, for a reason other than the results (the time is up),
    so this look may spend what is left of that budget. With `stop_at_loss`, one settled loss ends the comparison.
    """
    family = len(metrics) if family is None else family
    pairs = max((min(len(each.baseline), len(each.candidate)) for each in metrics.values()), default=0)
    if not metrics:
        raise InputError("a comparison needs at least one metric")
    if not 0 < margin < 1:
        raise InputError(f"the margin is a share between 0 and 1, such as 0.05 for 5%, not {margin}")
    if max_pairs < 2:
        raise InputError(f"a comparison needs at least 2 pairs of boots, not {max_pairs}")
    if pairs > max_pairs:
        raise InputError(f"got {pairs} pairs of boots for a comparison of at most {max_pairs}")
    if family < len(metrics):
        raise InputError(f"{len(metrics)} metrics cannot be judged as a family of {family}")

    last = last or pairs == max_pairs
    ratios = {name: _judge(samples, margin, max_pairs, family, last) for name, samples in metrics.items()}
    lost = any(each.settled and each.verdict is Speed.SLOWER for each in ratios.values())
    return Comparison(ratios, stop=last or (stop_at_loss and lost) or all(each.settled for each in ratios.values()))


def look_alpha(pairs: int, last: bool = False) -> float:
    """The part of ALPHA that the look at this many pairs spends. The last look takes all that is left."""
    return ALPHA * ((1.0 if last else _spent(pairs)) - _spent(pairs - 1))


def _spent(pairs: int) -> float:
    """The share of ALPHA used up to here. It ignores the largest number of pairs, so any look can be the last.

    The fourth look gets what a gross loss needs to show at once. At 16 pairs most is left, which a 5% loss needs.
    """
    if pairs < 4:
        return 0.02 if pairs == 3 else 0.0
    return 0.20 + 0.36 * (pairs - 4) / (pairs + 8)


@lru_cache(maxsize=4096)
def _reach(pairs: int, last: bool, family: int) -> float:
    """Half the interval's width, in standard deviations of one pair."""
    from scipy.special import stdtrit

    alpha = look_alpha(pairs, last) / family
    if pairs < 2 or alpha <= 0:
        return math.inf
    return -float(stdtrit(pairs - 1, alpha / 2)) / math.sqrt(pairs)


def _judge(samples: Samples, margin: float, max_pairs: int, family: int, last: bool) -> Ratio:
    pairs = min(len(samples.baseline), len(samples.candidate))
    if flaw := _flaw(samples):
        return Ratio(Speed.INCONCLUSIVE, pairs, settled=True, reason=flaw)

    logs = [math.log(new) - math.log(old) for old, new in zip(samples.baseline, samples.candidate, strict=True)]
    mean = sum(logs) / max(pairs, 1)
    ratio = _exp(mean) if pairs else None
    if math.isinf(reach := _reach(pairs, last, family)):
        return Ratio(Speed.INCONCLUSIVE, pairs, ratio, reason=f"too few pairs of boots ({pairs}) to measure the noise")
    spread = math.dist(logs, [mean] * pairs) / math.sqrt(pairs - 1)
    if spread < _NO_SPREAD:
        reason = "every pair gave the very same ratio, so the noise is unknown (a coarse clock, or reused samples?)"
        return Ratio(Speed.INCONCLUSIVE, pairs, ratio, reason=reason)

    half = reach * spread
    low, high = _exp(mean - half), _exp(mean + half)
    room = min(mean - math.log1p(-margin), math.log1p(margin) - mean)  # to the nearer edge of the margin
    if half < room:
        return Ratio(Speed.EQUIVALENT, pairs, ratio, low, high, settled=True)
    if half < abs(mean):
        verdict = Speed.FASTER if (mean > 0) == samples.higher_is_better else Speed.SLOWER
        # A small change must not fail the gate just because its interval cleared 1 before it cleared the margin.
        may_prove_small = not last and _reach(max_pairs, True, family) * spread < room
        return Ratio(verdict, pairs, ratio, low, high, settled=not may_prove_small)
    more = _more_pairs(max(room, abs(mean)) / spread, pairs, pairs if last else max_pairs, family)
    return Ratio(Speed.INCONCLUSIVE, pairs, ratio, low, high, more_boots=2 * more)


def _flaw(samples: Samples) -> str:
    """Bad values are never dropped: the boot that measured nothing may be the regression."""
    if len(samples.baseline) != len(samples.candidate):
        return f"{len(samples.baseline)} baseline and {len(samples.candidate)} candidate boots do not pair up"
    for side, values in (("baseline", samples.baseline), ("candidate", samples.candidate)):
        for value in values:
            if not 0 < value < math.inf:
                return f"a boot of the {side} measured {value}, and a ratio needs positive numbers"
    return ""


def _more_pairs(reach: float, pairs: int, max_pairs: int, family: int) -> int:
    """How many more pairs narrow the interval to `reach`, if the ratio and the noise stay as they are."""
    totals = range(pairs + 1, _MOST_PAIRS_FORECAST)
    return 1 + bisect_left(totals, True, key=lambda total: _reach(total, total >= max_pairs, family) < reach)


def _exp(exponent: float) -> float:
    """Stays finite, as a record in JSON needs."""
    return math.exp(min(exponent, _LARGEST_EXPONENT))
