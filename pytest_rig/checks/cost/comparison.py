"""The candidate's costs against the baseline's, from a fresh boot of each."""

from __future__ import annotations

import functools

from pytest_rig.checks.common.comparison import Comparison, compare, launch_of
from pytest_rig.checks.cost.counting import count
from pytest_rig.checks.cost.counts import Counts
from pytest_rig.checks.cost.rises import compare_counts, disturbable_rises, drop_unconfirmed
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.rig import Rig


def cost_comparison(old: Launch, new: Launch) -> Comparison[Counts]:
    """The comparison of two launches' costs. Both are counted at the sizes of `new`, so that they do the same work."""
    return Comparison(
        collect=functools.partial(count, sizes=new.sizes),
        compare=functools.partial(
            compare_counts,
            settings=new.rig.cost,
            title=f"Costs of {new} against {old}",
            asked=Differences.between(old, new),
        ),
        fresh=True,  # a peak of memory and a cache remember earlier requests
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
    comparison = cost_comparison(old, new)
    (first,) = compare(rig, comparison, reference=old, candidate=new)
    to_confirm = disturbable_rises(first)
    if not to_confirm:
        return first

    (second,) = compare(rig, comparison, reference=old, candidate=new)
    drop_unconfirmed(second, to_confirm)
    rig.test.results[:] = [result for result in rig.test.results if result is not first]
    return second
