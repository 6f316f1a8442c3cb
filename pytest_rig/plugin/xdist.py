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
"""The ending of a worker's file with facts that must be in the record before that worker goes on."""
_SECONDS_TO_WAIT = 30


@contextlib.contextmanager
def _on_interrupt(handler: Callable[..., None]) -> Iterator[None]:
    """Handles the signals that end a run. One that is ignored, as SIGHUP is under nohup, stays ignored."""
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _notes_path(run: Run, worker: str) -> Path:
    """The file in which a worker leaves facts for the controller, which reads it when that worker is down."""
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
        """Has the controller write these facts to the record, and waits for that. Returns why it failed, or None."""
        path = self._path.with_suffix(_URGENT)
        try:
            write_atomically(path, json.dumps({"rig": rig, "facts": facts}))
        except OSError as error:
            return f"{path} could not be written: {error.strerror}"
        # The controller removes the file once the record is on disk.
        if wait_until(lambda: not path.exists(), _SECONDS_TO_WAIT):
            return None
        path.unlink(missing_ok=True)
        return "the xdist controller has not written the record"

    def put(self, test: TestRecord) -> None:
        self._note({"test": test.model_dump(mode="json")})

    def _note(self, note: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(note), file=file)
        except OSError:  # then it goes with xdist's own output, which only a clean end delivers
            self._output.setdefault("rig_notes", []).append(note)

    def _interrupt(self, *_: object) -> None:
        """Interrupts the tests, once. Ctrl-C comes from the terminal and again from the controller."""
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
        """Tells the controller why this worker stops. pytest calls this for `pytest.exit` too."""
        self._output["rig_interrupted"] = str(excinfo.value) or "interrupted"

    def pytest_sessionfinish(self) -> None:
        """Makes an interrupted worker end normally. xdist would take it for a crashed one, and start another."""
        if reason := self._output.get("rig_interrupted"):
            self._output.update(exitstatus=int(pytest.ExitCode.TESTS_FAILED), shouldstop=reason)


class XdistController:
    """Hands each rig to one worker, and sees that the record is whole however the workers end."""

    def __init__(self, settings: Settings, run: Run, recorder: Recorder) -> None:
        self._settings = settings
        self._run = run
        self._ledger = recorder.ledger
        self._scheduling: RigScheduling | None = None
        self._pids: dict[str, int] = {}
        """The pids of the workers that are up, by their names."""
        self._orphaned: set[str] = set()
        """The rigs whose worker has crashed."""
        self._knows_tests = False
        self._interrupted = False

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
        """Records what workers cannot wait to say, such as that production is being stopped, until `ended` is set."""
        while not ended.wait(0.1):
            for path in self._run.manifest.parent.glob(f"gw*{_URGENT}"):
                with contextlib.suppress(OSError):
                    if not self._ledger.commit(**json.loads(path.read_bytes())):
                        path.unlink()

    def _interrupt(self, *_: object) -> None:
        """The first Ctrl-C stops the workers and waits for them. The second kills them.

        Left to itself, xdist gives its workers ten seconds to end, which is too few to restore production.
        """
        assert self._scheduling
        if self._interrupted or not self._scheduling.collection_is_completed:
            self._signal(list(self._pids), signal.SIGKILL if self._interrupted else signal.SIGTERM)
            raise KeyboardInterrupt  # the agents finish the job
        self._interrupted = True
        self._halt()

    def _halt(self) -> None:
        """Sends no more tests, and interrupts those that are running."""
        assert self._scheduling
        if not self._scheduling.halted:
            self._scheduling.halted = True
            in_background(self._interrupt_until_down, list(self._pids))

    def _interrupt_until_down(self, workers: Sequence[str]) -> None:
        """Sends the workers SIGTERM until they are down. A script's background job would ignore SIGINT.

        Once is not enough, as two signals that come together may wake another thread than the one that is asleep.
        """
        while any(worker in self._pids for worker in workers):
            self._signal(workers, signal.SIGTERM)
            time.sleep(0.5)

    def _signal(self, workers: Sequence[str], number: int) -> None:
        # They are our own children, and execnet reaps them only at the very end, so no pid is another's by now.
        for worker in workers:
            if pid := self._pids.get(worker):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def pytest_testnodedown(self, node: Node) -> None:
        output: dict[str, Any] = getattr(node, "workeroutput", {})
        self._read_notes(node.gateway.id, output.get("rig_notes", ()))
        if "rig_interrupted" in output:
            self._halt()

    def _read_notes(self, worker: str, unwritten: Sequence[Mapping[str, Any]] = ()) -> None:
        """Records what a worker that is down has left in its file, and the notes that it could not write there."""
        self._pids.pop(worker, None)
        path = _notes_path(self._run, worker)
        notes = []
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a crash may have cut the last line
                    notes.append(json.loads(line))
            path.unlink()
        for note in (*notes, *unwritten):
            if "test" in note:
                self._ledger.put(TestRecord.model_validate(note["test"]))
            else:
                self._ledger.learn(note["rig"], note["facts"])

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """Makes the test during which a worker crashed an error, and blocks the rest of its rig's tests."""
        rig = self._rig_of(crashitem)
        if rig is None:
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
            self._read_notes(worker)
        with contextlib.suppress(OSError):
            self._run.manifest.unlink()
            self._run.manifest.parent.rmdir()
        with contextlib.suppress(KeyboardInterrupt):
            for name in sorted(self._orphaned):
                self._wait_for_clean_up(name)

    def _wait_for_clean_up(self, name: str) -> None:
        """Waits until a crashed worker's agents have given their rig back, which they have once its locks are free."""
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
