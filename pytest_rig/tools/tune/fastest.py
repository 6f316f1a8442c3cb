"""Picks the fastest of several launches, and then holds it against today's on samples that had no part in the pick."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from pytest_rig.stats.ratio import Ratio, Terms, boot_order, judge_ratio
from pytest_rig.stats.sequential import typical

Entrant = TypeVar("Entrant", bound=Hashable)
Sampler = Callable[[Entrant, str], float | None]
"""The seconds that one boot takes for the mix, or None if it fails. The text names the sample."""

MOST_PAIRS = 24
_MOST_ROUNDS = 6
_HALVING_FROM_ROUND = 3
_HOPELESS = math.log(2)
"""How far behind the leader an entrant is dropped after the first round. Two boots of a launch can be a third apart."""
_WRONGLY_DROPPED = 0.01
"""The chance that a later round drops an entrant that is as fast as the leader."""
_PAIRS_TO_GIVE_UP = 5
"""After these, a challenger that is not even ahead has lost."""


def screen(
    today: Entrant,
    challengers: Sequence[Entrant],
    sample: Sampler[Entrant],
    margin: float,
    has_time: Callable[[int], bool] = lambda _: True,
) -> Entrant | None:
    """Times all the entrants in rounds, and drops the slow. Returns the challenger that is worth confirming, if any.

    `has_time` is asked before each round but the first, with the number of its boots.
    """
    logs: dict[Entrant, list[float]] = {entrant: [] for entrant in (today, *challengers)}
    left = list(challengers)
    for number in range(1, _MOST_ROUNDS + 1):
        if len(left) < 2 or (number > 1 and not has_time(len(logs))):
            break
        for entrant in boot_order(number - 1, list(logs)):
            seconds = sample(entrant, f"round {number}")
            if seconds:
                logs[entrant].append(math.log(seconds))
            else:
                del logs[entrant]
        if number == 1:
            _retime_the_hopeless(logs, sample)
        kept = _survivors(logs, number, margin)
        logs = {entrant: samples for entrant, samples in logs.items() if entrant in kept}
        left = [entrant for entrant in kept if entrant != today]
    return left[0] if left else None


def _retime_the_hopeless(logs: dict[Entrant, list[float]], sample: Sampler[Entrant]) -> None:
    """Gives a second boot to each entrant that its first would drop, and keeps the better. One may be disturbed."""
    leader = min((first for (first,) in logs.values()), default=0.0)
    for entrant, (first,) in list(logs.items()):
        if first - leader > _HOPELESS:
            seconds = sample(entrant, "round 1, second boot")
            if seconds:
                logs[entrant] = [min(first, math.log(seconds))]


def _survivors(logs: Mapping[Entrant, Sequence[float]], rounds: int, margin: float) -> list[Entrant]:
    """The entrants that stay after so many rounds, the fastest first. `logs` has the log of each one's seconds."""
    usual = {entrant: typical(samples)[0] for entrant, samples in logs.items()}
    ranking = sorted(usual, key=lambda entrant: usual[entrant])
    if len(ranking) < 2:
        return ranking
    leader, *others = ranking
    # One that could be only a little faster than the leader is not worth more boots, so half the margin is taken off.
    allowed = _HOPELESS if rounds == 1 else _lag_by_chance(logs) - margin / 2
    kept = [leader, *(entrant for entrant in others if usual[entrant] - usual[leader] <= allowed)]
    if rounds >= _HALVING_FROM_ROUND:
        return kept[: max(3, len(ranking) // 2)]
    return kept


def _lag_by_chance(logs: Mapping[Entrant, Sequence[float]]) -> float:
    """How far behind the leader chance may leave an equal. What a whole round has in common is drift, not noise."""
    from scipy.special import stdtrit

    table = np.array(list(logs.values()))
    entrants, rounds = table.shape
    noise = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    freedom = (entrants - 1) * (rounds - 1)
    error_of_a_difference = math.sqrt((noise**2).sum() / freedom * 2 / rounds)
    return -float(stdtrit(freedom, _WRONGLY_DROPPED)) * error_of_a_difference


def confirm(
    today: Entrant,
    challenger: Entrant,
    sample: Sampler[Entrant],
    terms: Terms,
    show: Callable[[Ratio], None] = lambda _: None,
) -> Ratio | None:
    """Times both in fresh pairs, and returns the challenger's speed over today's. None if a boot fails.

    It gives up early on a challenger that cannot gain the margin, or is still not ahead after a few pairs.
    That can only make a false gain rarer.
    """
    logs: list[float] = []
    while True:
        seconds = {}
        for entrant in boot_order(len(logs), (today, challenger)):
            taken = sample(entrant, f"pair {len(logs) + 1} for {challenger}")
            if not taken:
                return None
            seconds[entrant] = taken
        logs.append(math.log(seconds[today] / seconds[challenger]))
        ratio = judge_ratio(logs, terms)
        show(ratio)
        if ratio.settled:
            return ratio
        if len(logs) >= _PAIRS_TO_GIVE_UP and (ratio.ratio or 0) <= 1:
            # `last` narrows the interval. As the results chose this stop, only "no gain" is sure, and not "slower".
            return judge_ratio(logs, terms, last=True)
        if len(logs) >= terms.max_pairs or cannot_gain(ratio, terms.margin):
            return ratio


def cannot_gain(ratio: Ratio, margin: float) -> bool:
    """Whether the ratio's interval rules out a gain of the margin."""
    return ratio.high is not None and ratio.high < 1 + margin
