"""One test on one rig, from its first fixture to its entry in the record."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_rig.checks.common.baseline import on_the_baseline
from pytest_rig.config.protocol import KnownFailure
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import (
    OUT_OF_TIME,
    Cause,
    DeadlineReached,
    Finding,
    InputError,
    NotApplicable,
    RigFault,
    Verdict,
)
from pytest_rig.decision.acceptance import apply_accepted
from pytest_rig.decision.failures import Rules, confirmed_doubts
from pytest_rig.decision.known_failures import entry_for
from pytest_rig.decision.release import is_regression
from pytest_rig.plugin.repeating import repeatable
from pytest_rig.plugin.rig_test import RigTest
from pytest_rig.plugin.verdicts import findings_in
from pytest_rig.record.evidence import Evidence, boot_record, masked
from pytest_rig.record.model import FindingRecord, SkippedBy, TestRecord
from pytest_rig.record.resume import set_basis
from pytest_rig.record.sources import Sources
from pytest_rig.runtime.ceilings import memory_result
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.repeatable import RepeatableTest
from pytest_rig.runtime.rig import Rig, SafetyFloor
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigSession

_LEFT = "it is left to the real launch: "


class Decided(Exception):
    """The test's verdict is settled without running it."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(reason)
        self.verdict = verdict


class DecidedElsewhere(NotApplicable):
    """The test's twin decides: that on the stand-in for one on the real launch, or the other way round."""


