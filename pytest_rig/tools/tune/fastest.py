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
_ROUNDS, _HALVING_FROM = 6, 3
_HOPELESS = math.log(2)
"""After one boot each. Two of the same launch can be a third apart."""
_WRONGLY_DROPPED = 0.01
_TO_GIVE_UP = 5
"""Pairs, after which a challenger that is not even ahead has lost."""


def screen(
    today: Entrant,
    challengers: Sequence[Entrant],
    sample: Sampler[Entrant],
    margin: float,
    has_time: Callable[[int], bool] = lambda _: True,
) -> Entrant | None:
    """The challenger that is worth confirming. `has_time` is asked before each further round, of so many boots."""
    logs: dict[Entrant, list[float]] = {entrant: [] for entrant in (today, *challengers)}
    left = list(challengers)
    for number in range(_ROUNDS):
        if len(left) < 2 or (number and not has_time(len(logs))):
            break
        for entrant in boot_order(number, list(logs)):
            if seconds := sample(entrant, f"round {number + 1}"):
                logs[entrant].append(math.log(seconds))
            else:
                del logs[entrant]
        order = sorted(logs, key=lambda entrant: typical(logs[entrant])[0])
        reach = _reach(logs) - margin / 2 if number and len(logs) > 1 else _HOPELESS
        close = [each for each in order[1:] if typical(logs[each])[0] - typical(logs[order[0]])[0] <= reach]
        kept = [*order[:1], *close][: max(3, len(order) // 2) if number + 1 >= _HALVING_FROM else None]
        logs = {entrant: samples for entrant, samples in logs.items() if entrant in kept}
        left = [entrant for entrant in kept if entrant != today]
    return next(iter(left), None)


def _reach(logs: Mapping[Entrant, Sequence[float]]) -> float:
    """How far behind the leader chance may leave an equal. What a whole round has in common is drift, not noise."""
    from scipy.special import stdtrit

    table = np.array(list(logs.values()))
    noise = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    return -float(stdtrit(freedom, _WRONGLY_DROPPED)) * math.sqrt((noise**2).sum() / freedom * 2 / table.shape[1])


def confirm(
    today: Entrant,
    challenger: Entrant,
    sample: Sampler[Entrant],
    terms: Terms,
    show: Callable[[Ratio], None] = lambda _: None,
) -> Ratio | None:
    """The challenger's speed over today's; None if it fails. Giving up early can only make a false gain rarer."""
    logs: list[float] = []
    while True:
        seconds = {}
        for entrant in boot_order(len(logs), (today, challenger)):
            if not (taken := sample(entrant, f"pair {len(logs) + 1} for {challenger}")):
                return None
            seconds[entrant] = taken
        logs.append(math.log(seconds[today] / seconds[challenger]))
        show(ratio := judge_ratio(logs, terms))
        is_behind = len(logs) >= _TO_GIVE_UP and (ratio.ratio or 0) <= 1
        if is_behind and not ratio.settled:
            return judge_ratio(logs, terms, last=True)
        if ratio.settled or len(logs) >= terms.max_pairs or (ratio.high or math.inf) < 1 + terms.margin:
            return ratio
