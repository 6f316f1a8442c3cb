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
from pytest_rig.checks.common.baseline import ask_baseline
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import Cause, DeadlineReached, InputError, NotApplicable, RigFault, Verdict
from pytest_rig.plan.launch import resolve
from pytest_rig.plugin.allure_api import AllureCalls
from pytest_rig.plugin.collection import Collection, RigTest
from pytest_rig.plugin.fixtures import RUNNING
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.plugin.progress import Progress
from pytest_rig.plugin.release import repeatable
from pytest_rig.plugin.rig_run import RigRun
from pytest_rig.plugin.running import Decided, RunningTest
from pytest_rig.plugin.settings import Run, Settings, as_usage_error
from pytest_rig.plugin.verdicts import findings_in, restate
from pytest_rig.record.contents import file_name
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.resume import PreviousRun
from pytest_rig.record.sources import Sources
from pytest_rig.report.digest import printable
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.preflight import make_builtins
from pytest_rig.runtime.session import Hooks

if TYPE_CHECKING:
    from pytest_rig.plugin.xdist import XdistWorker

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OURS = (RigFault, InputError, NotApplicable, Decided, DeadlineReached)
"""Their tracebacks lead through our code, and say nothing that their message does not."""


class Runner:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        run: Run,
        collection: Collection,
        earlier: PreviousRun | None,
        ledger: Ledger | XdistWorker,
    ) -> None:
        self._config, self._settings, self._run = config, settings, run
        self._collection, self._earlier, self._ledger = collection, earlier, ledger
        self._rig_runs: dict[str, RigRun] = {}
        self._progress = Progress(config)
        self._allure = AllureCalls(config)
        self._current: RunningTest | None = None
        self._failed: dict[str, RunningTest] = {}
        self._sources = Sources(config.rootpath, (), ())

    def pytest_sessionstart(self) -> None:
        """SIGTERM would skip every teardown; as Ctrl-C it leaves a whole record. The agents cope either way."""
        undo = contextlib.ExitStack()
        self._config.add_cleanup(undo.close)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    undo.callback(signal.signal, number, signal.SIG_DFL)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        """Here, and not in a test, so that the progress of a first build is seen."""
        if not isinstance(self._ledger, Ledger):
            self._run.manifest.parent.mkdir(exist_ok=True)
            write_atomically(self._run.manifest, self._collection.manifest().model_dump_json())
        cases, rigs = self._collection.selected.values(), self._settings.rigs.values()
        with as_usage_error():
            texts = [Path(expand_path(rig, "quality.text", rig.quality.text)) for rig in rigs if rig.quality.text]
            texts += [Path(expand_path(rig, "replay", rig.replay.file)) for rig in rigs if rig.replay]
            settings = filter(None, [self._config.inipath, *texts])
            self._sources = Sources(self._config.rootpath, self._collection.test_files, settings)
            for rig in (
                rig
                for rig in rigs
                if rig.replay and any(case.rig is rig and "gate_api" in case.gates for case in cases)
            ):
                check_recording(rig)  # before production is stopped
            make_builtins(resolve(case.rig, request) for case in cases for request in Collection.expected(case))

    def _rig_run(self, case: RigTest) -> RigRun:
        rig = case.rig
        if rig.name not in self._rig_runs or self._rig_runs[rig.name].is_released:
            cases = [each for each in self._collection.selected.values() if each.rig is rig]
            rig_run = self._rig_runs[rig.name] = RigRun(rig, self._settings, self._run, cases, self._progress.announce)
            rig_run.session.lease.before_stop = functools.partial(self._record_the_stop, rig_run)
            rig_run.session.hooks = Hooks(
                lambda launch: self._config.hook.pytest_rig_before_boot(launch=launch),
                lambda server: self._config.hook.pytest_rig_booted(server=server),
                lambda launch: self._config.hook.pytest_rig_stopped(launch=launch),
            )
            self._allure.secrets.append(rig_run.session.hosts.secrets)
        return self._rig_runs[rig.name]

    def _record_the_stop(self, rig_run: RigRun) -> None:
        """Should the run be killed, its record then says that production may be down."""
        if trouble := self._ledger.commit(
            rig_run.session.config.name, {"production": rig_run.session.lease.production}
        ):
            raise RigFault.of(Cause.RIG_UNFIT, f"production was left running: {trouble}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if (case := self._collection.selected.get(item)) is None:
            return (yield)
        rig_run = self._rig_run(case)
        rig_run.count += item.nodeid not in self._failed
        folder = rig_run.session.hosts.folder / f"test-{rig_run.count:03}-{file_name(item.name.partition('[')[0])}"
        test = TestContext(item.name, self._run.seed, folder, self._run.origin, self._progress.doing)
        running = RunningTest(case, rig_run.session, test, self._run.folder, self._sources)
        self._current = self._allure.running = item.stash[RUNNING] = running
        self._progress.begin(running, rig_run.deadline.at)
        try:
            with rig_run.deadline.enforced():
                return (yield)
        except BaseException as error:
            self._conclude(running, error)
            raise

    def begin(self, case: RigTest) -> None:
        """Before any of the test's own fixtures, and so before any traffic."""
        rig_run, running = self._rig_run(case), case.item.stash[RUNNING]
        if first := self._failed.get(case.item.nodeid):
            running.record, running.is_a_rerun = first.record, True
            first.record.notes = list(dict.fromkeys([*first.record.notes, "not run again: a failure on a rig stands"]))
            raise RigFault(*first.findings)
        if case.needs.lack:
            raise (InputError if case.needs.is_mistaken else NotApplicable)(case.needs.lack)
        if reason := rig_run.blockage(case):
            raise Decided(Verdict.BLOCKED, reason)
        if rig_run.deadline.has_passed:
            raise Decided(Verdict.NOT_RUN, "no time was left before --rig-deadline")
        if self._earlier and (
            old := self._earlier.carry(case.item.nodeid, case.item.path, self._run.seed, self._sources, rig_run.session)
        ):
            running.record = old
            raise Decided(Verdict.PASS, "")
        for flag in case.needs.build_flags:
            rig_run.session.abilities(running.rig.plan(case.needs.request.variant)).require(flag)
        rig_run.session.take()
        running.has_begun = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if RUNNING not in item.stash:
            return (yield)
        running = item.stash[RUNNING]
        try:
            with self._rig_run(running.case).deadline.enforced():
                try:
                    yield
                except RigFault:
                    self._ask_baseline(running)
                    raise
                self._ask_baseline(running)  # the test may have caught its failure
        except BaseException as error:
            self._conclude(running, error)
            raise
        return self._conclude(running, None)

    def _ask_baseline(self, running: RunningTest) -> None:
        if not (self._settings.is_release and repeatable(running.case.item, running.case.needs)):
            ask_baseline(running.rig)

    def _conclude(self, running: RunningTest, error: BaseException | None) -> None:
        try:
            self._gather(running, error)
        except RigFault as fault:
            error = fault
            raise
        finally:
            if self._settings.is_release and error is not None:
                with self._rig_run(running.case).deadline.enforced():
                    running.consult_baseline(error)

    def _gather(self, running: RunningTest, error: BaseException | None) -> None:
        """A launch that died explains whatever the test then saw, and fails a test that saw nothing."""
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            return
        found = running.close(had_error=error is not None)
        died = running.test.faults
        own = error.findings if isinstance(error, RigFault) else ()
        caught = [finding for finding in running.unreported() if finding not in own]
        if caught and isinstance(error, Exception | pytest.fail.Exception) and not isinstance(error, NotApplicable):
            own = tuple(findings_in(error))
        if caught or (found and (died or error is None or own)):
            raise RigFault(*dict.fromkeys([*found, *caught, *own] if died else [*caught, *own, *found])) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if RUNNING not in item.stash:
            return report
        running, error = item.stash[RUNNING], call.excinfo.value if call.excinfo else None

        def hide(text: str) -> str:
            """What pytest prints holds no key, and cannot steer the terminal."""
            return printable(running.session.hosts.secrets.hide(text))

        report.sections = [(title, hide(_COLOUR.sub("", text))) for title, text in report.sections]
        running.take_in(report, error)
        self._progress.clear()
        if error is not None:
            text = running.record.message if isinstance(error, _OURS) else None
            if text is None and hide(plain := _COLOUR.sub("", report.longreprtext)) != plain:
                text = plain
            restate(
                report, running.record.model_copy(update={"message": hide(running.record.message)}), text and hide(text)
            )
        if call.when == "teardown":
            report.rig_test = running.finish().model_dump(mode="json")  # type: ignore[attr-defined]
            report.rig_facts = self._rig_run(running.case).news()  # type: ignore[attr-defined]
            if running.findings and running.record.verdict in (Verdict.FAIL, Verdict.ERROR):
                self._failed.setdefault(item.nodeid, running)  # a plugin that reruns it would drop this report
            self._rig_run(running.case).note(running)
            self._current = self._allure.running = None
            del item.stash[RUNNING]
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        if RUNNING not in item.stash:
            return (yield)
        running = item.stash[RUNNING]
        rig_run = self._rig_run(running.case)
        try:
            yield
        finally:
            late = running.unreported(look=True)
            # One that has stalled may still be at work on a request that nobody waits for.
            if running.record.cause == Cause.STALLED or rig_run.deadline.has_passed or not rig_run.session.is_serving:
                rig_run.session.stop_live()
            if late:
                raise RigFault(*late)
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """The rig is given back outside any test, so that no time limit on a test can cut a restore short."""
        outcome = yield
        case, following = self._collection.selected.get(item), nextitem and self._collection.selected.get(nextitem)
        if case and not (following and following.rig is case.rig):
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
            running.record.verdict, running.record.message = Verdict.INTERRUPTED, "the run was interrupted"
            self._ledger.put(running.finish())
        for name in self._rig_runs:
            with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C leaves the rest to the agents
                self._release(name)