class RunningTest:
    """Gathers a test's findings over pytest's three phases, and keeps its entry in the record up to date."""

    def __init__(
        self, case: RigTest, rules: Rules, session: RigSession, test: TestContext, run_folder: Path, sources: Sources
    ) -> None:
        self.case = case
        self.session = session
        self.test = test
        self._rules = rules
        self.move_to(session.config)
        self.tests_ahead: Callable[[], list[RepeatableTest]] = list
        """Gives the later tests that the baseline should run too, should it boot for this one."""
        self.evidence = Evidence(run_folder, test, session.hosts.secrets)
        self.record = case.blank()
        self.record.started = time.time()
        self.findings: list[Finding] = []
        self.has_begun = False
        """It was neither skipped, blocked nor carried over."""
        self.has_finished = False
        """It reached its last statement."""
        self.is_a_rerun = False
        self._sources = sources
        self._known_failure = entry_for(case.rig.known_failures, self.record.id)
        self._baseline_findings: list[Finding] | None = None
        self._remarks: list[str] = []
        self._window = session.hosts.telemetry.open()
        self._is_measuring = True
        self._has_shared_boots = False
        self.safety_floor = SafetyFloor(session, self._window)

    def move_to(self, config: RigConfig) -> None:
        """Has the test run on this rig, which is the session's own or its stand-in."""
        self.rig = Rig(self.session, self.test, self.case.cell, config)
        self.judge = self.rig.judge
        # In a release, a failure may turn out to be the baseline's too, and must not hide the rest of its test.
        self.judge.goes_on = self._rules.is_release
        if config.is_stand_in:
            self.test.can_be_carried = False  # its model lasts for one run

    def take_over_shared_boots(self) -> None:
        """If the test has collected from the shared boots, makes their memory readings its own."""
        telemetry = self.session.hosts.telemetry
        shared = self.rig.shared_boots
        if shared and self.test in shared:
            self._has_shared_boots = True
            telemetry.close(self._window)
            self._window = self.safety_floor.window = shared.window_of(self.test)

    @functools.cached_property
    def server(self) -> Server:
        """What the `llama_server` fixture gives."""
        return self.rig.serve(self.rig.resolve(self.case.needs.request), fresh=self.case.needs.fresh)

    def raise_what_it_missed(self, error: BaseException | None) -> None:
        """Raises RigFault if there is more to report than `error`, with which the test has ended.

        That may be a launch that died unnoticed, a failure that the test caught, or a ceiling that was passed.
        """
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            return
        over_ceilings = self._stop_measuring(had_error=error is not None)
        deaths = self.test.faults
        own = list(error.findings) if isinstance(error, RigFault) else []
        caught = [finding for finding in self.unreported() if finding not in own]
        if caught and isinstance(error, Exception | pytest.fail.Exception) and not isinstance(error, NotApplicable):
            own = findings_in(error)

        # A launch that died explains whatever the test then saw, so it comes first.
        if deaths:
            raise RigFault(*dict.fromkeys([*deaths, *caught, *own])) from None
        # A ceiling is no reason to replace a skip, or the traceback of the user's own exception.
        if caught or (over_ceilings and (error is None or own)):
            raise RigFault(*dict.fromkeys([*caught, *own, *over_ceilings])) from None

    def _stop_measuring(self, *, had_error: bool) -> list[Finding]:
        """Takes a last look at the launch, and returns the bars that the test's telemetry misses."""
        if not self._is_measuring:
            return []
        self._is_measuring = False
        hosts = self.session.hosts
        try:
            if self.has_begun:
                self.session.look_after_live(self.test)
            if self.test.deployments and not self.session.is_serving:
                hosts.sample()
        finally:
            if not self._has_shared_boots:
                hosts.telemetry.close(self._window)
        if not self.test.deployments:
            return []
        missed = self.judge.rule(memory_result(hosts, self._window, self.test), {})
        if had_error:
            return [finding for finding in missed if finding.cause is not Cause.NOT_MEASURED]
        return missed

    def unreported(self, *, look_again: bool = False) -> list[Finding]:
        """The findings that must fail the test even if it has caught them, and that its record still lacks.

        With `look_again`, also what has happened to the launch and its files since the test's body ended.
        """
        found = list(self.judge.raised)
        if look_again and self.has_begun and not self.session.hosts.alarm.past_deadline:
            self.session.look_after_live(self.test)
            found += self.test.faults
            launches = {deployment.launch.key: deployment.launch for deployment in self.test.deployments}
            with contextlib.suppress(RigFault):  # a lost host is among the faults already
                for launch in launches.values():
                    found += self.session.provenance.changed_inputs(launch)
        return [finding for finding in dict.fromkeys(found) if finding not in self.findings]

    def ask_baseline(self, error: BaseException) -> None:
        """Runs a test that has failed with `error` on the baseline, where that can change its verdict.

        Raises RigFault if the baseline's pass turns a doubt into a fault.
        """
        is_a_failure = isinstance(error, RigFault | AssertionError | pytest.fail.Exception)
        if not is_a_failure or not self.has_begun or self._known_failure:
            return
        if self._has_shared_boots:  # the baseline has done the same work already
            shown = [finding for result in self.test.results for finding in result.baseline_findings]
            self._baseline_findings = shown or None
            return
        findings = findings_in(error)
        test = self._repeatable()
        if test is None or not self._rules.wants_baseline(findings, self._variants()):
            return
        if self._baseline_is_the_same_launch():
            self._baseline_findings = findings
            return

        self.test.say("asking whether the baseline shares the failure")
        with contextlib.suppress(DeadlineReached), on_the_baseline(self.rig) as run:
            on_baseline = run(test)
            if any(finding.key == OUT_OF_TIME.key for finding in on_baseline.findings or ()):
                self.judge.raised.clear()
                message = f"no time was left to see whether the baseline has this too: {findings[0]}"
                raise RigFault(dataclasses.replace(OUT_OF_TIME, message=message))
            self._baseline_findings = on_baseline.findings
            self.test.repeats.append(on_baseline.context)
            # A fault of both lets the run go on, and each further one would cost two more boots.
            if on_baseline.findings:
                for later in self.tests_ahead():
                    self.session.run_ahead[later.name] = run(later)
        if self._baseline_findings == [] and (faults := confirmed_doubts(findings)):
            self.judge.raised.clear()  # the doubts, which the faults replace
            raise RigFault(*faults)

    def _repeatable(self) -> RepeatableTest | None:
        test = repeatable(self.case.item, self.case.needs)
        return test and dataclasses.replace(test, allowance=self.test.allowance, on_stand_in=self.case.on_stand_in)

    def _variants(self) -> set[str]:
        return {launch.variant for launch in self.test.launches}

    def _baseline_is_the_same_launch(self) -> bool:
        try:
            return bool(self.test.launches) and all(
                self.rig.resolve(dataclasses.replace(launch.request, variant=BASELINE)).is_twin_of(launch)
                for launch in self.test.launches
            )
        except (NotApplicable, InputError):
            return False

    def leave_for_baseline(self) -> None:
        """In a release, keeps a cheap test that the candidate has passed or skipped, for the baseline to run later."""
        record = self.record
        if not self._rules.repeats_passes or self._variants() != {CANDIDATE} or self._baseline_findings is not None:
            return
        test = self._repeatable()
        if test and record.verdict is Verdict.PASS:
            self.session.left_for_baseline.append(dataclasses.replace(test, seconds=record.seconds))
        elif test and record.verdict is Verdict.SKIPPED and not self.findings:
            reason = record.message.removeprefix(_LEFT)
            self.session.left_for_baseline.append(dataclasses.replace(test, skip_reason=reason))

    def take_in(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """Updates the record with the outcome of one phase: setup, call or teardown."""
        if isinstance(error, NotApplicable | pytest.skip.Exception):
            if not self.findings:
                self._end_without_findings(Verdict.SKIPPED, str(error))
                self.record.skipped_by = self._skipped_by(error)
        elif isinstance(error, Decided):
            self._end_without_findings(error.verdict, str(error))
        elif isinstance(error, DeadlineReached):
            self._end_without_findings(Verdict.INTERRUPTED, "ended for --rig-deadline")
        elif isinstance(error, pytest.xfail.Exception):
            self._end_without_findings(Verdict.KNOWN_FAILURE, str(error.msg))
            self.record.cut_short = True
        elif error is not None:
            self._add_findings(findings_in(error), xfail_reason=getattr(report, "wasxfail", None))
        elif report.when == "call" and report.failed:  # a strict xfail that passed
            self._add_findings([Finding(Cause.ASSERTION, str(report.longrepr))])
        elif report.when == "call" and not self.findings:  # else a subtest has failed
            self._end_without_findings(Verdict.PASS, "")
            if self._known_failure:
                self.record.notes.append(f"passes now, but is listed as a known failure: {self._known_failure.reason}")
        if error is not None and self._is_for_the_real_launch():
            self._leave_to_the_real_launch()

    def _is_for_the_real_launch(self) -> bool:
        """Whether the test has decided nothing on the stand-in, and the real launch may do better."""
        record = self.record
        if not (self.case.on_stand_in and self.has_begun):
            return False
        if record.skipped_by is SkippedBy.REHEARSAL or record.verdict is Verdict.INTERRUPTED:
            return False
        if any(finding.cause is Cause.HOST_LOST for finding in self.findings):
            return False
        # Production shares the host's memory, so it may be what breached the floor.
        if any(finding.cause is Cause.FLOOR_BREACHED for finding in self.findings):
            return True
        if not self.case.takes_the_live_server:  # its twin would do the same again, or less
            return False
        if record.verdict is Verdict.KNOWN_FAILURE:
            return record.cut_short and record.pre_existing
        return not is_regression(record) or self._baseline_findings is None

    def _leave_to_the_real_launch(self) -> None:
        record = self.record
        self._end_without_findings(Verdict.SKIPPED, _LEFT + record.message)
        record.skipped_by = SkippedBy.REHEARSAL
        record.findings = []
        record.baseline_findings = []
        record.cause = record.process = None
        record.cut_short = record.pre_existing = False

    def _skipped_by(self, error: BaseException) -> SkippedBy:
        if isinstance(error, DecidedElsewhere):
            return SkippedBy.REHEARSAL
        if isinstance(error, NotApplicable):
            return SkippedBy.LAUNCH
        return SkippedBy.MARKER if self.case.item.get_closest_marker("skip") else SkippedBy.TEST

    def _end_without_findings(self, verdict: Verdict, message: str) -> None:
        self.record.verdict = verdict
        self.record.message = message

    def _add_findings(self, findings: list[Finding], xfail_reason: str | None = None) -> None:
        """Adds findings to the earlier ones, and decides the verdict again from all. An xfail is a known failure."""
        record = self.record
        self.findings = list(RigFault(*dict.fromkeys([*self.findings, *findings])).findings)  # which sorts them
        listed = self._known_failure
        if listed is None and xfail_reason is not None:
            listed = KnownFailure(test=record.id, reason=xfail_reason or "marked xfail")

        conclusion = self._rules.conclude(self.findings, self._baseline_findings, listed)
        record.verdict = conclusion.verdict
        record.message = conclusion.message
        record.pre_existing = conclusion.pre_existing
        record.findings = [FindingRecord.of(finding) for finding in conclusion.findings]
        record.baseline_findings = [FindingRecord.of(finding) for finding in self._baseline_findings or ()]
        record.accepted_findings = []  # `apply_accepted` adds them again
        self._remarks = conclusion.notes
        if conclusion.findings:
            record.cause = conclusion.findings[0].cause
            record.process = conclusion.findings[0].process
            has_stopped_early = not self.has_finished or bool(self.test.faults)
            record.cut_short = has_stopped_early or any(finding.cut_short for finding in conclusion.findings)
        else:  # each finding only said that the test does not apply
            record.skipped_by = SkippedBy.LAUNCH
        if self._rules.accepted:
            apply_accepted(record, self._rules.accepted, [boot_record(boot) for boot in self.session.boots])

    def finish(self) -> TestRecord:
        """The test's entry in the record, with its evidence, and with secrets masked."""
        record = self.record
        if not record.carried_from and not self.is_a_rerun:
            record.seconds = round(time.time() - (record.started or 0) + self.test.shared_seconds, 3)
            record.notes += self._remarks
            self.evidence.fill(record, self.judge)
            if record.verdict is Verdict.PASS and self.test.can_be_carried and not self.case.rig.server.attached:
                set_basis(record, self.case.item.path, self.test.seed, self._sources, self.session)
        return TestRecord.model_validate(masked(record.model_dump(), self.session.hosts.secrets))
