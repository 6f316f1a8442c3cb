"""One rig's part of a run: its session, its deadline, and what its tests so far mean for the later ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pytest_rig.config.gates import release_stages
from pytest_rig.config.rig import BASELINE, RigConfig
from pytest_rig.core.outcomes import Cause
from pytest_rig.decision.blocking import EarlyEnd, FailedGates, may_be_accepted_later
from pytest_rig.decision.failures import Rules
from pytest_rig.plan.launch import has_variant
from pytest_rig.plugin.collection import RigTest
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.record.evidence import rig_facts
from pytest_rig.record.model import TestRecord
from pytest_rig.runtime.session import RigSession


class RigRun:
    def __init__(
        self,
        rig: RigConfig,
        settings: Settings,
        run: Run,
        cases: Sequence[RigTest],
        say: Callable[[str], None],
    ) -> None:
        """`cases` are the rig's selected tests, in their order. `say` shows a line to the user."""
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
        self.tests_begun = 0
        self.is_released = False
        self._settings = settings
        self._cases = cases
        self._boots_reported = 0
        self._failed_gates = FailedGates(settings.gates)
        self._early_end = EarlyEnd(release_stages(settings.gates, rig))
        self._why_unusable: str | None = None

    def rules_for(self, case: RigTest) -> Rules:
        gates = [self._settings.gates[name] for name in case.gates]
        return Rules(gates, self._settings.is_release, has_variant(case.rig, BASELINE), self._settings.accepted)

    def time_share(self, case: RigTest) -> float:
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
        return rig_facts(self.session, already_reported, at_the_end=self.is_released)

    def why_blocked(self, case: RigTest) -> str | None:
        """Why the test must not run after what the earlier ones found, or None."""
        return self._why_unusable or self._failed_gates.reason(case.gates) or self._early_end.reason(case.gates)

    def note(self, test: TestRecord) -> None:
        """Takes in the verdict of a test that has ended."""
        if self._settings.is_release and may_be_accepted_later(test, self._settings.gates):
            return
        self._failed_gates.note(test)
        if self._settings.is_release:
            self._early_end.note(test)
        lost_a_host = any(finding.cause == Cause.HOST_LOST for finding in test.findings)
        if (self.session.broken or lost_a_host) and test.cause and not self._why_unusable:
            self._why_unusable = f"rig {test.rig} cannot be used ({test.cause})"
