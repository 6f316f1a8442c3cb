"""pytest-xdist: one worker owns each rig for the whole run, and a test that crashed its worker is not run again."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import pytest
from xdist.workermanage import WorkerController

from pytest_rig.deploy.lease import Lease
from pytest_rig.deploy.preflight import connect, raise_problems
from pytest_rig.deploy.site import Site
from pytest_rig.outcomes import Cause, Finding, RigFault, Verdict
from pytest_rig.plugin.recorder import Recorder
from pytest_rig.plugin.settings import Run, Settings
from pytest_rig.record.model import FindingRecord


class RigScheduling:
    """xdist's scheduler protocol. A batch is all of a rig's tests, or a file of tests that need no rig."""

    def __init__(self, workers: int, rig_of: Callable[[str], str | None]) -> None:
        self._workers, self._rig_of = workers, rig_of
        self._pending: dict[WorkerController, list[int]] = {}
        self._collected: set[WorkerController] = set()
        self._collection: Sequence[str] | None = None
        self._batches: list[list[int]] | None = None

    @property
    def nodes(self) -> list[WorkerController]:
        return list(self._pending)

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collected) >= self._workers

    @property
    def tests_finished(self) -> bool:
        """A worker holds its last test back until it is told to shut down."""
        return self._batches == [] and all(len(pending) < 2 for pending in self._pending.values())

    @property
    def has_pending(self) -> bool:
        return bool(self._batches) or any(self._pending.values())

    def add_node(self, node: WorkerController) -> None:
        self._pending[node] = []

    def add_node_collection(
        self, node: WorkerController, collection: Sequence[str], group_names: object = None
    ) -> None:
        if self._collection is not None and list(collection) != list(self._collection):
            raise pytest.UsageError(f"xdist worker {node.gateway.id} collected other tests than the first worker")
        self._collection = collection
        self._collected.add(node)

    def schedule(self) -> None:
        if self._batches is None:
            batches: dict[tuple[str | None, str], list[int]] = {}
            for index, test in enumerate(self._collection or ()):
                rig = self._rig_of(test)
                batches.setdefault((rig, "" if rig else test.partition("::")[0]), []).append(index)
            self._batches = [batch for _, batch in sorted(batches.items(), key=lambda item: item[0][0] is None)]
        for node in self.nodes:  # every worker gets a batch before any gets its second
            self._top_up(node, once=True)
        for node in self.nodes:
            self._top_up(node)

    def _top_up(self, node: WorkerController, *, once: bool = False) -> None:
        pending = self._pending[node]
        while self._batches is not None and node in self._collected and not node.shutting_down and len(pending) < 2:
            if not self._batches:
                node.shutdown()
                return
            pending += (batch := self._batches.pop(0))
            node.send_runtest_some(batch)
            if once:
                return

    def mark_test_complete(self, node: WorkerController, item_index: int, duration: float = 0) -> None:
        self._pending[node].remove(item_index)
        self._top_up(node)

    def mark_test_pending(self, item: str) -> None:
        """Nothing is run again: what crashed a worker may be what harms a rig."""

    def remove_pending_tests_from_node(self, node: WorkerController, indices: Sequence[int]) -> None:
        raise NotImplementedError("tests are never stolen from the worker that owns their rig")

    def remove_node(self, node: WorkerController) -> str | None:
        pending = self._pending.pop(node)
        if not pending:
            return None
        assert self._collection is not None
        assert self._batches is not None
        crashed = self._collection[pending[0]]
        again: dict[str | None, list[int]] = {}
        for index in pending[1:]:
            if (rig := self._rig_of(self._collection[index])) is None or rig != self._rig_of(crashed):
                again.setdefault(rig, []).append(index)
        self._batches += again.values()
        return crashed


class Controller:
    def __init__(self, settings: Settings, run: Run, recorder: Recorder) -> None:
        self._settings, self._run, self._recorder = settings, run, recorder
        self._ledger = recorder.ledger
        self._orphaned: set[str] = set()
        self._knows_tests = False

    def pytest_configure_node(self, node: WorkerController) -> None:
        node.workerinput["rig_run"] = (str(self._run.folder), self._run.seed, self._run.origin)

    def pytest_xdist_node_collection_finished(self) -> None:
        if not self._knows_tests:
            self._knows_tests = True
            self._recorder.expect(json.loads(self._run.manifest.read_text(encoding="utf-8")))

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> RigScheduling:
        workers = sum(int(spec.partition("*")[0]) if "*" in spec else 1 for spec in config.getoption("tx"))
        return RigScheduling(workers, lambda test: self._ledger[test].rig if test in self._ledger else None)

    def pytest_testnodedown(self, node: WorkerController) -> None:
        output: dict[str, Any] = getattr(node, "workeroutput", {})
        for rig, facts in output.get("rig_facts", {}).items():
            self._ledger.learn(rig, facts)

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if crashitem not in self._ledger:
            return
        rig = self._ledger[crashitem].rig
        self._orphaned.add(rig)
        finding = Finding(Cause.HARNESS_ERROR, "the xdist worker crashed during this test")
        self._ledger.amend(
            crashitem, Verdict.ERROR, str(finding), cause=finding.cause, findings=[FindingRecord.of(finding)]
        )
        report.rig_verdict = Verdict.ERROR.value  # type: ignore[attr-defined]
        for test in self._ledger.record.tests_of(rig):
            if test.verdict is Verdict.NOT_RUN:
                self._ledger.amend(test.id, Verdict.BLOCKED, f"the xdist worker of rig {rig} crashed")
        self._ledger.save()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """A dead worker's agents clean up by themselves; getting their locks shows that they have."""
        for name in self._orphaned:
            rig = self._settings.rigs[name]
            site = Site(rig, self._run.folder / "logs" / name, self._run.origin)
            lease = Lease(site)
            try:
                raise_problems(connect(site))
                lease.lock(rig.timeouts.link + rig.timeouts.drain + rig.timeouts.restore)
                lease.release()
            except RigFault as fault:
                self._ledger.learn(name, {"problems": [FindingRecord.of(finding) for finding in fault.findings]})
            finally:
                site.close()
