"""One rig's part of a run: its session, its deadline, and what its tests so far mean for the later ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.decision.blocking import EarlyEnd, FailedGates, may_be_accepted_later
from pytest_rig.decision.failures import Rules
from pytest_rig.decision.release import is_decided, is_regression
from pytest_rig.plan.launch import has_variant
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.plugin.release_steps import ReleaseSteps
from pytest_rig.plugin.rig_test import RigTest
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.record.contents import file_name
from pytest_rig.record.evidence import rig_facts
from pytest_rig.record.model import SkippedBy, TestRecord
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.session import RigSession


class RigRun:
    def __init__(
        self,
        rig: RigConfig,
        settings: Settings,
        run: Run,
        cases: Sequence[RigTest],
        say: Callable[[str], None],
        doing: Callable[[str], None],
    ) -> None:
        """`cases` are the rig's selected tests, in their order. `say` shows a line, and `doing` a test's phase."""
        self.deadline = Deadline(rig, run.origin, settings.deadline)
        expected = {repr(request): request for case in cases for request in case.expected_launches}
        self.session = RigSession(
            rig,
            run.folder / "logs" / rig.name,
            list(expected.values()),
            origin=run.origin,
            wait=settings.wait,
            deadline=self.deadline.for_agents,
            say=say,
            compares_builds=any(case.needs.any_boot and not case.needs.skip_reason for case in cases),
        )
        self.release: ReleaseSteps | None = None
        if settings.is_release:
            self.release = ReleaseSteps(self.session, cases, self.deadline, self.context_of, say, settings.root / RUNS)
        self.is_released = False
        self._settings = settings
        self._run = run
        self._cases = cases
        self._doing = doing
        self._contexts: dict[RigTest, TestContext] = {}
        self._boots_reported = 0
        self._failed_gates = FailedGates(settings.gates)
        self._early_end = EarlyEnd()
        self._why_unusable: str | None = None
        self._undecided_in_rehearsal: str | None = None

    def rules_for(self, case: RigTest) -> Rules:
        gates = [self._settings.gates[name] for name in case.gates]
        return Rules(gates, self._settings.is_release, has_variant(case.rig, BASELINE), self._settings.accepted)

    def context_of(self, case: RigTest) -> TestContext:
        """The test's context, until `note` is told of its end. A release may use it before the test begins."""
        if case not in self._contexts:
            name = case.item.name
            number = self._cases.index(case) + 1
            folder = self.session.hosts.folder / f"test-{number:03}-{file_name(name.partition('[')[0])}"
            test = self._contexts[case] = TestContext(name, self._run.seed, folder, self._run.origin, self._doing)
            test.gates = frozenset(case.gates)
            test.time_share = self._time_share(case)
        return self._contexts[case]

    def is_rehearsed(self, case: RigTest) -> bool:
        """Whether the stand-in has decided this test, so that the real launch is spared it."""
        return self.release is not None and not case.is_repeated and self.release.is_covered_by_rehearsal(case)

    def _time_share(self, case: RigTest) -> float:
        """The share of the time until the deadline that a test may take: an equal one for each open-ended gate left."""
        if not self._open_ended_gates([case]):
            return 1.0
        return 1 / len(self._open_ended_gates(self._cases[self._cases.index(case) :]))

    def _open_ended_gates(self, cases: Sequence[RigTest]) -> set[str]:
        names = {name for case in cases if not case.needs.skip_reason for name in case.gates}
        return {name for name in names if self._settings.gates[name].open_ended}

    def news(self) -> Mapping[str, object]:
        """The rig's facts for the record, with the boots since the last call. Once it is given back, with all boots."""
        already_reported = 0 if self.is_released else self._boots_reported
        self._boots_reported = len(self.session.boots)
        facts = dict(rig_facts(self.session, already_reported, at_the_end=self.is_released))
        lease = self.session.lease
        has_stopped_nothing = self.session.config.production and not lease.has_interrupted_production
        facts["downtime"] = 0.0 if has_stopped_nothing else round(lease.downtime, 1)
        own = [boot for boot in self.session.boots if boot.launch.variant == CANDIDATE and not boot.launch.rehearsal]
        facts["depth"] = max((boot.depth for boot in own), default=0) or None
        if self.release and self.release.downtime and self.release.downtime.least:
            facts["least_downtime"] = round(self.release.downtime.least, 1)
        return facts

    def why_blocked(self, case: RigTest) -> str | None:
        """Why the test must not run after what the earlier ones found, or None."""
        if reason := self._why_unusable or self._failed_gates.reason(case.gates):
            return reason
        if self._undecided_in_rehearsal and not case.on_stand_in:
            return f"the rehearsal has left {self._undecided_in_rehearsal} undecided, so production is not stopped"
        return self._early_end.reason(case.stage, on_stand_in=case.on_stand_in) if self.release else None

    def note(self, case: RigTest, test: TestRecord) -> None:
        """Takes in the verdict of a test that has ended."""
        self._contexts.pop(case, None)
        is_left_over = test.skipped_by is SkippedBy.REHEARSAL or test.verdict in (Verdict.BLOCKED, Verdict.NOT_RUN)
        if self.release and case.on_stand_in and not is_left_over:
            self.release.note_rehearsed(case)
            # With no baseline there is no verdict to miss, and the run is to say what works.
            if has_variant(case.rig, BASELINE) and not is_decided(test) and not is_regression(test):
                self._undecided_in_rehearsal = test.name
        if self.release:
            is_a_trade = may_be_accepted_later(test, self._settings.gates)
            self._early_end.note(test, case.stage, is_a_trade=is_a_trade)
            if is_a_trade:
                return
        self._failed_gates.note(test)
        lost_a_host = any(finding.cause == Cause.HOST_LOST for finding in test.findings)
        if (self.session.broken or lost_a_host) and test.cause and not self._why_unusable:
            self._why_unusable = f"rig {test.rig} cannot be used ({test.cause})"
