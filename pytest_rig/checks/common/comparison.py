"""Checks that hold one launch against another: each collects plain data from boots, and compares it afterwards."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.judge.results import Result
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import Position, RepeatedComparison

Data = TypeVar("Data")


@dataclass(frozen=True)
class Comparison(Generic[Data]):
    """A check in two halves, which needs one boot of each side. `compare` boots the sides and joins the halves."""

    collect: Callable[[Server, random.Random], Data]
    """Sends requests to one side, and returns plain data. Both sides get the same random numbers."""
    compare: Callable[[Data, Data], Result]
    """Takes the reference's data and the candidate's. It is pure: it sees no server, so a unit test can feed it."""
    fresh: bool = False
    """It needs a server that has answered nothing yet, so it shares no boot."""

    def repeated(self) -> RepeatedComparison[Data]:
        """The same comparison in the general form."""
        return RepeatedComparison(
            collect=lambda visit: self.collect(visit.server, visit.random),
            compare=lambda reference, candidate: self.compare(reference[0], candidate[0]),
            position=Position.ALONE if self.fresh else Position.ANY,
        )


def compare(
    rig: Rig,
    *comparisons: Comparison[Any] | RepeatedComparison[Any],
    reference: str | Launch = BASELINE,
    candidate: str | Launch = CANDIDATE,
) -> list[Result]:
    """Runs the comparisons on shared boots of the two sides, and returns a result for each.

    A side is a variant's name or a `rig.plan(...)`.
    """
    old, new = launch_of(rig, reference), launch_of(rig, candidate)
    repeated = [each.repeated() if isinstance(each, Comparison) else each for each in comparisons]
    results = []
    for collected in rig.collect(repeated, old, new):
        result = collected.comparison.compare(collected.reference, collected.candidate)
        result.launch = new
        rig.test.add(result)
        results.append(result)
    return results


def launch_of(rig: Rig, side: str | Launch) -> Launch:
    """The launch of a side that is given as a variant's name, or as a launch already."""
    return rig.plan(side) if isinstance(side, str) else side
