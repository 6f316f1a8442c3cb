"""Checks that hold one launch against another: each collects plain data from a boot, and compares it afterwards."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.judge.results import Result
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

Data = TypeVar("Data")


@dataclass(frozen=True)
class Comparison(Generic[Data]):
    """A check in two halves. `compare` boots the two sides and joins the halves."""

    collect: Callable[[Server, random.Random], Data]
    """Sends requests to one side, and returns plain data. Both sides get the same random numbers."""
    compare: Callable[[Data, Data], Result]
    """Takes the reference's data and the candidate's. It is pure: it sees no server, so a unit test can feed it."""
    fresh: bool = False
    """It needs a server that has answered nothing yet, as for a peak of memory."""


def compare(
    rig: Rig, *comparisons: Comparison[Any], reference: str | Launch = BASELINE, candidate: str | Launch = CANDIDATE
) -> list[Result]:
    """Runs the comparisons on one boot of each side, and returns a result for each.

    A side is a variant's name or a `rig.plan(...)`.
    """
    old, new = launch_of(rig, reference), launch_of(rig, candidate)
    seeds = [rig.test.random("comparison").random() for _ in comparisons]

    # Two equal launches would otherwise share a boot, and that would be compared with itself.
    are_equal = old.key == new.key
    if rig.session.live and rig.session.live.launch.key == new.key:
        new_data = _collect(rig, new, comparisons, seeds, fresh=False)
        old_data = _collect(rig, old, comparisons, seeds, fresh=are_equal)
    else:
        old_data = _collect(rig, old, comparisons, seeds, fresh=False)
        new_data = _collect(rig, new, comparisons, seeds, fresh=are_equal)

    results = []
    for comparison, theirs, ours in zip(comparisons, old_data, new_data, strict=True):
        result = comparison.compare(theirs, ours)
        result.launch = new
        rig.test.add(result)
        results.append(result)
    return results


def launch_of(rig: Rig, side: str | Launch) -> Launch:
    """The launch of a side that is given as a variant's name, or as a launch already."""
    return rig.plan(side) if isinstance(side, str) else side


def _collect(
    rig: Rig, launch: Launch, comparisons: Sequence[Comparison[Any]], seeds: Sequence[float], *, fresh: bool
) -> list[Any]:
    """Each comparison's data from one side. Only a second comparison that needs a fresh server costs another boot."""
    fresh_first = sorted(range(len(comparisons)), key=lambda index: not comparisons[index].fresh)
    data: dict[int, Any] = {}
    for index in fresh_first:
        comparison = comparisons[index]
        is_first = not data
        server = rig.serve(launch, fresh=comparison.fresh or (fresh and is_first))
        data[index] = comparison.collect(server, random.Random(seeds[index]))
    return [data[index] for index in range(len(comparisons))]
