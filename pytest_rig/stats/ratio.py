"""Is the candidate slower than the baseline by the margin? Sequential bounds on the log ratios of pairs of boots.

Call `judge_ratio` after every pair. Each bound holds over all looks together with probability 1 - ALPHA, so the loop
may stop at any look. docs/statistics.md has the method.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import TypeVar

ALPHA = 0.008
"""The chance of a false pass, and that of a false loss: a little under 1 in 100, as real noise is not quite normal."""
_EACH_LOOK = 0.00075
"""The chance of an error at each of the first looks."""
_FOR_OUTLIERS = 0.2
"""The part of a look's chance that the trimmed mean gets."""
_NO_SPREAD = 1e-9
_TELLS_NOTHING = math.log(10)
"""A bound that lies this far from the estimate is not worth showing."""
_MOST_PAIRS_FORECAST = 1 << 12
_LARGEST_EXPONENT = 700.0

_Variant = TypeVar("_Variant")


class Speed(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Terms:
    """The rules of a comparison, which are fixed before its first pair."""

    margin: float = 0.05
    """A loss that is shown to be smaller than this share passes."""
    max_pairs: int = 200
    family: int = 1
    """How many ratios share the chance of a false loss. A pass needs each of them, and so shares nothing."""

    def log_margin(self, higher_is_better: bool) -> float:
        """The margin, as a loss in the logarithm."""
        return -math.log1p(-self.margin) if higher_is_better else math.log1p(self.margin)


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


def boot_order(pair: int, variants: Sequence[_Variant]) -> tuple[_Variant, ...]:
    """The order of the boots of pair `pair`, counted from 0: AB, BA, BA, AB and so on.

    Every second pair mirrors the one before, which cancels steady drift. Rotation gives each variant each place.
    """
    shift = pair // 2 % max(len(variants), 1)
    order = (*variants[shift:], *variants[:shift])
    return order[::-1] if pair % 2 else order


def look_alpha(pairs: int, last: bool = False) -> float:
    """The chance that the look at this many pairs errs. The last look also gets what the others have left of ALPHA.

    Looks share most of their pairs, and so most of their errors. By simulation, those up to n pairs together err in
    about ALPHA x (n - 2) / (n + 5) of runs, which holds for any normal noise, as t does not depend on its size.
    """
    alpha = _EACH_LOOK * min(1, 20 / pairs) if pairs > 2 else 0.0
    if last:
        alpha += ALPHA * 7 / (pairs + 5)
    return alpha


@lru_cache(maxsize=4096)
def _half_width(pairs: int, last: bool, family: int = 1, cut: int = 0) -> float:
    """The distance from the estimate to a bound, in standard deviations of one pair. Infinite if there is no bound.

    `cut` pairs are trimmed from each end. The look's chance is shared between the mean and the trimmed mean.
    """
    from scipy.special import stdtrit

    if cut:
        share = _FOR_OUTLIERS
    elif _pairs_to_trim(pairs):
        share = 1 - _FOR_OUTLIERS
    else:
        share = 1
    alpha = share * look_alpha(pairs, last) / family
    kept = pairs - 2 * cut
    if kept < 2 or alpha <= 0:
        return math.inf
    return -float(stdtrit(kept - 1, alpha)) / math.sqrt(kept)


def _pairs_to_trim(pairs: int) -> int:
    """How many the trimmed mean leaves out at each end."""
    return pairs // 5


def centre_and_spread(values: Sequence[float], cut: int = 0) -> tuple[float, float]:
    """The mean without `cut` values at each end, and the deviation that Tukey and McLaughlin's t takes for it."""
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    winsorised_mean = sum(winsorised) / len(values)
    root_of_squares = math.hypot(*(value - winsorised_mean for value in winsorised))
    return sum(kept) / len(kept), root_of_squares / math.sqrt(max(1, len(kept) - 1))


def variance_of_mean(values: Sequence[float], cut: int) -> float:
    """A variance that, divided by the number of values, is that of their mean without `cut` at each end."""
    _, spread = centre_and_spread(values, cut)
    return spread**2 * len(values) / (len(values) - 2 * cut)


def variance_of_a_pair(logs: Sequence[float]) -> float:
    """`variance_of_mean` for the mean of these pairs, or for their trimmed mean where that is the steadier."""
    return min(variance_of_mean(logs, 0), variance_of_mean(logs, _pairs_to_trim(len(logs))))


def judge_ratio(logs: Sequence[float], terms: Terms, *, higher_is_better: bool = True, last: bool = False) -> Ratio:
    """The verdict and the interval after the pairs so far. `logs` has the logarithm of each pair's ratio.

    `last` says that no pair will follow, for a reason other than the results (the time is up).
    """
    pairs = len(logs)
    last = last or pairs >= terms.max_pairs
    if not all(map(math.isfinite, logs)):  # never dropped: the boot that measured nothing may be the regression
        return Ratio(Speed.INCONCLUSIVE, pairs, settled=True, reason="a boot measured no positive number")
    too_few = f"too few pairs of boots ({pairs}) to measure the noise"
    if not logs:
        return Ratio(Speed.INCONCLUSIVE, pairs, reason=too_few)
    mean = sum(logs) / pairs
    if math.isinf(_half_width(pairs, last)):
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(mean), reason=too_few)
    cut = _best_cut(logs, last)
    if cut is None:
        reason = "every pair gave the very same ratio, so the noise is unknown (a coarse clock, or reused samples?)"
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(mean), reason=reason)

    # From here on a gain is positive and a loss negative, whichever way the metric is better.
    centre, spread = centre_and_spread(logs, cut)
    sign = 1 if higher_is_better else -1
    margin = terms.log_margin(higher_is_better)
    gain = sign * centre
    least_gain = gain - _half_width(pairs, last, cut=cut) * spread
    most_gain = gain + _half_width(pairs, last, terms.family, cut) * spread
    ratio = _exp(centre)
    low, high = sorted((_exp(sign * least_gain), _exp(sign * most_gain)))

    if least_gain > 0 and most_gain > margin:
        return Ratio(Speed.FASTER, pairs, ratio, low, high, settled=True)
    if least_gain > -margin:  # it passes, but an estimated gain beyond the margin is worth the pairs that show it
        return Ratio(Speed.EQUIVALENT, pairs, ratio, low, high, settled=last or gain < margin)
    if most_gain < 0:  # a small loss must not fail just because one bound cleared 1 before the other cleared the margin
        may_prove_small = not last and _half_width(terms.max_pairs, True) * spread < gain + margin
        return Ratio(Speed.SLOWER, pairs, ratio, low, high, settled=not may_prove_small)
    if gain - least_gain > _TELLS_NOTHING:
        return Ratio(Speed.INCONCLUSIVE, pairs, ratio, reason=too_few)
    pairs_to_pass = pairs_needed((gain + margin) / spread, pairs + 1)
    pairs_to_fail = pairs_needed(-gain / spread, pairs + 1, terms.family)
    more_pairs = min(pairs_to_pass, pairs_to_fail) - pairs
    return Ratio(Speed.INCONCLUSIVE, pairs, ratio, low, high, more_boots=2 * more_pairs)


def _best_cut(logs: Sequence[float], last: bool) -> int | None:
    """How many pairs to trim at each end: none or a fifth, whichever narrows the interval. None if they do not vary."""
    widths = {}
    for cut in (0, _pairs_to_trim(len(logs))):
        _, spread = centre_and_spread(logs, cut)
        if spread >= _NO_SPREAD:
            widths[cut] = _half_width(len(logs), last, cut=cut) * spread
    return min(widths, key=lambda cut: widths[cut], default=None)


def pairs_needed(half_width: float, least: int = 3, family: int = 1) -> int:
    """How many pairs, and at least `least`, bring a bound within so many standard deviations of the estimate."""
    counts = range(least, max(least, _MOST_PAIRS_FORECAST))
    return least + bisect_left(counts, True, key=lambda count: _half_width(count, False, family) < half_width)


def _exp(exponent: float) -> float:
    """`math.exp`, but it stays finite, as a record in JSON needs."""
    return math.exp(min(exponent, _LARGEST_EXPONENT))
