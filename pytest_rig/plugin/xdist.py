"""pytest-xdist: what workers tell the controller, and how a run ends when one crashes or is interrupted."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import execnet
import pytest

from pytest_rig.agent.threads import in_background, wait_until
from pytest_rig.core.outcomes import Cause, Finding, RigFault, Verdict
from pytest_rig.decision.account import Manifest
from pytest_rig.hosts import Hosts
from pytest_rig.plugin.recorder import Recorder
from pytest_rig.plugin.scheduling import Node, RigScheduling
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import FindingRecord, TestRecord
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.preflight import connect, raise_problems

_URGENT = ".urgent"
_PATIENCE = 30


@contextlib.contextmanager
def _on_interrupt(handler: Callable[..., None]) -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under nohup, stays so."""
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _notes_path(run: Run, worker: str) -> Path:
    return run.manifest.with_name(f"{worker}.jsonl")


class XdistWorker:
    """Stands in for the ledger in an xdist worker. What no report carries goes to a file, where a crash spares it."""

    def __init__(self, config: pytest.Config, run: Run) -> None:
        self._output: dict[str, Any] = config.workeroutput  # type: ignore[attr-defined]
        self._path = _notes_path(run, config.workerinput["workerid"])  # type: ignore[attr-defined]
        self._config = config
        self._interruptible = True

    def learn(self, rig: str, facts: Mapping[str, Any]) -> None:
        self._note({"rig": rig, "facts": facts})

    def commit(self, rig: str, facts: Mapping[str, Any]) -> str | None:
        """The controller removes the file once its facts are in the record. Returns why they are not."""
        path = self._path.with_suffix(_URGENT)
        try:
            write_atomically(path, json.dumps({"rig": rig, "facts": facts}))
        except OSError as error:
            return f"{path} could not be written: {error.strerror}"
        if wait_until(lambda: not path.exists(), _PATIENCE):
            return None
        path.unlink(missing_ok=True)
        return "the xdist controller has not written the record"

    def put(self, test: TestRecord) -> None:
        self._note({"test": test.model_dump(mode="json")})

    def _note(self, note: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(note), file=file)
        except OSError:
            self._output.setdefault("rig_notes", []).append(note)

    def _interrupt(self, *_: object) -> None:
        """One Ctrl-C comes twice, from the terminal and from the controller, and must not cut the restore short."""
        if self._interruptible:
            self._interruptible = False
            raise KeyboardInterrupt

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        undo = contextlib.ExitStack()
        self._config.add_cleanup(undo.close)
        undo.enter_context(_on_interrupt(self._interrupt))
        try:
            return (yield)
        finally:
            self._interruptible = False

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Called for `pytest.exit` too."""
        self._output["rig_interrupted"] = str(excinfo.value) or "interrupted"

    def pytest_sessionfinish(self) -> None:
        """xdist would take an interrupted worker for a crashed one, blame its test and start another."""
        if reason := self._output.get("rig_interrupted"):
            self._output.update(exitstatus=int(pytest.ExitCode.TESTS_FAILED), shouldstop=reason)


class XdistController:
    def __init__(self, settings: Settings, run: Run, recorder: Recorder) -> None:
        self._settings, self._run, self._recorder = settings, run, recorder
        self._ledger = recorder.ledger
        self._scheduling: RigScheduling | None = None
        self._pids: dict[str, int] = {}
        """Of the workers that are up."""
        self._orphaned: set[str] = set()
        self._knows_tests = self._interrupted = False

    def pytest_xdist_setupnodes(self, specs: Sequence[execnet.XSpec]) -> None:
        if not all(spec.popen and not spec.via for spec in specs):
            raise pytest.UsageError("--rig needs its xdist workers on this machine; use -n, and `host` in rigs.toml")
        self._scheduling = RigScheduling(len(specs), self._rig_of)

    def _rig_of(self, test: str) -> str | None:
        return self._ledger[test].rig if test in self._ledger else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self) -> RigScheduling | None:
        return self._scheduling

    def pytest_xdist_newgateway(self, gateway: execnet.Gateway) -> None:
        self._pids[gateway.id] = gateway.remote_exec("import os; channel.send(os.getpid())").receive()

    def pytest_configure_node(self, node: Node) -> None:
        node.workerinput["rig_run"] = (str(self._run.folder), self._run.seed, self._run.origin)

    def pytest_xdist_node_collection_finished(self) -> None:
        if not self._knows_tests:
            self._knows_tests = True
            self._ledger.expect(Manifest.model_validate_json(self._run.manifest.read_bytes()))

    # Ending early

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        ended = threading.Event()
        in_background(self._take_urgent_notes, ended)
        try:
            with _on_interrupt(self._interrupt):
                outcome = yield
        finally:
            ended.set()
        if self._interrupted:
            raise KeyboardInterrupt
        return outcome

    def _take_urgent_notes(self, ended: threading.Event) -> None:
        """A report comes only when a test's phase ends, which is too late to say that production is being stopped."""
        while not ended.wait(0.1):
            for path in self._run.manifest.parent.glob(f"gw*{_URGENT}"):
                with contextlib.suppress(OSError):
                    if not self._ledger.commit(**json.loads(path.read_bytes())):
                        path.unlink()

    def _interrupt(self, *_: object) -> None:
        """xdist gives its workers ten seconds to end, which is too few to restore production. So we go on listening."""
        assert self._scheduling
        if self._interrupted or not self._scheduling.collection_is_completed:
            self._signal(list(self._pids), signal.SIGKILL if self._interrupted else signal.SIGTERM)
            raise KeyboardInterrupt  # the agents finish the job
        self._interrupted = True
        self._halt()

    def _halt(self) -> None:
        assert self._scheduling
        if not self._scheduling.halted:
            self._scheduling.halted = True
            in_background(self._urge, list(self._pids))

    def _urge(self, workers: Sequence[str]) -> None:
        """With SIGTERM, as a script's background job ignores SIGINT.

        Again and again, because two signals that come together may wake another thread than the one that is asleep.
        """
        while any(worker in self._pids for worker in workers):
            self._signal(workers, signal.SIGTERM)
            time.sleep(0.5)

    def _signal(self, workers: Sequence[str], number: int) -> None:
        for pid in filter(None, map(self._pids.get, workers)):  # our own children, which execnet reaps at the very end
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def pytest_testnodedown(self, node: Node) -> None:
        output: dict[str, Any] = getattr(node, "workeroutput", {})
        self._hear_out(node.gateway.id, output.get("rig_notes", ()))
        if "rig_interrupted" in output:
            self._halt()

    def _hear_out(self, worker: str, unwritten: Sequence[Mapping[str, Any]] = ()) -> None:
        self._pids.pop(worker, None)
        path, notes = _notes_path(self._run, worker), []
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    notes.append(json.loads(line))
            path.unlink()
        for note in (*notes, *unwritten):
            if "test" in note:
                self._ledger.put(TestRecord.model_validate(note["test"]))
            else:
                self._ledger.learn(note["rig"], note["facts"])

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if (rig := self._rig_of(crashitem)) is None:
            return
        self._orphaned.add(rig)
        finding = Finding(Cause.HARNESS_ERROR, "the xdist worker crashed during this test")
        findings = [FindingRecord.of(finding), *self._ledger[crashitem].findings]
        self._ledger.amend(crashitem, Verdict.ERROR, str(finding), cause=finding.cause, findings=findings)
        report.rig_verdict = Verdict.ERROR.value  # type: ignore[attr-defined]
        for test in self._ledger.record.tests_of(rig):
            if test.verdict is Verdict.NOT_RUN:
                self._ledger.amend(test.id, Verdict.BLOCKED, f"the xdist worker of rig {rig} crashed")
        self._ledger.save()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for worker in list(self._pids):
            self._hear_out(worker)
        with contextlib.suppress(OSError):
            self._run.manifest.unlink()
            self._run.manifest.parent.rmdir()
        with contextlib.suppress(KeyboardInterrupt):
            for name in sorted(self._orphaned):
                self._follow_up(name)

    def _follow_up(self, name: str) -> None:
        """A dead worker's agents clean up by themselves; getting their locks shows that they have."""
        rig = self._settings.rigs[name]
        hosts = Hosts(rig, self._run.folder / "logs" / name, self._run.origin)
        lease = Lease(hosts)
        try:
            raise_problems(connect(hosts))
            lease.lock(rig.timeouts.clean_up)
            lease.release()
        except RigFault as fault:
            self._ledger.learn(name, {"problems": [FindingRecord.of(finding) for finding in fault.findings]})
        finally:
            hosts.close()
