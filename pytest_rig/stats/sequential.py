"""A speed comparison as it goes: what the pairs so far show, and how the next one should spend its time.

A round is one request to each side. Rounds are noisy, and more of them are cheap. A boot has a bias of its own,
which only more boots average out.

A pair's ratio is the mean of the middle half of its rounds' log ratios. The first pair samples for about as long as its
boots took. From then on the race estimates the variance of a round, the variance that boots add, and the seconds that
each costs, and takes the plan that is forecast to decide soonest. Slow boots thus get many requests, and biased boots
few.

A track is no longer sampled once it is settled. It goes on after a `slower` that the remaining pairs could still show
to be `equivalent`, and after an `equivalent` that looks like a gain beyond the margin. The race ends when all tracks
are settled, at a settled loss, at the most pairs, or when the time is up.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pytest_rig.stats.occasional import Certainty, Occasional, SlowRequests, slow_boots
from pytest_rig.stats.ratio import (
    Boots,
    Ratio,
    Speed,
    Terms,
    centre_and_spread,
    judge_ratio,
    pairs_needed,
    variance_of_a_pair,
    variance_of_mean,
)

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 500
_ENOUGH_FOR_A_VARIANCE = 8
_FINE = 1 / 8
"""Of the margin: a pair this exact decides in four or five. It is also the first guess at the bias of its boots."""
_SAFE = 0.7
"""Of the margin: what a plan counts on. The rest is for an estimate that falls on the wrong side of the truth."""
_MOST_SAMPLING = 10
"""A pair's rounds take at most this many times as long as its boots."""
_PAIRS_TO_LEAVE_TIME_FOR = 5
_ROUNDS_IN_THE_VARIANCE = 1 / 4
"""A pair has enough rounds if their noise is only this share of the variance among pairs."""
_LEAST_SHARE_OF_ROUNDS = 1 / 4
_PAIRS_AT_FULL_LENGTH = 3
"""A slow rig has time for no more, so it would gain nothing from shorter ones and err more often."""
_INDEPENDENT_ROUNDS = 4
"""What disturbs a request may last, so a boot's rounds are assumed to tell no more of it than so many would."""


def log_ratios(old: Sequence[float], new: Sequence[float]) -> list[float]:
    """The logarithm of each new value over its old one. NaN where either is not a positive, finite number."""
    logs = []
    for before, after in zip(old, new, strict=True):
        is_usable = 0 < before < math.inf and 0 < after < math.inf
        logs.append(math.log(after) - math.log(before) if is_usable else math.nan)
    return logs


def typical(logs: Sequence[float]) -> tuple[float, float]:
    """The mean of the middle half, and a variance that, divided by the number of rounds, is that of this mean."""
    if not all(map(math.isfinite, logs)):
        return math.nan, 0.0
    quarter = (len(logs) + 1) // 4
    centre, _ = centre_and_spread(logs, quarter)
    if len(logs) < _ENOUGH_FOR_A_VARIANCE:  # the middle half of so few says too little of their spread
        return centre, variance_of_mean(logs, 0)
    return centre, variance_of_mean(logs, quarter)


@dataclass
class Track:
    """One metric of one candidate. Each list has an entry for each pair."""

    request: Hashable
    """What its rounds send. Several tracks may be read from the same."""
    higher_is_better: bool = True
    candidate: str = ""
    ratio: Ratio = field(default_factory=lambda: Ratio(Speed.INCONCLUSIVE, 0))
    logs: list[float] = field(default_factory=list)
    """The typical log ratio of the pair's rounds."""
    variances: list[float] = field(default_factory=list)
    """Of one of its rounds."""
    rounds: list[int] = field(default_factory=list)
    pairs: list[int] = field(default_factory=list)
    """The pair's number in the race."""
    levels: list[float] = field(default_factory=list)
    """The logarithm of the baseline's own value, up to a constant. Empty if the race is not told."""

    @property
    def boots(self) -> Boots | None:
        """What helps to judge few pairs, if the levels are known."""
        if not self.levels:
            return None
        of_a_request = fmean(self.variances) / 2
        return Boots(self.levels, of_a_request / min(_INDEPENDENT_ROUNDS, *self.rounds))

    def as_gains(self, logs: Sequence[float]) -> list[float]:
        """Log ratios, turned so that a loss is negative for a time too."""
        return list(logs) if self.higher_is_better else [-log for log in logs]

    def noise(self, unit: float) -> tuple[float, float]:
        """The variance of one round, and that which the boots add to a pair, both in squares of `unit`."""
        of_a_round = fmean(self.variances, self.rounds)
        of_boots = max(0.0, variance_of_a_pair(self.logs) - of_a_round / fmean(self.rounds))
        # A few pairs say little of the boots, so a first guess counts as much as two of them.
        blended = fmean([_FINE**2, of_boots / unit**2], weights=[2, len(self.logs) - 1])
        return of_a_round / unit**2, blended


