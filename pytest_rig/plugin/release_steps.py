"""What a release does around its tests: it rehearses, boots A, B, B, A within a budget, and gives the rig back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_rig.config.gates import Stage
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.plan.launch import Request, has_variant, resolve
from pytest_rig.plan.stand_in import serves_alike
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.plugin.downtime import Downtime
from pytest_rig.plugin.repeating import repeatable
from pytest_rig.plugin.rig_test import RigTest
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.budget import DEFAULT_DOWNTIME, LIVE_TEST_WEIGHT, Pace, for_a_sample
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rehearsal import find_stand_in
from pytest_rig.runtime.repeatable import RepeatableTest
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.session import RigNeeded, RigSession
from pytest_rig.runtime.shared_boots import SharedBoots


class ReleaseSteps:
    """Prepares the rig for each test of a release, in the tests' order."""

    def __init__(
        self,
        session: RigSession,
        cases: Sequence[RigTest],
        deadline: Deadline,
        context_of: Callable[[RigTest], TestContext],
        say: Callable[[str], None],
        runs: Path,
    ) -> None:
        """`context_of` always gives a test the same context. `runs` is the folder of earlier runs."""
        self.downtime: Downtime | None = None
        """Known from the first test on the rig's own launch."""
        self._serves_alike = False
        """Whether what the stand-in's server answers also holds for the real one."""
        self._rehearsed: set[object] = set()
        """The `twin_key` of each test that the stand-in has decided."""
        self._session = session
        self._cases = cases
        self._deadline = deadline
        self._context_of = context_of
        self._say = say
        self._runs = runs
        self._stand_in: RigConfig | NotApplicable | None = None
        self._shared: SharedBoots | None = None
        self._live_allowance = Allowance()
        self._without_rig: set[RigTest] = set()
        """The tests that are known to boot nothing."""
        self._has_collected = False
        self._is_given_back = False

    def stand_in(self, case: RigTest) -> RigConfig:
        """The rig of the rehearsal, which is found at the first call. Raises NotApplicable if there is none."""
        if self._stand_in is None:
            asker = self._context_of(case)
            own = TestContext("stand-in", asker.seed, asker.folder, asker.origin, asker.say)
            try:
                self._stand_in = find_stand_in(self._session, own)
            except NotApplicable as reason:
                self._stand_in = reason
                self._session.lease.notes.append(f"nothing was rehearsed: {reason}")
            else:
                self._serves_alike = serves_alike(self._session.config, self._stand_in)
                self._say("rehearsing on a generated model")
        if isinstance(self._stand_in, NotApplicable):
            raise self._stand_in
        return self._stand_in

    def note_rehearsed(self, case: RigTest) -> None:
        """Notes that the stand-in has decided this test."""
        self._rehearsed.add(case.twin_key)

    def is_covered_by_rehearsal(self, case: RigTest) -> bool:
        """Whether this test of the real launch has been decided on the stand-in, in a way that holds for it too."""
        if case.on_stand_in or case.twin_key not in self._rehearsed:
            return False
        # A test that boots a generated model of its own would only do the same again.
        return not case.takes_the_live_server or self._serves_alike

    def _allowance_for(self, case: RigTest) -> Allowance:
        """That of a test on the rig's own launch. One that was rehearsed on the live server repeats just a sample."""
        if case.takes_the_live_server and self.is_covered_by_rehearsal(case):
            return for_a_sample(self._live_allowance)
        return self._live_allowance

    def prepare(self, case: RigTest, rig: Rig, is_settled: Callable[[RigTest], bool]) -> None:
        """Gets the rig ready for a test on its own launch, and gives the test's `rig` its allowance or its data.

        `is_settled` tells the tests that will not run, as they are rehearsed or carried over.
        """
        before = self._shared.seconds if self._shared else 0.0
        try:
            self._prepare(case, rig, is_settled)
        finally:
            if self._shared:
                rig.test.shared_seconds -= self._shared.seconds - before

    def _prepare(self, case: RigTest, rig: Rig, is_settled: Callable[[RigTest], bool]) -> None:
        later = self._cases[self._cases.index(case) :]
        if self.downtime is None:
            self._begin([each for each in later if not each.needs.skip_reason and not is_settled(each)])
        if shared := self._shared:
            if case.stage >= Stage.COMPARISON:
                self._finish_collecting(shared)
            elif case.stage >= Stage.BASELINE:
                shared.visit(is_reference=False)  # before this test boots the baseline, for the order A, B, B, A
            elif case.takes_the_plain_candidate and not self._session.is_running(rig.plan()):
                shared.visit(is_reference=False)
            rig.shared_boots = shared
            if case.fits_budget or rig.test in shared:
                rig.test.allowance = self._allowance_for(case)
            assert self.downtime
            if case.stage >= Stage.COMPARISON and self.downtime.has_time_to_restore(shared.pace):
                self._give_back_unless_needed(later, is_settled)

    def tests_ahead(self, case: RigTest, is_settled: Callable[[RigTest], bool]) -> list[RepeatableTest]:
        """The tests that the baseline may be asked about after this one. Empty unless boots are being saved."""
        if not self._shared or not _runs_live(case):
            return []
        left = self._session.left_for_baseline
        tests = [test for test in left if test.skip_reason and not test.on_stand_in and test.cell is None]
        for later in self._cases[self._cases.index(case) + 1 :]:
            if _runs_live(later) and not is_settled(later) and (test := repeatable(later.item, later.needs)):
                tests.append(dataclasses.replace(test, allowance=self._allowance_for(later)))
        return tests

    def _begin(self, cases: Sequence[RigTest]) -> None:
        """Plans the shared boots, stops production, and collects from the first boot of each side."""
        session = self._session
        session.lock()
        session.stop_live()
        beyond_budget = [case for case in cases if not case.fits_budget and case.stage > Stage.LAUNCH]
        downtime = self.downtime = Downtime(session, self._deadline, share=0.5 if beyond_budget else 1.0)
        shared = self._enter_comparisons(cases)
        if shared is None:
            session.take()
            return

        with session.or_broken():
            line = downtime.forecast(resolve(session.config, Request(BASELINE)), self._runs)
        needs_longer = bool(beyond_budget or session.config.router)
        if needs_longer and self._deadline.at is None:
            line += ", and longer for the rig's own cells, gates or router"
        self._say(line)
        session.take()

        work = shared.work(LIVE_TEST_WEIGHT * sum(map(_runs_live, cases)))

        def size(pace: Pace) -> Callable[[float], Allowance]:
            downtime.require(pace, work.least_seconds(pace))
            if not needs_longer:
                downtime.enforce(pace)
            allowance_for = functools.partial(work.allowance, pace=pace, seconds=downtime.left(pace))
            self._live_allowance = allowance_for(LIVE_TEST_WEIGHT)
            return allowance_for

        with session.or_broken():
            shared.begin(size)
        self._shared = shared
        shared.visit(is_reference=False)

    def _enter_comparisons(self, cases: Sequence[RigTest]) -> SharedBoots | None:
        """Runs each test that shares its boots up to its `compare`. Returns None if no comparison can share."""
        session = self._session
        if not has_variant(session.config, BASELINE):
            return None
        shared = SharedBoots(session, *(resolve(session.config, Request(side)) for side in (BASELINE, CANDIDATE)))
        for case in cases:
            test = repeatable(case.item, case.needs) if case.shares_boots else None
            if test is None:
                continue
            rig = Rig(session, self._context_of(case), case.cell)
            rig.shared_boots = shared
            rig.judge.goes_on = True
            # The real figures come with the first boot. Until then, a check only needs to see that there is a limit.
            rig.test.allowance = Allowance(DEFAULT_DOWNTIME)
            try:
                with session.only_planning():
                    test.run(rig)
            except RigNeeded:
                needs_the_rig = rig.test not in shared
            except Exception:  # the test raises it again when it runs
                needs_the_rig = False
            else:
                needs_the_rig = False
            rig.test.begin_again()
            if not needs_the_rig:
                self._without_rig.add(case)
        return None if shared.is_empty else shared

    def _finish_collecting(self, shared: SharedBoots) -> None:
        """Makes the shared boots that are still due, and those that settle a result."""
        if self._has_collected:
            return
        self._has_collected = True
        downtime = self.downtime
        assert downtime
        # Only a candidate that is far slower than the baseline uses up the time, and one boot shows that.
        while shared.seconds < downtime.total:
            if not shared.visit(is_reference=False) and not shared.visit(is_reference=True):
                break
        shared.settle(lambda: downtime.left(shared.pace))

    def _give_back_unless_needed(self, cases: Sequence[RigTest], is_settled: Callable[[RigTest], bool]) -> None:
        """Restores production, if these tests only compare what was collected."""
        if self._is_given_back:
            return
        for case in cases:
            boots_nothing = case.needs.skip_reason or case.needs.runs_last or case in self._without_rig
            if not boots_nothing and not is_settled(case):
                return
        self._is_given_back = True
        self._session.give_back(self._context_of(cases[0]))


def _runs_live(case: RigTest) -> bool:
    """Whether the test runs within the budget, on whichever boot of the candidate is up."""
    return case.fits_budget and case.takes_the_plain_candidate and not case.needs.skip_reason
