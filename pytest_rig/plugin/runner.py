"""Runs rig tests: takes each rig when it is first needed, reaches each test's verdict, and gives the rig back."""

from __future__ import annotations

import contextlib
import functools
import re
import signal
import threading
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_rig.checks.api.recording import check_recording
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import Cause, DeadlineReached, InputError, NotApplicable, RigFault, Verdict
from pytest_rig.plan.launch import resolve
from pytest_rig.plugin.allure_api import AllureCalls
from pytest_rig.plugin.collection import Collection
from pytest_rig.plugin.fixtures import RUNNING
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.plugin.progress import Progress
from pytest_rig.plugin.release_steps import ReleaseSteps
from pytest_rig.plugin.rig_run import RigRun
from pytest_rig.plugin.rig_test import RigTest
from pytest_rig.plugin.running import Decided, DecidedElsewhere, RunningTest
from pytest_rig.plugin.settings import Run, Settings, as_usage_error
from pytest_rig.plugin.verdicts import failed_in_its_last_statement, findings_in, restate
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import TestRecord
from pytest_rig.record.resume import PreviousRun
from pytest_rig.record.sources import Sources
from pytest_rig.report.digest import printable
from pytest_rig.runtime.preflight import make_builtins
from pytest_rig.runtime.session import Hooks

if TYPE_CHECKING:
    from pytest_rig.plugin.xdist import XdistWorker

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OURS = (RigFault, InputError, NotApplicable, Decided, DeadlineReached)
"""Their tracebacks lead through our code, and say nothing that their message does not."""