class Race:
    """Follows every track from pair to pair, plans the next pair's rounds, and says when to stop."""

    def __init__(
        self,
        tracks: Mapping[str, Track],
        terms: Terms,
        budget: float,
        repeats: int | None = None,
        *,
        ends_at_a_loss: bool = True,
    ) -> None:
        """`budget` is in seconds. `repeats` fixes the rounds of each request in a pair."""
        self.tracks = tracks
        self.pairs = 0
        self.is_over = False
        self.occasional: dict[str, list[Occasional]] = {}
        """By candidate: slowdowns that strike only some of its requests or boots."""
        self._slow_requests = {track.candidate: SlowRequests(terms.what_matters) for track in tracks.values()}
        self.terms = terms
        self._seconds_left = budget
        self._repeats = repeats
        self._ends_at_a_loss = ends_at_a_loss
        self._round_seconds: dict[Hashable, float] = {}
        """By request."""
        self._boot_seconds = 0.0
        """Those of the last pair that went to anything but rounds."""
        self._plan: dict[Hashable, int] = {}
        """The rounds of each request in the next pair."""

    @property
    def open(self) -> dict[str, Track]:
        """The tracks that need more pairs."""
        suspects = self._suspects
        return {name: track for name, track in self.tracks.items() if name in suspects or not track.ratio.settled}

    @property
    def _suspects(self) -> set[str]:
        """The tracks that may have a slowdown in some of their requests or boots."""
        suspects: set[str] = set()
        for slowdowns in self.occasional.values():
            for slowdown in slowdowns:
                if slowdown.certainty in (Certainty.POSSIBLE, Certainty.LIKELY):
                    suspects.update(slowdown.tracks)
        return suspects

    def share_of_rounds(self, name: str) -> float:
        """The share of its first pair's rounds that a track is worth in the next pair, where that first was fitted.

        Where boots differ far more than their requests do, the time is better spent on more boots.
        """
        track = self.tracks[name]
        if len(track.logs) < _PAIRS_AT_FULL_LENGTH or name in self._suspects:
            return 1.0
        of_the_first_rounds = fmean(track.variances, track.rounds) / track.rounds[0]
        allowed = _ROUNDS_IN_THE_VARIANCE * variance_of_a_pair(track.logs)
        if of_the_first_rounds < allowed:
            return max(_LEAST_SHARE_OF_ROUNDS, of_the_first_rounds / allowed)
        return 1.0

    @property
    def requests(self) -> list[Hashable]:
        """What the open tracks need to be sent."""
        return list(dict.fromkeys(track.request for track in self.open.values()))

    def has_enough(self, request: Hashable, rounds: int, variance: float, seconds: float, boot_seconds: float) -> bool:
        """Whether this pair has had enough rounds of a request. `variance` and `seconds` are of those so far.

        The first pair has no plan. It goes on until it is exact enough, or its rounds have taken as long as its boots.
        """
        planned = self._repeats or self._plan.get(request)
        if planned:
            return rounds >= planned
        if rounds < _LEAST_ROUNDS:
            return False
        allowed = min(boot_seconds, self._seconds_left / 8) / len(self.requests)
        is_exact = rounds >= _ENOUGH_FOR_A_VARIANCE and variance / rounds < (_FINE * self.terms.margin) ** 2
        return is_exact or seconds >= allowed or rounds >= _MOST_ROUNDS

    def add(
        self,
        logs: Mapping[str, Sequence[float]],
        sampling: Mapping[Hashable, float],
        seconds: float,
        levels: Mapping[str, float] | None = None,
    ) -> None:
        """Adds a pair: each round's log ratio by track, the seconds of each request's rounds, and those of it all.

        `levels` has each track's next `Track.levels`. An open track that `logs` lacks stays as it is.
        The race is over if another pair would, at the pace so far, end after the budget.
        """
        self.pairs += 1
        self._seconds_left -= seconds
        self._boot_seconds = max(0.0, seconds - sum(sampling.values()))
        for request in self.requests:
            self._round_seconds.setdefault(request, 0.0)
        sampled = {name: track for name, track in self.open.items() if name in logs}
        for name, track in sampled.items():
            centre, variance = typical(logs[name])
            track.logs.append(centre)
            track.variances.append(variance)
            track.rounds.append(len(logs[name]))
            track.pairs.append(self.pairs)
            if levels:
                track.levels.append(levels[name])
            self._round_seconds[track.request] = sampling.get(track.request, 0.0) / len(logs[name])
        self._count_slow_requests(sampled, logs)
        self._judge(sampled, last=self.pairs >= self.terms.max_pairs)

        self.is_over = not self.open or (self._has_lost and self._ends_at_a_loss) or self.pairs >= self.terms.max_pairs
        if self.is_over:
            return
        self._plan = dict.fromkeys(self.requests, self._repeats) if self._repeats else self._best_plan()
        if self._seconds_of(self._plan) > self._seconds_left:
            self.finish()

    def finish(self) -> None:
        """Takes the last look, as there is no time for another pair."""
        self._judge(self.open, last=True)
        self.is_over = True

    @property
    def _has_lost(self) -> bool:
        for slowdowns in self.occasional.values():
            if any(slowdown.certainty is Certainty.SHOWN for slowdown in slowdowns):
                return True
        return any(track.ratio.settled and track.ratio.verdict is Speed.SLOWER for track in self.tracks.values())

    def _count_slow_requests(self, sampled: Mapping[str, Track], logs: Mapping[str, Sequence[float]]) -> None:
        for candidate, counter in self._slow_requests.items():
            # A request counts once, by the last of its tracks.
            names = {track.request: name for name, track in sampled.items() if track.candidate == candidate}
            counter.add({name: sampled[name].as_gains(logs[name]) for name in names.values()})

    def _judge(self, tracks: Mapping[str, Track], *, last: bool) -> None:
        for track in tracks.values():
            track.ratio = judge_ratio(
                track.logs, self.terms, higher_is_better=track.higher_is_better, last=last, boots=track.boots
            )
        for candidate, counter in self._slow_requests.items():
            # Its tracks are not sampled any more, so the others' pairs would dilute what has been shown.
            if any(slowdown.certainty is Certainty.SHOWN for slowdown in self.occasional.get(candidate, ())):
                continue
            gains = {}
            for name, track in self.tracks.items():
                if track.candidate == candidate:
                    gains[name] = dict(zip(track.pairs, track.as_gains(track.logs), strict=True))
            found = [counter.judge(last=last), slow_boots(gains, self.terms.what_matters)]
            self.occasional[candidate] = [slowdown for slowdown in found if slowdown]

    def _seconds_of(self, plan: Mapping[Hashable, int]) -> float:
        """How long a pair with these rounds takes."""
        return self._boot_seconds + sum(rounds * self._round_seconds[request] for request, rounds in plan.items())

    def _best_plan(self) -> dict[Hashable, int]:
        """The rounds of each request with which the race should be decided soonest.

        It gives ever more rounds to whichever request has the noisiest track, and keeps the best plan on the way.
        """
        noises = []
        for track in self.open.values():
            of_a_round, of_boots = track.noise(self.terms.log_margin(track.higher_is_better))
            noises.append(_Noise(track.request, of_a_round, of_boots))
        pairs_to_come = max(1, _PAIRS_TO_LEAVE_TIME_FOR - self.pairs)
        longest = min((1 + _MOST_SAMPLING) * self._boot_seconds, self._seconds_left / pairs_to_come)

        plan = dict.fromkeys(self.requests, _LEAST_ROUNDS)
        best = dict(plan)
        least_cost = math.inf
        while self._seconds_of(plan) <= longest and max(plan.values()) <= _MOST_ROUNDS:
            noisiest = max(noises, key=lambda noise: noise.of_a_pair(plan))
            cost = self._cost_to_decide(self._seconds_of(plan), noisiest.of_a_pair(plan))
            if cost < least_cost:
                best = dict(plan)
                least_cost = cost
            plan[noisiest.request] = math.ceil(plan[noisiest.request] * 1.25)
        return best

    def _cost_to_decide(self, seconds_a_pair: float, variance: float) -> float:
        """The seconds that pairs of this length and variance need, with a steep penalty beyond the limit on pairs."""
        pairs = pairs_needed(_SAFE / math.sqrt(variance))
        pairs_in_budget = self.pairs + self._seconds_left / max(seconds_a_pair, 1e-9)
        excess = min(pairs, pairs_in_budget) / self.terms.max_pairs
        return pairs * seconds_a_pair * max(1, excess) ** 3


@dataclass(frozen=True)
class _Noise:
    """A track's variances, in squares of the margin."""

    request: Hashable
    of_a_round: float
    of_boots: float

    def of_a_pair(self, plan: Mapping[Hashable, int]) -> float:
        return self.of_a_round / plan[self.request] + self.of_boots
