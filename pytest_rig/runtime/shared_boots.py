"""The boots that a release's comparisons share: A, B, B, A, each serving every comparison that needs it."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_rig.core.outcomes import OUT_OF_TIME, Cause, RigFault
from pytest_rig.hosts.telemetry import Window
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime import watch
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.budget import Pace, Work
from pytest_rig.runtime.collecting import Collected
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.neighbours import Crowded, Neighbours, why_apart
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigSession
from pytest_rig.runtime.slots import erase_slots
from pytest_rig.runtime.visits import ExtraBoot, Position, RepeatedComparison
from pytest_rig.runtime.warm_up import warm_up

_MARGIN = 1.08
_FAR_SLOWER = 3
"""A candidate that uses up the budget is slower if it has taken this many times as long as the baseline."""
_LEAST_DELAY = 30.0
"""Seconds. It must also have lost this much, as a short visit is easily delayed."""


@dataclass(eq=False)
class _Claim:
    """One comparison's part in the shared boots."""

    collected: Collected
    test: TestContext
    """The first test that asked for it."""
    window: Window
    """The memory readings of that test's visits."""
    allowance: Allowance = dataclasses.field(default_factory=Allowance)
    error: Exception | None = None
    """What ended its collecting. It is raised when its test runs."""
    first_visit: float = 0.0
    """The seconds that the baseline's first boot took for it."""
    longest_visit: float = 0.0
    """Seconds."""
    seconds: float = 0.0
    """Those of all its visits, and its part of their boots."""

    @property
    def comparison(self) -> RepeatedComparison[Any]:
        return self.collected.comparison


