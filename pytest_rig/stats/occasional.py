"""Slowdowns that strike only some requests, or only some boots. A typical ratio does not show them.

A noisy host strikes both sides alike. So each test counts how often the candidate fell far behind its usual ratio,
and how often the baseline did.

Only the candidate's surplus counts, and only if it costs over half of the loss that matters.

- Slow requests are shown by a surplus in pair after pair, by a t test from four pairs on. About 11 strikes against none
  also show them, if every pair has some; fewer than four pairs are enough for that only once time is up.
- Slow boots are shown by nine struck pairs against none, 13 against one, and so on.

Less than that keeps the comparison going: a single slow boot does so until the eleventh pair. If time runs out, four
struck boots against none, or six requests, leave it inconclusive. Fewer get a note.

A fault can be missed. If it strikes one boot in four, two pairs meet none in over half the runs, and four pairs in a
third. Slow requests are missed if few are sent. And with two pairs, a host that is busy on and off during just the
candidate's boots looks like slow requests.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import fmean, median, stdev
from typing import Literal

_STRIKE = 0.2
"""A request or a boot is struck if it loses this share of its speed."""
_LEAST_ROUNDS = 3
"""With fewer, nothing tells which of them is the usual one."""
_OWN_FAULT = 0.95
"""The share of all strikes that are the candidate's, if it has such a fault on a quiet host."""
_LEAST_PAIRS = 4
_CHANCE_AT_EACH_LOOK = 0.0002
_BEYOND_THE_NOISE = 4
"""In standard deviations of a pair: how far a boot must also fall behind to be struck."""
_PAIRS_TO_RECUR = 10
"""A slow boot is put down to the host once so many pairs have passed without another."""


class Certainty(Enum):
    UNLIKELY = auto()
    """It has not come again."""
    POSSIBLE = auto()
    """It is worth more pairs while there is time. A noisy host often gives as much."""
    LIKELY = auto()
    """Too plain for a pass, and too little for a failure."""
    SHOWN = auto()


@dataclass(frozen=True)
class Occasional:
    """A slowdown in some of the candidate's requests or boots."""

    of: Literal["requests", "boots"]
    certainty: Certainty
    struck: int
    """How many were slow on the candidate's side."""
    baseline_struck: int
    among: int
    """How many each side had."""
    lost: float
    """The share of the candidate's time that it costs."""
    tracks: tuple[str, ...]
    """Those in which the candidate was struck."""


def _odds(struck: int, baseline_struck: int) -> float:
    """The logarithm to base 10 of how much better a fault of the candidate explains these counts than chance does.

    By Ville's inequality, independent strikes that favour no side ever take it to n in at most one of 10^n runs.
    """
    return struck * math.log10(2 * _OWN_FAULT) + baseline_struck * math.log10(2 * (1 - _OWN_FAULT))


def _strike_in_logs(matters: float) -> float:
    return -math.log1p(-max(_STRIKE, matters))


def _share_lost(extra: float, among: int) -> float:
    """The share of all time that is lost, if `among` requests or boots take as long as `extra` more of them."""
    return max(0.0, extra) / (among + max(0.0, extra))


@dataclass
class _Strikes:
    """Those of one side in one pair."""

    requests: int = 0
    episodes: int = 0
    """Slow requests in a row are one episode, as one disturbance may last through them all."""
    extra: float = 0.0
    """The time that they added, in usual requests."""

    def count(self, delays: Sequence[float], threshold: float) -> None:
        """`delays` say, in the logarithm, how much longer than usual each round took on this side."""
        was_slow = False
        for delay in delays:
            is_slow = delay > threshold
            if is_slow:
                self.requests += 1
                self.episodes += not was_slow
                self.extra += math.expm1(delay)
            was_slow = is_slow


