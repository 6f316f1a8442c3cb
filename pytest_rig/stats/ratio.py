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
_FOR_OUTLIERS = 0.2
"""The part of a look's chance that the trimmed mean gets."""
_NO_SPREAD = 1e-9
_TELLS_NOTHING = math.log(10)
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
    margin: float = 0.05
    max_pairs: int = 200
    family: int = 1
    """All the ratios that share the chance of a false loss. A pass needs each of them, and so shares nothing."""

    def room(self, higher_is_better: bool) -> float:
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
    own = _EACH_LOOK * min(1, 20 / pairs) if pairs > 2 else 0.0
    return own + ALPHA * 7 / (pairs + 5) * last


@lru_cache(maxsize=4096)
def _reach(pairs: int, last: bool, family: int = 1, cut: int = 0) -> float:
    """From the estimate to a bound, in standard deviations of one pair. `cut` pairs are trimmed from each end."""
    from scipy.special import stdtrit

    share = _FOR_OUTLIERS if cut else 1 - _FOR_OUTLIERS * bool(_trimmed(pairs))
    alpha, kept = share * look_alpha(pairs, last) / family, pairs - 2 * cut
    if kept < 2 or alpha <= 0:
        return math.inf
    return -float(stdtrit(kept - 1, alpha)) / math.sqrt(kept)


def _trimmed(pairs: int) -> int:
    return pairs // 5


def centre_and_spread(values: Sequence[float], cut: int = 0) -> tuple[float, float]:
    """The mean without `cut` values at each end, and the deviation that Tukey and McLaughlin's t takes for it."""
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    squares = math.dist(winsorised, [sum(winsorised) / len(values)] * len(values))
    return sum(kept) / len(kept), squares / math.sqrt(max(1, len(kept) - 1))


def variance_of_a_pair(logs: Sequence[float]) -> float:
    """Over the number of pairs, it is that of their mean, or of their trimmed mean where that is the steadier."""
    pairs = len(logs)
    return min(centre_and_spread(logs, cut)[1] ** 2 * pairs / (pairs - 2 * cut) for cut in (0, _trimmed(pairs)))


def judge_ratio(logs: Sequence[float], terms: Terms, *, higher_is_better: bool = True, last: bool = False) -> Ratio:
    """`logs` has the logarithm of each pair's ratio.

    `last` says that no pair will follow, for a reason other than the results (the time is up).
    """
    pairs, sign, room = len(logs), 1 if higher_is_better else -1, terms.room(higher_is_better)
    last = last or pairs >= terms.max_pairs
    if not all(map(math.isfinite, logs)):  # never dropped: the boot that measured nothing may be the regression
        return Ratio(Speed.INCONCLUSIVE, pairs, settled=True, reason="a boot measured no positive number")
    too_few = f"too few pairs of boots ({pairs}) to measure the noise"
    if not logs:
        return Ratio(Speed.INCONCLUSIVE, pairs, reason=too_few)

    estimates = {cut: centre_and_spread(logs, cut) for cut in (0, _trimmed(pairs))}
    if math.isinf(_reach(pairs, last)):
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(estimates[0][0]), reason=too_few)
    if not (usable := [cut for cut, (_, spread) in estimates.items() if spread >= _NO_SPREAD]):
        reason = "every pair gave the very same ratio, so the noise is unknown (a coarse clock, or reused samples?)"
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(estimates[0][0]), reason=reason)
    cut = min(usable, key=lambda cut: _reach(pairs, last, cut=cut) * estimates[cut][1])
    centre, spread = estimates[cut]
    gain = sign * centre
    least, most = gain - _reach(pairs, last, cut=cut) * spread, gain + _reach(pairs, last, terms.family, cut) * spread
    low, high = sorted((_exp(sign * least), _exp(sign * most)))
    figures = pairs, _exp(centre), low, high

    if least > 0 and most > room:
        return Ratio(Speed.FASTER, *figures, settled=True)
    if least > -room:  # a gain beyond the margin is worth the pairs that show it
        return Ratio(Speed.EQUIVALENT, *figures, settled=last or gain < room)
    if most < 0:  # a small loss must not fail just because its bound cleared 1 before the other cleared the margin
        may_prove_small = not last and _reach(terms.max_pairs, True) * spread < gain + room
        return Ratio(Speed.SLOWER, *figures, settled=not may_prove_small)
    if gain - least > _TELLS_NOTHING:
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(centre), reason=too_few)
    to_pass, to_fail = (gain + room) / spread, -gain / spread
    enough = min(pairs_to_reach(to_pass, pairs + 1), pairs_to_reach(to_fail, pairs + 1, terms.family))
    return Ratio(Speed.INCONCLUSIVE, *figures, more_boots=2 * (enough - pairs))


def pairs_to_reach(reach: float, least: int = 3, family: int = 1) -> int:
    """How many pairs bring a bound within `reach` standard deviations of the estimate."""
    counts = range(least, max(least, _MOST_PAIRS_FORECAST))
    return least + bisect_left(counts, True, key=lambda count: _reach(count, False, family) < reach)


def _exp(exponent: float) -> float:
    """Stays finite, as a record in JSON needs."""
    return math.exp(min(exponent, _LARGEST_EXPONENT))