class Runner:
    """The plugin's hooks around each test. It lives in the process that runs the tests."""

    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        run: Run,
        collection: Collection,
        earlier: PreviousRun | None,
        ledger: Ledger | XdistWorker,
    ) -> None:
        """`earlier` is the run of `--rig-resume`."""
        self._config = config
        self._settings = settings
        self._run = run
        self._collection = collection
        self._earlier = earlier
        self._ledger = ledger
        self._rig_runs: dict[str, RigRun] = {}
        self._progress = Progress(config)
        self._allure = AllureCalls(config)
        self._current: RunningTest | None = None
        self._failed: dict[str, RunningTest] = {}
        """By id. A plugin that reruns failed tests must not turn one into a pass."""
        self._sources = Sources(config.rootpath, (), ())

    def pytest_sessionstart(self) -> None:
        """Treats SIGTERM and SIGHUP as Ctrl-C. They would otherwise skip every teardown, and leave no reports."""
        undo = contextlib.ExitStack()
        self._config.add_cleanup(undo.close)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    undo.callback(signal.signal, number, signal.SIG_DFL)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        """Does what needs no rig before production is stopped. In a test, a first build would show no progress."""
        if not isinstance(self._ledger, Ledger):  # the xdist controller reads it
            self._run.manifest.parent.mkdir(exist_ok=True)
            write_atomically(self._run.manifest, self._collection.manifest().model_dump_json())
        cases = self._collection.selected.values()
        with as_usage_error():
            self._sources = Sources(self._config.rootpath, self._collection.test_files, self._input_files())
            for rig in self._settings.rigs.values():
                gates = {gate for case in cases if case.rig is rig for gate in case.gates}
                if rig.replay and any(self._settings.gates[gate].reads_replay for gate in gates):
                    check_recording(rig)
            make_builtins(resolve(case.rig, request) for case in cases for request in case.expected_launches)

    def _input_files(self) -> list[Path]:
        """The files on this machine, other than Python's, on which a pass may rest."""
        files = [self._config.inipath] if self._config.inipath else []
        for rig in self._settings.rigs.values():
            if rig.quality.text:
                files.append(Path(expand_path(rig, "quality.text", rig.quality.text)))
            if rig.replay:
                files.append(Path(expand_path(rig, "replay", rig.replay.file)))
        return files

    def _rig_run(self, case: RigTest) -> RigRun:
        """The run of the test's rig, begun now if there is none."""
        name = case.rig.name
        if name not in self._rig_runs or self._rig_runs[name].is_released:
            self._rig_runs[name] = self._new_rig_run(case.rig)
        return self._rig_runs[name]

    def _new_rig_run(self, rig: RigConfig) -> RigRun:
        cases = [case for case in self._collection.selected.values() if case.rig is rig]
        rig_run = RigRun(rig, self._settings, self._run, cases, self._progress.announce, self._progress.doing)
        rig_run.session.lease.before_stop = functools.partial(self._record_the_stop, rig_run)
        rig_run.session.hooks = Hooks(
            lambda launch: self._config.hook.pytest_rig_before_boot(launch=launch),
            lambda server: self._config.hook.pytest_rig_booted(server=server),
            lambda launch: self._config.hook.pytest_rig_stopped(launch=launch),
        )
        self._allure.secrets.append(rig_run.session.hosts.secrets)
        return rig_run

    def _record_the_stop(self, rig_run: RigRun) -> None:
        """Writes down that production is about to be stopped, so that the record of a killed run says so."""
        session = rig_run.session
        if trouble := self._ledger.commit(session.config.name, {"production": session.lease.production}):
            raise RigFault.of(Cause.RIG_UNFIT, f"production was left running: {trouble}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        case = self._collection.selected.get(item)
        if case is None:
            return (yield)
        rig_run = self._rig_run(case)
        running = self._new_running_test(case, rig_run)
        item.stash[RUNNING] = running
        self._current = self._allure.running = running
        self._progress.begin(running, rig_run.deadline.at)
        try:
            with rig_run.deadline.enforced():
                return (yield)
        except BaseException as error:
            self._end_of_body(running, error)
            raise

    def _new_running_test(self, case: RigTest, rig_run: RigRun) -> RunningTest:
        test = rig_run.context_of(case)
        return RunningTest(case, rig_run.rules_for(case), rig_run.session, test, self._run.folder, self._sources)

    def begin(self, case: RigTest) -> None:
        """Takes the rig for a test, or raises the reason why it does not run. It precedes the test's fixtures."""
        rig_run = self._rig_run(case)
        running = case.item.stash[RUNNING]
        if first := self._failed.get(case.item.nodeid):
            running.record = first.record
            running.is_a_rerun = True
            first.record.notes = list(dict.fromkeys([*first.record.notes, "not run again: a failure on a rig stands"]))
            raise RigFault(*first.findings)
        if case.needs.is_mistaken:
            raise InputError(case.needs.skip_reason)
        if case.needs.skip_reason:
            raise NotApplicable(case.needs.skip_reason)
        if reason := rig_run.why_blocked(case):
            raise Decided(Verdict.BLOCKED, reason)
        if rig_run.is_rehearsed(case):
            raise DecidedElsewhere("the stand-in has decided it")
        if rig_run.deadline.has_passed:
            raise Decided(Verdict.NOT_RUN, "no time was left before --rig-deadline")
        if carried := self._carried(case, rig_run):
            running.record = carried
            raise Decided(Verdict.PASS, "")
        if self._earlier and (why_not := self._earlier.refusals.get(case.item.nodeid)):
            running.record.notes.append(why_not)
        for flag in case.needs.build_flags:
            rig_run.session.abilities(running.rig.plan(case.needs.request.variant)).require(flag)
        if rig_run.release:
            self._prepare_in_release(rig_run, rig_run.release, running)
        else:
            rig_run.session.take()
        running.has_begun = True

    def _prepare_in_release(self, rig_run: RigRun, release: ReleaseSteps, running: RunningTest) -> None:
        """Puts a test on the stand-in, or gets the rig's own launch ready for it."""
        case = running.case
        if case.on_stand_in:
            try:
                running.move_to(release.stand_in(case))
            except NotApplicable as reason:
                raise DecidedElsewhere(f"it is left to the real launch: {reason}") from None
            return

        def is_settled(other: RigTest) -> bool:
            return rig_run.is_rehearsed(other) or self._carried(other, rig_run) is not None

        release.prepare(case, running.rig, is_settled)
        running.take_over_shared_boots()
        running.tests_ahead = lambda: release.tests_ahead(case, is_settled)

    def _carried(self, case: RigTest, rig_run: RigRun) -> TestRecord | None:
        """The test's pass in the run of `--rig-resume`, if that still stands."""
        # The shared boots are made anyway, and the memory that they gain shows a leak only under all their traffic.
        if self._earlier is None or (rig_run.release and case.shares_boots):
            return None
        item = case.item
        return self._earlier.carry(item.nodeid, item.path, self._run.seed, self._sources, rig_run.session)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if RUNNING not in item.stash:
            return (yield)
        running = item.stash[RUNNING]
        try:
            with self._rig_run(running.case).deadline.enforced():
                yield
        except BaseException as error:
            running.has_finished = failed_in_its_last_statement(item, error)
            self._end_of_body(running, error)
            raise
        running.has_finished = True
        return self._end_of_body(running, None)

    def _end_of_body(self, running: RunningTest, error: BaseException | None) -> None:
        """Raises if there is more to say than `error`, and asks the baseline about whatever has failed."""
        try:
            running.raise_what_it_missed(error)
        except RigFault as fault:
            error = fault
            raise
        finally:
            if error is not None:
                with self._rig_run(running.case).deadline.enforced():
                    running.ask_baseline(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if RUNNING not in item.stash:
            return report
        running = item.stash[RUNNING]
        error = call.excinfo.value if call.excinfo else None
        running.take_in(report, error)
        self._progress.clear()
        _rewrite(report, running, error)
        if call.when == "teardown":
            self._end_of_test(running, report)
        return report

    def _end_of_test(self, running: RunningTest, report: pytest.TestReport) -> None:
        """Sends the test's entry to the recorder. It goes with the report, which xdist carries to the controller."""
        item = running.case.item
        rig_run = self._rig_run(running.case)
        report.rig_test = running.finish().model_dump(mode="json")  # type: ignore[attr-defined]
        report.rig_facts = rig_run.news()  # type: ignore[attr-defined]
        if running.findings and running.record.verdict in (Verdict.FAIL, Verdict.ERROR):
            self._failed.setdefault(item.nodeid, running)
        rig_run.note(running.case, running.record)
        running.leave_for_baseline()
        self._current = self._allure.running = None
        del item.stash[RUNNING]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        if RUNNING not in item.stash:
            return (yield)
        running = item.stash[RUNNING]
        rig_run = self._rig_run(running.case)
        try:
            yield
        finally:
            late = running.unreported(look_again=True)
            # A server that has stalled may still be at work on a request that nobody waits for.
            if running.record.cause == Cause.STALLED or rig_run.deadline.has_passed or not rig_run.session.is_serving:
                rig_run.session.stop_live()
            if late:
                raise RigFault(*late)
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Gives a rig back after its last test. That is outside any test, so that no time limit cuts it short."""
        outcome = yield
        case = self._collection.selected.get(item)
        following = self._collection.selected.get(nextitem) if nextitem else None
        if case and (following is None or following.rig is not case.rig):
            self._release(case.rig.name)
        return outcome

    def _release(self, name: str) -> None:
        rig_run = self._rig_runs.get(name)
        if rig_run is None or rig_run.is_released:
            return
        rig_run.is_released = True
        try:
            rig_run.session.release()
        except Exception as error:  # a hook's
            rig_run.session.lease.problems += findings_in(error)
        finally:
            self._ledger.learn(name, rig_run.news())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._progress.clear()
        if running := self._current:
            running.record.verdict = Verdict.INTERRUPTED
            running.record.message = "the run was interrupted"
            self._ledger.put(running.finish())
        for name in self._rig_runs:
            with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C leaves the rest to the agents
                self._release(name)


def _rewrite(report: pytest.TestReport, running: RunningTest, error: BaseException | None) -> None:
    """Makes a report say what the record says, with no secret in it and nothing that could steer a terminal."""

    def safe(text: str) -> str:
        return printable(running.session.hosts.secrets.hide(text))

    report.sections = [(title, safe(_COLOUR.sub("", text))) for title, text in report.sections]
    if error is None:
        return
    record = running.record.model_copy(update={"message": safe(running.record.message)})
    if isinstance(error, _OURS):
        restate(report, record, record.message)
        return
    traceback = _COLOUR.sub("", report.longreprtext)
    # pytest's own form of a traceback is richer than its text, so it stays unless something must be hidden.
    restate(report, record, None if safe(traceback) == traceback else safe(traceback))
