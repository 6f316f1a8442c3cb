"""Is the candidate slower than the baseline by the margin? Sequential bounds on the log ratios of pairs of boots.

Call `judge_ratio` after every pair. Each bound holds over all looks together with probability 1 - ALPHA, so the loop
may stop at any look.

Only pairs count as samples, since every boot has a bias of its own. The first of these verdicts that fits is given:

    faster         the worse bound is beyond 1, and the better one beyond the margin
    equivalent     the worse bound is within the margin
    slower         even the better bound shows a loss
    inconclusive   none of those

So a pass proves that any loss is smaller than the margin. `slower` proves that there is a loss, which may exceed the
margin. `Terms.tolerated` changes that for a release. The forecast of further boots assumes that the ratio and the noise
stay as measured.

The bounds are one-sided Student's t bounds. From five pairs on, the mean is also taken without the highest and the
lowest fifth (Tukey and McLaughlin's t), and the narrower interval is used, so that one bad boot does not cost the
verdict. The first look is at the third pair, and four pairs are the practical least. The error rate does not cover
running a comparison again until it passes.

A release often has only two boots a side. `_bounds_of_few_boots` then helps out, and it assumes three things:

- Boots differ about as much as their requests suggest. A boot's standard deviation is taken as half that of a request,
  combined with `_LEAST_BOOT_NOISE`. A noisy host shows in its requests, and gets wide intervals. Boots that differ by
  5% or more although their requests are steady can agree by chance, and the verdict is then wrong in up to 2 or 3 runs
  of 100.
- Both builds are about equally noisy, and nothing slows just the two middle boots. Steady drift cancels.
- A boot gains no more by luck than `Terms.luck`. With the luck of a CPU, two pairs cannot decide a loss between about
  3% and 13%.

tests/integration/stats/test_error_rates.py and benchmarks/ab_simulation.py show the error rates by simulation.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from statistics import variance
from typing import TypeVar

ALPHA = 0.008
"""The chance of a false pass, and that of a false loss: a little under 1 in 100, as real noise is not quite normal."""
_EACH_LOOK = 0.00075
"""The chance of an error at each of the first looks."""
_FOR_OUTLIERS = 0.2
"""The part of a look's chance that the trimmed mean gets."""
_FEW_PAIRS = 5
"""Up to so many pairs say too little of their own spread. `_bounds_of_few_boots` says what helps them out."""
_LAST_LOOK_AT_FEW = 0.003
"""The chance of an error at such a look, if it is the last. It is kept low, as those bounds rest on an assumption."""
_LEAST_BOOT_NOISE = 0.015
"""The standard deviation that a boot's speed is assumed to have even where its requests are perfectly steady."""
_ASSUMED_BOOTS = 2
"""The degrees of freedom that the assumed noise counts for."""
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
    tolerated: float | None = None
    """If set, a loss that is shown fails if it is estimated at over this share, and otherwise never.

    A pass with a worse estimate is then not settled. The margin remains what a pass must rule out.
    """
    pursues_gains: bool = True
    """Whether a pass that looks like a gain is worth the further pairs that would show it."""
    luck: float = 0.0
    """The share of speed that one boot in four may gain, with no sign of it in its requests."""

    @property
    def what_matters(self) -> float:
        """The smallest share of speed whose loss is to fail."""
        return self.margin if self.tolerated is None else self.tolerated

    def log_margin(self, higher_is_better: bool) -> float:
        """The margin, as a loss in the logarithm. What a release rules out is a share of the speed, for a time too."""
        return _as_log(self.margin, higher_is_better or self.tolerated is not None)


def _as_log(loss: float, higher_is_better: bool) -> float:
    """A share by which a rate falls or a time rises, as a distance in the logarithm."""
    return -math.log1p(-loss) if higher_is_better else math.log1p(loss)


@dataclass(frozen=True)
class Boots:
    """What is known of the boots behind some pairs, besides each pair's ratio."""

    levels: Sequence[float]
    """The logarithm of the baseline's own value in each pair, up to a constant."""
    variance: float
    """What the noise among a boot's requests suggests for the variance between boots."""


@dataclass(frozen=True)
class _Bounds:
    """An estimate in the logarithm, and how far from it the truth may lie."""

    centre: float
    to_worst: float
    to_best: float
    spread: float
    """The standard deviation of one pair."""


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

    @property
    def figures(self) -> str:
        """The ratio with its interval, which it must have."""
        return f"{self.ratio:.3f}x ({self.low:.3g} to {self.high:.3g}) from {self.pairs} pairs"

    def __str__(self) -> str:
        text = str(self.verdict)
        if self.low is not None:
            text += f": {self.figures}"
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