class SharedBoots:
    """Collects ahead of time for the tests that have entered their comparisons, and keeps the data until they run."""

    def __init__(self, session: RigSession, old: Launch, new: Launch) -> None:
        self.pace: Pace | None = None
        """Known once the baseline has booted."""
        self.seconds = 0.0
        """How long the shared boots have taken so far."""
        self._session = session
        self._old = old
        self._new = new
        self._claims: list[_Claim] = []
        self._entries: dict[TestContext, list[tuple[RepeatedComparison[Any], _Claim]]] = {}
        self._warm_up_lengths: list[int] | None = None
        self._neighbours: Neighbours | None = None
        """None if the two sides are never to be alive at once."""

    def enter(self, test: TestContext, comparisons: Sequence[RepeatedComparison[Any]], *sides: Launch) -> bool:
        """Takes on a test's comparisons of the reference and the candidate, if they can share. Returns whether."""
        is_of_our_launches = [side.key for side in sides] == [self._old.key, self._new.key]
        if not is_of_our_launches or any(each.position is Position.ALONE for each in comparisons):
            return False
        window = Window(self._session.hosts.telemetry.idle_free)
        self._entries[test] = [(each, self._claim_for(each, test, window)) for each in comparisons]
        return True

    def _claim_for(self, comparison: RepeatedComparison[Any], test: TestContext, window: Window) -> _Claim:
        for claim in self._claims:
            if comparison.key is not None and claim.comparison.key == comparison.key:
                return claim
        claim = _Claim(Collected.begin(comparison, test), test, window)
        self._claims.append(claim)
        self._claims.sort(key=lambda each: each.comparison.position)
        return claim

    def __contains__(self, test: TestContext) -> bool:
        return test in self._entries

    @property
    def is_empty(self) -> bool:
        return not self._claims

    def work(self, other_weight: float) -> Work:
        """All that there is to do once the first boot is ready. `other_weight` is that of the tests that run live."""
        comparisons = [claim.comparison for claim in self._claims]
        reference_boots = max(each.reference_boots for each in comparisons)
        candidate_boots = max(each.candidate_boots for each in comparisons)
        weight = sum(each.weight * (each.reference_boots + each.candidate_boots) for each in comparisons)
        spare_weight = max((each.weight for each in comparisons if each.may_confirm), default=0)
        return Work(reference_boots + candidate_boots - 1, weight + other_weight, spare_weight)

    def begin(self, size: Callable[[Pace], Callable[[float], Allowance]]) -> None:
        """Boots the baseline, and lets every comparison collect. Given the pace, `size` gives allowances by weight.

        Raises the fault of a baseline that does not boot, as nothing can be shown without it.
        """
        with self._timed():
            self._boot(self._old, self._claims)
            if error := self._claims[0].error:
                raise error
            assert self.pace
            if why_apart(self._session, [self._old, self._new]) is None:
                self._neighbours = Neighbours(self._session)
            allowance_for = size(self.pace)
            for claim in self._claims:
                claim.allowance = allowance_for(claim.comparison.weight)
            self._visit_all(self._old, True, self._claims)

    def visit(self, *, is_reference: bool) -> bool:
        """Boots that side anew if a comparison still lacks it, and leaves it running. Returns whether it did."""
        waiting = [claim for claim in self._claims if not claim.error and claim.collected.lacks(is_reference)]
        if not is_reference:  # the reference goes first, and sets the work
            waiting = [claim for claim in waiting if claim.collected.reference]
        # A boot that the deadline cuts off would take the results of the earlier ones with it.
        is_optional = all(claim.collected.candidate for claim in waiting)
        if not waiting or (is_optional and self._seconds_for(waiting) > self._session.time_left):
            return False
        if self._session.hosts.alarm.is_out_of_time:
            return False
        self._serve(ExtraBoot(is_reference), waiting)
        return True

    def _seconds_for(self, claims: Sequence[_Claim], share: float = 1.0) -> float:
        """How long a boot that serves these claims may take, by the earlier ones."""
        boot_seconds = self.pace.boot_seconds if self.pace else 0
        return _MARGIN * (boot_seconds + share * sum(claim.longest_visit for claim in claims))

    def settle(self, time_left: Callable[[], float]) -> None:
        """Makes the further boots that comparisons ask for, for as long as they fit in the time that is left."""
        # One that needs a boot or two to confirm a fault goes before one that could use any number.
        for claim in sorted(self._claims, key=lambda each: (not each.comparison.may_confirm, each.comparison.weight)):
            while not claim.error and claim.collected.reference and claim.collected.candidate:
                try:
                    more = claim.collected.more()
                except Exception as error:
                    claim.error = error
                    break
                seconds = sum(self._seconds_for([claim], extra.share) for extra in more)
                if not more or seconds > time_left():
                    break
                # Should the two crowd each other after all, there must be time to boot them in turn.
                if 2 * seconds <= time_left() and self._can_serve_together(more, claim):
                    self._serve_together(more, claim)
                    continue
                for extra in more:
                    if not claim.error:
                        self._serve(extra, [claim])

    def _launch_of(self, boot: ExtraBoot) -> Launch:
        return boot.launch or (self._old if boot.is_reference else self._new)

    def _can_serve_together(self, boots: Sequence[ExtraBoot], claim: _Claim) -> bool:
        """Whether these are a boot of each side, and both can be alive at once."""
        is_a_pair = sorted(boot.is_reference for boot in boots) == [False, True]
        if not is_a_pair or not claim.comparison.collect_together or not self._neighbours:
            return False
        return self._neighbours.fit_together([self._launch_of(boot) for boot in boots])

    def _serve_together(self, boots: Sequence[ExtraBoot], claim: _Claim) -> None:
        """Boots both sides, and lets the comparison collect. If they crowd each other, it gets nothing from them."""
        neighbours = self._neighbours
        assert neighbours
        # What two launches take together says nothing of either, so the test gets no readings of memory.
        with self._timed(), self._on_behalf_of([claim], reads_memory=False) as test:
            try:
                with neighbours.together(test):
                    servers = neighbours.boot_all([self._launch_of(boot) for boot in boots], test)
                    for server in servers:
                        warm_up(server, self._warm_up_lengths)
                        erase_slots(server.deployment)
                    neighbours.require_no_interference(servers)
                    sides = [boot.is_reference for boot in boots]
                    claim.collected.visit_together(dict(zip(sides, servers, strict=True)))
            except Crowded as crowded:
                self._neighbours = None
                self._session.lease.notes.append(f"further boots were made in turn: {crowded}")

    def _serve(self, boot: ExtraBoot, claims: Sequence[_Claim]) -> None:
        launch = self._launch_of(boot)
        with self._timed():
            if self._boot(launch, claims):
                self._visit_all(launch, boot.is_reference, claims)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Around a shared boot. Its memory readings are none of the running test's."""
        start = time.monotonic()
        try:
            with self._session.hosts.telemetry.aside():
                yield
        finally:
            self.seconds += time.monotonic() - start

    def _boot(self, launch: Launch, claims: Sequence[_Claim]) -> bool:
        """Boots and warms a launch, and returns whether that worked. If not, the fault ends all these claims."""
        session = self._session
        start = time.monotonic()
        with self._on_behalf_of(claims) as test:
            server = Server(session.deploy(launch, test, fresh=True), launch, test, session.issued)
            self._warm_up_lengths, *rates = warm_up(server, self._warm_up_lengths)
            if self.pace is None:
                self.pace = Pace(time.monotonic() - start, *rates)
            return True
        return False

    def _visit_all(self, launch: Launch, is_reference: bool, claims: Sequence[_Claim]) -> None:
        session = self._session
        began = time.monotonic()
        for number, claim in enumerate(claims, 1):
            if not session.is_serving:
                return  # the others get a new boot, in which they are warm and in their order again
            start = time.monotonic()
            claim.test.allowance = claim.allowance
            claim.test.say(f"{launch}: {claim.test.name.partition('[')[0]}")
            with self._on_behalf_of([claim]) as test:
                deployment = session.deploy(launch, test)
                claim.collected.visit(Server(deployment, launch, test, session.issued), is_reference)
                watch.sync(deployment)
                if self._neighbours:
                    self._neighbours.measure(deployment)
            seconds = time.monotonic() - start
            claim.first_visit = claim.first_visit or seconds
            claim.longest_visit = max(claim.longest_visit, seconds)
            alarm = session.hosts.alarm
            is_cut_off = alarm.is_out_of_time and not session.is_serving
            if is_cut_off and not is_reference and (claim.error is None or _is_out_of_time(claim.error)):
                claim.error = _if_far_slower(alarm.budget_ends - began, claims[:number]) or claim.error

    @contextlib.contextmanager
    def _on_behalf_of(self, claims: Sequence[_Claim], *, reads_memory: bool = True) -> Iterator[TestContext]:
        """Gives these claims the block's boots, memory readings and error. It yields the test to do the work with."""
        session = self._session
        windows = {id(claim.window): claim.window for claim in claims if reads_memory}.values()
        first = claims[0].test
        start = time.monotonic()
        for window in windows:
            session.hosts.telemetry.open(window)
        try:
            yield first
        except Exception as error:
            for claim in claims:
                has_a_pair = claim.collected.reference and claim.collected.candidate
                if not (has_a_pair and _is_out_of_time(error)):
                    claim.error = error
            if _is_out_of_time(error):
                session.expect_the_fault()
            # A server that has stalled may still be at work on a request that nobody waits for.
            has_stalled = isinstance(error, RigFault) and error.finding.cause is Cause.STALLED
            if has_stalled or not session.is_serving:
                session.stop_live()
        finally:
            session.hosts.sample()
            for window in windows:
                session.hosts.telemetry.close(window)
            for claim in claims:
                claim.seconds += (time.monotonic() - start) / len(claims)
                claim.test.share_boots_of(first)
                claim.test.leave_all()

    def window_of(self, test: TestContext) -> Window:
        """The memory readings of the visits on which a test's result rests."""
        claims = [claim for _, claim in self._entries[test]]
        own = [claim for claim in claims if claim.test is test]
        return (own or claims)[0].window

    def take(self, test: TestContext) -> list[Collected]:
        """What was collected for a test's comparisons, which then leaves. Raises what ended the collecting."""
        entries = self._entries.pop(test)
        for _, claim in entries:
            test.share_boots_of(claim.test)
        test.shared_seconds += sum(claim.seconds for claim in self._claims if claim.test is test)
        for _, claim in entries:
            if claim.error:
                raise claim.error
            if not (claim.collected.reference and claim.collected.candidate):
                raise RigFault.of(None, "no time was left to compare the two builds", key="no-time")
        return [dataclasses.replace(claim.collected, comparison=comparison) for comparison, claim in entries]


def _is_out_of_time(error: Exception | None) -> bool:
    return isinstance(error, RigFault) and error.finding.key == OUT_OF_TIME.key


def _if_far_slower(seconds: float, claims: Sequence[_Claim]) -> RigFault | None:
    """The fault of a candidate that has spent so long on these claims without finishing them, if it is one."""
    on_baseline = sum(claim.first_visit for claim in claims)
    if seconds < max(_FAR_SLOWER * on_baseline, on_baseline + _LEAST_DELAY):
        return None
    message = f"in {seconds:.0f} s, the candidate has not finished what the baseline did in {on_baseline:.0f} s"
    return RigFault.of(Cause.SLOWER, message, key="uses-up-the-budget")
