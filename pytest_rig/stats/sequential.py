"""A speed comparison as it goes: what the pairs so far show, and how the next one should spend its time.

A round is one request to each side. Rounds are noisy, and more of them are cheap. A boot has a bias of its own,
which only more boots average out.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pytest_rig.stats.ratio import (
    Ratio,
    Speed,
    Terms,
    centre_and_spread,
    judge_ratio,
    pairs_to_reach,
    variance_of_a_pair,
)

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 500
_ENOUGH_FOR_A_VARIANCE = 8
_FINE = 1 / 8
"""Of the margin: a pair this exact decides in four or five. It is also the first guess at its boots' bias."""
_SAFE = 0.7
"""Of the margin: what a plan counts on. The rest is for an estimate that falls on the wrong side of the truth."""
_FIRST_SAMPLING, _MOST_SAMPLING = 1, 10
"""Times the cost of a pair's boots."""


def log_ratios(old: Sequence[float], new: Sequence[float]) -> list[float]:
    return [
        math.log(b) - math.log(a) if 0 < a < math.inf and 0 < b < math.inf else math.nan
        for a, b in zip(old, new, strict=True)
    ]


def typical(logs: Sequence[float]) -> tuple[float, float]:
    """The mean of the middle half, and a variance that, over the number of rounds, is that of this mean."""
    if not all(map(math.isfinite, logs)):
        return math.nan, 0.0
    cut = (len(logs) + 1) // 4
    if len(logs) < _ENOUGH_FOR_A_VARIANCE:
        return centre_and_spread(logs, cut)[0], centre_and_spread(logs)[1] ** 2
    centre, spread = centre_and_spread(logs, cut)
    return centre, spread**2 * len(logs) / (len(logs) - 2 * cut)


@dataclass
class Track:
    """One metric of one candidate."""

    request: Hashable
    """What its rounds send. Several tracks may be read from the same."""
    higher_is_better: bool = True
    ratio: Ratio = field(default_factory=lambda: Ratio(Speed.INCONCLUSIVE, 0))
    logs: list[float] = field(default_factory=list)
    variances: list[float] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)

    def noise(self, room: float) -> tuple[float, float]:
        """The variance of a round, and that which the boots add to a pair, in units of `room`."""
        of_a_round = fmean(self.variances, self.rounds)
        of_boots = max(0.0, variance_of_a_pair(self.logs) - of_a_round / fmean(self.rounds)) / room**2
        return of_a_round / room**2, fmean([_FINE**2, of_boots], [2, len(self.logs) - 1])


class Race:
    def __init__(
        self, tracks: Mapping[str, Track], terms: Terms, budget: float, repeats: int | None = None, *, one: bool = True
    ) -> None:
        """`repeats` fixes the rounds of a pair. With `one` candidate, its first settled loss ends the race."""
        self.tracks, self.pairs, self.is_over = tracks, 0, False
        self._terms, self._left, self._repeats, self._one = terms, budget, repeats, one
        self._seconds: dict[Hashable, float] = {}
        self._boots = 0.0
        """The seconds of the last pair that went to anything but rounds. The first pair's are the most."""
        self._plan: dict[Hashable, int] = {}

    @property
    def open(self) -> dict[str, Track]:
        return {name: track for name, track in self.tracks.items() if not track.ratio.settled}

    @property
    def requests(self) -> list[Hashable]:
        return list(dict.fromkeys(track.request for track in self.open.values()))

    def has_enough(self, request: Hashable, rounds: int, variance: float, seconds: float, boots: float) -> bool:
        """Asked after each round. The first pair has no plan, and goes by its own noise and seconds."""
        if wanted := self._repeats or self._plan.get(request):
            return rounds >= wanted
        share = min(_FIRST_SAMPLING * boots, self._left / 8) / len(self.requests)
        is_fine = rounds >= _ENOUGH_FOR_A_VARIANCE and variance / rounds < (_FINE * self._terms.margin) ** 2
        return rounds >= _LEAST_ROUNDS and (is_fine or seconds >= share or rounds >= _MOST_ROUNDS)

    def add(self, logs: Mapping[str, Sequence[float]], sampling: Mapping[Hashable, float], seconds: float) -> None:
        """A pair: the log ratio of each round by track, the seconds of each request's rounds, and those of it all.

        No pair is begun that would, at the pace so far, end after the budget.
        """
        self.pairs, self._left, tracks = self.pairs + 1, self._left - seconds, self.open
        self._boots = max(0.0, seconds - sum(sampling.values()))
        for name, track in tracks.items():
            centre, variance = typical(logs[name])
            track.logs.append(centre)
            track.variances.append(variance)
            track.rounds.append(len(logs[name]))
            self._seconds[track.request] = sampling[track.request] / len(logs[name])
        self._judge(tracks, last=False)
        lost = any(track.ratio.settled and track.ratio.verdict is Speed.SLOWER for track in tracks.values())
        self.is_over = not self.open or (self._one and lost) or self.pairs >= self._terms.max_pairs
        if not self.is_over:
            self._plan = dict.fromkeys(self.requests, self._repeats) if self._repeats else self._best_plan()
            if self._cost(self._plan) > self._left:
                self._judge(self.open, last=True)
                self.is_over = True

    def _judge(self, tracks: Mapping[str, Track], *, last: bool) -> None:
        for track in tracks.values():
            track.ratio = judge_ratio(track.logs, self._terms, higher_is_better=track.higher_is_better, last=last)

    def _cost(self, plan: Mapping[Hashable, int]) -> float:
        return self._boots + sum(count * self._seconds[request] for request, count in plan.items())

    def _best_plan(self) -> dict[Hashable, int]:
        """Gives rounds to whichever request has the widest interval, and keeps the plan that decides soonest."""
        noises = [(each.request, *each.noise(self._terms.room(each.higher_is_better))) for each in self.open.values()]
        plan = dict.fromkeys(self.requests, _LEAST_ROUNDS)
        longest = min((1 + _MOST_SAMPLING) * self._boots, self._left / max(1, 5 - self.pairs))
        best, soonest = dict(plan), math.inf
        while (seconds := self._cost(plan)) <= longest and max(plan.values()) <= _MOST_ROUNDS:
            request, of_a_round, of_boots = max(noises, key=lambda noise: noise[1] / plan[noise[0]] + noise[2])
            pairs = pairs_to_reach(_SAFE / math.sqrt(of_a_round / plan[request] + of_boots))
            excess = min(pairs, self.pairs + self._left / max(seconds, 1e-9)) / self._terms.max_pairs
            if (total := pairs * seconds * max(1, excess) ** 3) < soonest:
                best, soonest = dict(plan), total
            plan[request] = math.ceil(plan[request] * 1.25)
        return best
