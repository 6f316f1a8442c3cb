"""The one writer of the record: the only process, or the xdist controller. It knows tests by their reports alone."""

from __future__ import annotations

import time
from collections.abc import Generator
from importlib.metadata import version

import pluggy
import pytest

from pytest_rig.agent.secrets import Secrets, encodable
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import InputError, Release, Verdict
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Request, has_variant, resolve
from pytest_rig.plugin.collection import Collection
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.plugin.verdicts import Status, status_of
from pytest_rig.record.model import RigRecord, RunRecord, TestRecord
from pytest_rig.report import terminal, write_reports
from pytest_rig.report.digest import printable
from pytest_rig.report.notify import notify

_ENDED_EARLY = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)


def _differences(rig: RigConfig) -> list[str]:
    """How the candidate's launch differs from the baseline's, with keys masked."""
    try:
        old, new = (resolve(rig, Request(variant)) for variant in (BASELINE, CANDIDATE))
    except InputError:  # there is no baseline, or the tests will say what is wrong
        return []
    secrets = Secrets()
    for launch in (old, new):
        secrets.masked_argv(launch.server.settings.argv)  # which learns the keys in it
    return [encodable(secrets.hide(change)) for change in Differences.between(old, new).changes.values()]


class Recorder:
    def __init__(self, config: pytest.Config, settings: Settings, run: Run, collection: Collection) -> None:
        self._config = config
        self._settings = settings
        self._collection = collection
        record = RunRecord(
            seed=run.seed,
            version=version("pytest-rig"),
            command=Secrets().masked_argv(["pytest", *map(encodable, map(str, config.invocation_params.args))]),
            started=time.time(),
            strict=config.option.rig_strict,
        )
        for name, rig in settings.rigs.items():
            record.rigs[name] = RigRecord(lacks_baseline=not has_variant(rig, BASELINE), differences=_differences(rig))
            if settings.is_release:
                record.rigs[name].release = Release.NOT_SHOWN  # until the run has ended
        self.ledger = Ledger(run.folder, record, settings.gates)
        self.ledger.save()
        if self.ledger.trouble:
            raise pytest.UsageError(f"{self.ledger.trouble}; see --rig-out")
        self._other_failures = 0
        self._complaints: list[str] = []
        self._has_ended = False
        self._has_broken_hook = False
        self._reporter: pytest.TerminalReporter | None = None

    def pytest_report_header(self) -> str:
        return f"rig: {', '.join(self._settings.rigs)}; seed {self.ledger.record.seed}"

    def pytest_collection_finish(self) -> None:
        self.ledger.expect(self._collection.manifest())

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Until a test has its verdict, the record calls it interrupted. That is what a killed run leaves."""
        if nodeid in self.ledger:
            self.ledger.amend(nodeid, Verdict.INTERRUPTED, "the run ended during this test", started=time.time())
            self.ledger.save()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if test := getattr(report, "rig_test", None):
            self.ledger.put(TestRecord.model_validate(test))
            self.ledger.learn(test["rig"], vars(report).pop("rig_facts"))
            self.ledger.save()
            self._call(self._config.hook.pytest_rig_test_judged, test=TestRecord.model_validate(test))
        elif report.failed and report.nodeid not in self.ledger:
            self._other_failures += 1

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._other_failures += report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Status | None:
        return status_of(report)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Closes the record, writes the reports, and makes the exit status say what the record says."""
        ledger = self.ledger
        if exitstatus == pytest.ExitCode.USAGE_ERROR and not any(test.started for test in ledger.record.tests):
            ledger.discard()
            return
        stopped_by_maxfail = session.testsfailed and 0 < (self._config.option.maxfail or 0) <= session.testsfailed
        ledger.close(
            cut_short=exitstatus in _ENDED_EARLY and not stopped_by_maxfail, other_failures=self._other_failures
        )
        self._has_ended = True
        unwritten = [ledger.trouble] if ledger.trouble else []
        unwritten += write_reports(ledger.record, ledger.folder)
        if unwritten:
            ledger.spoil("; ".join(unwritten))
            write_reports(ledger.record, ledger.folder)  # those that can be written must not say pass
        for rig in self._settings.rigs.values():
            self._complaints += notify(rig, ledger.record, ledger.folder)
        hook = self._config.hook.pytest_rig_run_finished
        self._call(hook, record=ledger.record.model_copy(deep=True), folder=ledger.folder)
        if exitstatus == pytest.ExitCode.OK and (self._has_broken_hook or not ledger.record.succeeded):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _call(self, hook: pluggy.HookCaller, **arguments: object) -> None:
        """Calls a user's hook. If it raises, the run fails, but still gets its record."""
        try:
            hook(**arguments)
        except Exception as error:
            self._has_broken_hook = True
            self._complaints.append(printable(f"{hook.name} raised {type(error).__name__}: {error}"))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Prints the verdict after pytest's summaries. That of a release waits for pytest's very last line."""
        yield
        if self._settings.is_release:
            self._reporter = terminalreporter
        else:
            self._print_verdict(terminalreporter)

    @pytest.hookimpl(tryfirst=True)
    def pytest_unconfigure(self) -> None:
        if self._reporter:
            self._print_verdict(self._reporter)

    def _print_verdict(self, reporter: pytest.TerminalReporter) -> None:
        if not self._has_ended:
            return
        for complaint in dict.fromkeys(self._complaints):
            reporter.line(complaint, red=True)
        if self._config.option.rig_upgrade and self._config.option.no_summary:  # that command prints the screen
            return
        reporter.section("rig verdict")
        writer = self._config.get_terminal_writer()
        ledger = self.ledger
        reporter.write(terminal.summary(ledger.record, ledger.folder, width=writer.fullwidth, colour=writer.hasmarkup))
        reporter.flush()
