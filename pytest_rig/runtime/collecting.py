"""Boots the two sides of one test's comparisons, and gathers what each collects."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigSession
from pytest_rig.runtime.visits import ExtraBoot, Position, RepeatedComparison, Visit


@dataclass
class Collected:
    """A comparison, and what it has collected so far."""

    comparison: RepeatedComparison[Any]
    seed: float
    reference: list[Any] = field(default_factory=list)
    candidate: list[Any] = field(default_factory=list)

    @classmethod
    def begin(cls, comparison: RepeatedComparison[Any], test: TestContext) -> Collected:
        return cls(comparison, test.random("comparison").random())

    def lacks(self, is_reference: bool) -> bool:
        """Whether it has had fewer boots of that side than it asks for."""
        if is_reference:
            return len(self.reference) < self.comparison.reference_boots
        return len(self.candidate) < self.comparison.candidate_boots

    def more(self) -> Sequence[ExtraBoot]:
        """The further boots that it needs to settle its result."""
        return self.comparison.more(self.reference, self.candidate)

    def visit(self, server: Server, is_reference: bool) -> None:
        """Collects from one boot."""
        self._side(is_reference).append(self.comparison.collect(self._visit_to(server, is_reference)))

    def visit_together(self, servers: Mapping[bool, Server]) -> None:
        """Collects from a boot of each side at once. The servers are by whether they are the reference."""
        assert self.comparison.collect_together
        visits = [self._visit_to(server, is_reference) for is_reference, server in servers.items()]
        for visit, data in zip(visits, self.comparison.collect_together(visits), strict=True):
            self._side(visit.is_reference).append(data)

    def _visit_to(self, server: Server, is_reference: bool) -> Visit[Any]:
        return Visit(server, random.Random(self.seed), is_reference, tuple(self.reference), tuple(self.candidate))

    def _side(self, is_reference: bool) -> list[Any]:
        return self.reference if is_reference else self.candidate


def collect_alone(
    session: RigSession, test: TestContext, comparisons: Sequence[RepeatedComparison[Any]], old: Launch, new: Launch
) -> list[Collected]:
    """Boots the sides for these comparisons alone, in the order A, B, B, A."""
    all_collected = [Collected.begin(comparison, test) for comparison in comparisons]
    in_order = sorted(all_collected, key=lambda collected: collected.comparison.position)
    used: set[str] = set()

    def boot(launch: Launch, is_reference: bool, waiting: Sequence[Collected]) -> None:
        # A boot that has served once is not used again, or it would be compared with itself.
        is_new_boot = launch.key in used
        for collected in waiting:
            fresh = is_new_boot or collected.comparison.position <= Position.FRESH
            deployment = session.deploy(launch, test, fresh=fresh)
            collected.visit(Server(deployment, launch, test, session.issued), is_reference)
            used.add(launch.key)
            is_new_boot = False

    order = [True, False]
    while any(collected.lacks(side) for collected in in_order for side in order):
        for is_reference in order:
            waiting = [collected for collected in in_order if collected.lacks(is_reference)]
            boot(old if is_reference else new, is_reference, waiting)
        order.reverse()
    for collected in in_order:
        while session.time_left > 0 and (more := collected.more()):
            for extra in more:
                boot(extra.launch or (old if extra.is_reference else new), extra.is_reference, [collected])
    return all_collected
