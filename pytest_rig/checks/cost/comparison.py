"""The candidate's costs against the baseline's, from a fresh boot of each."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pytest_rig.checks.common.comparison import compare, launch_of
from pytest_rig.checks.cost.counting import count
from pytest_rig.checks.cost.counts import Counts
from pytest_rig.checks.cost.rises import compare_counts, disturbable_rises, doubt_unconfirmed, drop_unconfirmed
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.visits import ExtraBoot, Position, RepeatedComparison


def cost_comparison(old: Launch, new: Launch) -> RepeatedComparison[Counts]:
    """The comparison of two launches' costs. Both are counted at the sizes of `new`, so that they do the same work."""
    compare_pair = functools.partial(
        compare_counts,
        settings=new.rig.cost,
        title=f"Costs of {new} against {old}",
        asked=Differences.between(old, new),
    )

    def judge(reference: Sequence[Counts], candidate: Sequence[Counts]) -> Result:
        first = compare_pair(reference[0], candidate[0])
        if min(len(reference), len(candidate)) == 1:
            doubt_unconfirmed(first)
            return first
        second = compare_pair(reference[1], candidate[1])
        drop_unconfirmed(second, disturbable_rises(first))
        return second

    def more(reference: Sequence[Counts], candidate: Sequence[Counts]) -> list[ExtraBoot]:
        if len(reference) == 1 and disturbable_rises(compare_pair(reference[0], candidate[0])):
            return [ExtraBoot(is_reference=True), ExtraBoot(is_reference=False)]
        return []

    return RepeatedComparison(
        collect=lambda visit: count(visit.server, visit.random, new.sizes),
        compare=judge,
        more=more,
        position=Position.FRESH,  # a peak of memory and a cache remember earlier requests
        weight=5,
    )


def cost(rig: Rig, reference: str | Launch = BASELINE, candidate: str | Launch = CANDIDATE) -> Result:
    """Counts the traffic, graphs and memory of both sides, and fails each counter that the candidate raises.

    Each side is a variant's name or a `rig.plan(...)`. The rig's `cost` table says which rises are allowed.
    A rise that one disturbed boot could explain must show again in a second pair of boots.
    """
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    old = launch_of(rig, reference)
    new = launch_of(rig, candidate)
    return compare(rig, cost_comparison(old, new), reference=old, candidate=new)[0]