def judge_ratio(
    logs: Sequence[float],
    terms: Terms,
    *,
    higher_is_better: bool = True,
    last: bool = False,
    boots: Boots | None = None,
) -> Ratio:
    """The verdict and the interval after the pairs so far. `logs` has the logarithm of each pair's ratio.

    `last` says that no pair will follow, for a reason other than the results (the time is up).
    With `boots`, two pairs can be enough.
    """
    pairs = len(logs)
    last = last or pairs >= terms.max_pairs
    if not all(map(math.isfinite, logs)):  # never dropped: the boot that measured nothing may be the regression
        return Ratio(Speed.INCONCLUSIVE, pairs, settled=True, reason="a boot measured no positive number")
    if not logs:
        return Ratio(Speed.INCONCLUSIVE, pairs, reason=_too_few(pairs))
    mean = sum(logs) / pairs
    if boots and 2 <= pairs <= _FEW_PAIRS:
        return _verdict(_bounds_of_few_boots(logs, boots, terms, last), pairs, terms, higher_is_better, last)
    if math.isinf(_half_width(pairs, last)):
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(mean), reason=_too_few(pairs))
    cut = _best_cut(logs, last)
    if cut is None:
        reason = "every pair gave the very same ratio, so the noise is unknown (a coarse clock, or reused samples?)"
        return Ratio(Speed.INCONCLUSIVE, pairs, _exp(mean), reason=reason)
    centre, spread = centre_and_spread(logs, cut)
    to_worst = _half_width(pairs, last, cut=cut) * spread
    to_best = _half_width(pairs, last, terms.family, cut) * spread
    return _verdict(_Bounds(centre, to_worst, to_best, spread), pairs, terms, higher_is_better, last)


def _too_few(pairs: int) -> str:
    return f"too few pairs of boots ({pairs}) to measure the noise"


def _bounds_of_few_boots(logs: Sequence[float], boots: Boots, terms: Terms, last: bool) -> _Bounds:
    """Two-sample t bounds. The variance is that among each side's own boots, pooled with an assumed one.

    Comparing each side with itself doubles the degrees of freedom that the pairs' ratios would have.
    """
    from scipy.special import stdtrit

    pairs = len(logs)
    candidates = [level + log for level, log in zip(boots.levels, logs, strict=True)]
    squares = (pairs - 1) * (variance(boots.levels) + variance(candidates))
    squares += _ASSUMED_BOOTS * (_LEAST_BOOT_NOISE**2 + boots.variance)
    freedom = 2 * (pairs - 1) + _ASSUMED_BOOTS
    spread = math.sqrt(2 * squares / freedom)
    error = spread / math.sqrt(pairs)

    # If one side's boots were all lucky and the other's were not, both look steady. That happens in one run of 28
    # with two pairs, and in one of 150 with three, which is too often only while another pair can be had.
    least = 0.0
    if terms.luck and (pairs == 2 or (pairs == 3 and not last)):
        least = math.log1p(terms.luck) + 1.5 * error

    alpha = _LAST_LOOK_AT_FEW if last else _EACH_LOOK
    to_worst = -float(stdtrit(freedom, alpha)) * error
    to_best = -float(stdtrit(freedom, alpha / terms.family)) * error
    return _Bounds(sum(logs) / pairs, max(least, to_worst), max(least, to_best), spread)


def _verdict(bounds: _Bounds, pairs: int, terms: Terms, higher_is_better: bool, last: bool) -> Ratio:
    """What these bounds mean under the terms."""
    # From here on a gain is positive and a loss negative, whichever way the metric is better.
    sign = 1 if higher_is_better else -1
    margin = terms.log_margin(higher_is_better)
    matters = _as_log(terms.what_matters, higher_is_better)
    gain = sign * bounds.centre
    least_gain = gain - bounds.to_worst
    most_gain = gain + bounds.to_best
    ratio = _exp(bounds.centre)
    low, high = sorted((_exp(sign * least_gain), _exp(sign * most_gain)))

    looks_too_slow = terms.tolerated is not None and gain < -matters
    if looks_too_slow and most_gain < 0:
        return Ratio(Speed.SLOWER, pairs, ratio, low, high, settled=True)
    if least_gain > 0 and most_gain > matters:
        return Ratio(Speed.FASTER, pairs, ratio, low, high, settled=True)
    if least_gain > -margin:
        is_worth_more_pairs = looks_too_slow or (terms.pursues_gains and gain >= margin)
        return Ratio(Speed.EQUIVALENT, pairs, ratio, low, high, settled=last or not is_worth_more_pairs)
    if most_gain < 0 and terms.tolerated is None:
        # A small loss must not fail just because one bound cleared 1 before the other cleared the margin.
        may_prove_small = not last and _half_width(terms.max_pairs, True) * bounds.spread < gain + margin
        return Ratio(Speed.SLOWER, pairs, ratio, low, high, settled=not may_prove_small)
    if bounds.to_worst > _TELLS_NOTHING:
        return Ratio(Speed.INCONCLUSIVE, pairs, ratio, reason=_too_few(pairs))
    pairs_to_pass = pairs_needed((gain + margin) / bounds.spread, pairs + 1)
    pairs_to_fail = pairs_needed(-gain / bounds.spread, pairs + 1, terms.family)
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
