"""One test on one rig, from its first fixture to its entry in the record."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from pathlib import Path

import pytest

from pytest_rig.config.protocol import KnownFailure
from pytest_rig.config.rig import CANDIDATE
from pytest_rig.core.outcomes import Cause, DeadlineReached, Finding, NotApplicable, RigFault, Verdict, worst
from pytest_rig.decision.blocking import excuses, listing
from pytest_rig.plugin.collection import RigTest
from pytest_rig.plugin.release import REPEATED, ask_about_failure, repeatable
from pytest_rig.plugin.verdicts import findings_in
from pytest_rig.record.evidence import Evidence, masked
from pytest_rig.record.model import FindingRecord, TestRecord
from pytest_rig.record.resume import basis
from pytest_rig.record.sources import Sources
from pytest_rig.runtime.ceilings import memory_result
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig, SafetyFloor
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigSession


class Decided(Exception):
    """The test's verdict is settled without running it."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.verdict = verdict


class RunningTest:
    def __init__(
        self, case: RigTest, session: RigSession, test: TestContext, run_folder: Path, sources: Sources
    ) -> None:
        self._sources = sources
        self.case, self.session, self.test = case, session, test
        self.rig = Rig(session, test, case.cell)
        self.judge = self.rig.judge
        self.evidence = Evidence(run_folder, test, session.hosts.secrets)
        self.record = case.blank()
        self.record.started = time.time()
        self.findings: list[Finding] = []
        self._window = session.hosts.telemetry.open()
        self.safety_floor = SafetyFloor(session, self._window)
        self.has_begun = False
        """It was neither skipped, blocked nor carried over."""
        self.is_a_rerun = False
        self._is_open = True

    @functools.cached_property
    def server(self) -> Server:
        return self.rig.serve(self.rig.resolve(self.case.needs.request), fresh=self.case.needs.fresh)

    def close(self, *, had_error: bool) -> list[Finding]:
        """What happened to the launch unseen by the test, and what the telemetry shows against its bars."""
        if not self._is_open:
            return []
        self._is_open = False
        hosts = self.session.hosts
        try:
            if self.has_begun:
                self.session.look_after_live(self.test)
            if self.test.deployments and not self.session.is_serving:
                hosts.sample()
            faults = self.test.faults
        finally:
            hosts.telemetry.close(self._window)
        if not self.test.deployments:
            return faults
        result = memory_result(hosts, self._window, self.test)
        missed = self.judge.rule(result, {})
        return faults or [finding for finding in missed if not (had_error and finding.cause is Cause.NOT_MEASURED)]

    def unreported(self, *, look: bool = False) -> list[Finding]:
        """What must fail the test whatever it has seen or caught. With `look`, also what has happened since `close`."""
        found = list(self.judge.raised)
        if look and self.has_begun and not self.session.hosts.alarm.past_deadline:
            self.session.look_after_live(self.test)
            found += self.test.faults
            with contextlib.suppress(RigFault):  # a lost host is among the faults already
                launches = {each.launch.key: each.launch for each in self.test.deployments}.values()
                found += [finding for launch in launches for finding in self.session.provenance.changed_inputs(launch)]
        return [finding for finding in dict.fromkeys(found) if finding not in self.findings]

    def take_in(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """Folds one phase's outcome into the verdict."""
        record = self.record
        if self.findings and isinstance(error, NotApplicable | pytest.skip.Exception):
            return
        if isinstance(error, Decided | NotApplicable | DeadlineReached):
            verdict = {NotApplicable: Verdict.SKIPPED, DeadlineReached: Verdict.INTERRUPTED}.get(type(error))
            record.verdict = error.verdict if isinstance(error, Decided) else verdict or Verdict.SKIPPED
            record.message = "ended for --rig-deadline" if isinstance(error, DeadlineReached) else str(error)
        elif isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            record.verdict = Verdict.SKIPPED if isinstance(error, pytest.skip.Exception) else Verdict.KNOWN_FAILURE
            record.message = str(error.msg)
        elif error is not None:
            self.findings = list(RigFault(*dict.fromkeys([*self.findings, *findings_in(error)])).findings)
            self._rule(getattr(report, "wasxfail", None))
        elif report.when == "call" and report.failed:  # a strict xfail that passed
            self.findings = [Finding(Cause.ASSERTION, str(report.longrepr))]
            self._rule(None)
        elif report.when == "call" and not self.findings:  # a subtest may have failed
            record.verdict = Verdict.PASS
            if entry := listing(self.case.rig.known_failures, record.id):
                record.notes.append(f"passes now, but is listed as a known failure: {entry.reason}")

    def _rule(self, xfail_reason: str | None) -> None:
        record, first = self.record, self.findings[0]
        record.verdict = worst(finding.verdict for finding in self.findings)
        record.cause, record.process = first.cause, first.process
        record.findings = [FindingRecord.of(finding) for finding in self.findings]
        record.message = "\n".join(map(str, self.findings))
        entry = listing(self.case.rig.known_failures, record.id)
        if entry is None and xfail_reason is not None:
            entry = KnownFailure(test=record.id, reason=xfail_reason or "marked xfail")
        is_shared = self.session.release_run and {*self.findings} <= {*self.test.shared}
        if entry is None and is_shared and "gate_r" not in record.gates:
            entry = KnownFailure(test=record.id, reason="the baseline fails in the same way")
        if is_shared and not first.cause:
            record.verdict, record.findings = Verdict.SKIPPED, []
            record.message = f"neither build can show it: {first.message}"
        if entry and first.cause and excuses(entry, self.findings):
            record.verdict = Verdict.KNOWN_FAILURE
            record.message = f"{entry.reason}\n{record.message}"

    def consult_baseline(self, error: BaseException) -> None:
        """In a run of gate_release, about a failure that nobody has listed."""
        case, is_listed = self.case, listing(self.case.rig.known_failures, self.record.id)
        is_a_failure = isinstance(error, RigFault | AssertionError | pytest.fail.Exception)
        if is_a_failure and self.has_begun and not is_listed and (test := repeatable(case.item, case.needs)):
            ask_about_failure(self.rig, test, case.gates, findings_in(error))

    def offer_to_baseline(self) -> None:
        """A cheap test that the candidate alone has passed, or has skipped for what it lacks."""
        run, case, record = self.session.release_run, self.case, self.record
        is_alone = {each.variant for each in self.test.launches} == {CANDIDATE}
        is_settled = record.verdict in (Verdict.PASS, Verdict.SKIPPED) and {*record.gates} <= {*REPEATED}
        if (
            run
            and is_alone
            and is_settled
            and not self.test.pre_existing
            and (test := repeatable(case.item, case.needs))
        ):
            run.tests.append(
                dataclasses.replace(test, skipped=record.message if record.verdict != Verdict.PASS else None)
            )

    def finish(self) -> TestRecord:
        record = self.record
        if not record.carried_from and not self.is_a_rerun:
            record.seconds = round(time.time() - (record.started or 0), 3)
            self.evidence.fill(record, self.judge)
            record.pre_existing &= not self.session.release_run or {*self.findings} <= {*self.test.shared}
            if record.verdict is Verdict.PASS and self.test.can_be_carried and not self.case.rig.server.attached:
                file = self.case.item.path
                record.basis = basis(self.case.rig, self.test.seed, self._sources.around(file), record.launches)
                record.sources = self._sources.imported(file)
        return TestRecord.model_validate(masked(record.model_dump(), self.session.hosts.secrets))
