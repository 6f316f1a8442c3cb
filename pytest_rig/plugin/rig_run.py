"""One rig's part of a run: its session, its failed gates and its deadline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause
from pytest_rig.decision.blocking import Blockade
from pytest_rig.plugin.collection import Collection, RigTest
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.plugin.release import EarlyEnd
from pytest_rig.plugin.running import RunningTest
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.record.evidence import rig_facts
from pytest_rig.runtime.release_run import ReleaseRun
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
        self.deadline = Deadline(rig, run.origin, settings.deadline)
        expected = {repr(request): request for case in cases for request in Collection.expected(case)}
        self.session = RigSession(
            rig,
            run.folder / "logs" / rig.name,
            list(expected.values()),
            origin=run.origin,
            wait=settings.wait,
            deadline=self.deadline.for_agents,
            say=say,
            compares_builds=any(case.needs.any_boot and not case.needs.lack for case in cases),
        )
        self.session.release_run = ReleaseRun() if settings.is_release else None
        self.count = 0
        self.is_released = False
        self._known_boots = 0
        self._blockade, self._early_end = Blockade(settings.gates), EarlyEnd(settings.gates, rig)
        self._out_of_service: str | None = None

    def news(self) -> Mapping[str, object]:
        """For the ledger: the rig's facts, with the boots since it was last told. At the end, with all."""
        known, self._known_boots = 0 if self.is_released else self._known_boots, len(self.session.boots)
        return rig_facts(self.session, known, at_the_end=self.is_released)

    def blockage(self, case: RigTest) -> str | None:
        return self._out_of_service or self._blockade.reason(case.gates) or self._early_end.reason(case.gates)

    def note(self, running: RunningTest) -> None:
        record = running.record
        self._blockade.note(record.gates, record.verdict, [finding.cause for finding in running.findings])
        if self.session.release_run:
            running.offer_to_baseline()
            self._early_end.note(record)
        lost = any(finding.cause is Cause.HOST_LOST for finding in running.findings)
        if (self.session.broken or lost) and record.cause and not self._out_of_service:
            self._out_of_service = f"rig {record.rig} cannot be used ({record.cause})"