@dataclass
class SlowRequests:
    """Counts one candidate's slow requests and the baseline's, pair by pair."""

    matters: float
    """The smallest share of speed whose loss is to fail. These may cost half of it."""
    _candidate: list[_Strikes] = field(default_factory=list)
    _baseline: list[_Strikes] = field(default_factory=list)
    _rounds: int = 0
    _tracks: dict[str, None] = field(default_factory=dict)

    def add(self, gains: Mapping[str, Sequence[float]]) -> None:
        """Adds a pair: each round's log ratio by track, negative where the candidate was slower."""
        candidate = _Strikes()
        baseline = _Strikes()
        rounds = 0
        for name, logs in gains.items():
            if len(logs) < _LEAST_ROUNDS or not all(map(math.isfinite, logs)):
                continue
            usual = median(logs)
            before = candidate.requests
            candidate.count([usual - log for log in logs], _strike_in_logs(self.matters))
            baseline.count([log - usual for log in logs], _strike_in_logs(self.matters))
            rounds += len(logs)
            if candidate.requests > before:
                self._tracks[name] = None
        if rounds:
            self._candidate.append(candidate)
            self._baseline.append(baseline)
            self._rounds += rounds

    def judge(self, *, last: bool) -> Occasional | None:
        """The slowdown that the pairs so far suggest, if any. `last` says that no pair will follow."""
        if len(self._candidate) < 2:
            return None
        extra = sum(each.extra for each in self._candidate) - sum(each.extra for each in self._baseline)
        lost = _share_lost(extra, self._rounds)
        certainty = self._certainty(last)
        if certainty is None or lost <= self.matters / 2:
            return None
        struck = sum(each.requests for each in self._candidate)
        baseline_struck = sum(each.requests for each in self._baseline)
        return Occasional("requests", certainty, struck, baseline_struck, self._rounds, lost, tuple(self._tracks))

    def _certainty(self, last: bool) -> Certainty | None:
        """The candidate must have more episodes in all, and in pair after pair, as a host's noise comes and goes."""
        from scipy.special import stdtrit

        own = [each.episodes for each in self._candidate]
        others = [each.episodes for each in self._baseline]
        surplus = [one - other for one, other in zip(own, others, strict=True)]
        if sum(surplus) <= 0:
            return None
        pairs = len(surplus)
        in_all = sum(surplus) / math.sqrt(sum(own) + sum(others))
        # Counts that happen to be equal do not make the noise zero.
        across_pairs = fmean(surplus) * math.sqrt(pairs) / max(0.5, stdev(surplus))
        odds = _odds(sum(own), sum(others))

        if pairs >= _LEAST_PAIRS and in_all >= 3.5 and across_pairs >= -stdtrit(pairs - 1, _CHANCE_AT_EACH_LOOK):
            return Certainty.SHOWN
        if across_pairs < 2:
            return None
        if odds >= 3 and min(surplus) > 0 and (last or pairs >= _LEAST_PAIRS):
            return Certainty.SHOWN
        if odds >= 1.5 or in_all >= 3.5:
            return Certainty.LIKELY
        if in_all >= 2:
            return Certainty.POSSIBLE
        return None


def slow_boots(gains: Mapping[str, Mapping[int, float]], matters: float) -> Occasional | None:
    """The slowdown in some of a candidate's boots that its pairs suggest, if any.

    `gains` has each pair's log ratio, by track and then by the pair's number; a loss is negative.
    """
    own: dict[int, float] = {}
    others: dict[int, float] = {}
    pairs: set[int] = set()
    tracks: dict[str, None] = {}
    for name, by_pair in gains.items():
        logs = list(by_pair.values())
        if len(logs) < _LEAST_ROUNDS or not all(map(math.isfinite, logs)):
            continue
        usual = median(logs)
        deviation = 1.48 * median(abs(log - usual) for log in logs)
        threshold = max(_strike_in_logs(matters), _BEYOND_THE_NOISE * deviation)
        pairs.update(by_pair)
        for pair, log in by_pair.items():
            if usual - log > threshold:
                own[pair] = max(own.get(pair, 0.0), math.expm1(usual - log))
                tracks[name] = None
            elif log - usual > threshold:
                others[pair] = max(others.get(pair, 0.0), math.expm1(log - usual))

    odds = _odds(len(own), len(others))
    lost = _share_lost(sum(own.values()) - sum(others.values()), len(pairs)) if own else 0.0
    if odds <= 0:
        return None
    if (len(own) - len(others)) * _PAIRS_TO_RECUR < len(pairs) or lost <= matters / 2:
        certainty = Certainty.UNLIKELY
    elif odds >= 2.5:
        certainty = Certainty.SHOWN
    elif odds >= 1:
        certainty = Certainty.LIKELY
    else:
        certainty = Certainty.POSSIBLE
    return Occasional("boots", certainty, len(own), len(others), len(pairs), lost, tuple(tracks))
