"""The record of a run in progress. Until `close`, what is on disk says `interrupted`, and so does a killed run's."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_rig.config.gates import Gate
from pytest_rig.core.outcomes import Verdict, worst
from pytest_rig.core.runs_folder import remove_lone_gitignore
from pytest_rig.decision import account
from pytest_rig.decision.account import Manifest
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import write_atomically
from pytest_rig.record.model import FindingRecord, RigRecord, RunRecord, TestRecord

_LARGE = 1 << 20
"""A larger record is written at this many bytes a second at most, or the cost would grow as the tests squared."""


class Ledger:
    """Keeps a run's record in memory, and run.json up to date with it. Any thread may call it."""

    def __init__(self, folder: Path, record: RunRecord, gates: Mapping[str, Gate]) -> None:
        self.folder = folder
        self.record = record
        self.trouble: str | None = None
        """Why the last attempt to write failed."""
        self._gates = gates
        self._manifest = Manifest()
        self._places: dict[str, int] = {}
        """Each test's index in the record, by its id."""
        self._changing = threading.RLock()
        self._is_closed = False
        self._next_write = 0.0
        self._deferred: threading.Timer | None = None

    def expect(self, manifest: Manifest) -> None:
        """Enters every selected test as not run."""
        with self._changing:
            self._manifest = manifest
            self.record.unread = manifest.unread
            for entry in manifest.selected:
                self.put(entry.test)
            for name, rig in self.record.rigs.items():
                rig.not_selected = [test.id for test in manifest.unselected if test.rig == name]
                rig.bars = manifest.bars.get(name, [])
        self.save()

    def __contains__(self, test_id: str) -> bool:
        return test_id in self._places

    def __getitem__(self, test_id: str) -> TestRecord:
        return self.record.tests[self._places[test_id]]

    def put(self, test: TestRecord) -> None:
        """Enters a test, in place of its earlier entry if it has one."""
        with self._changing:
            if test.id in self._places:
                self.record.tests[self._places[test.id]] = test
            else:
                self._places[test.id] = len(self.record.tests)
                self.record.tests.append(test)

    def amend(self, test_id: str, verdict: Verdict, message: str, **more: Any) -> None:
        self.put(self[test_id].model_copy(update={"verdict": verdict, "message": message, **more}))

    def learn(self, rig: str, facts: Mapping[str, Any]) -> None:
        """Updates a rig's entry with some of its keys. Problems in giving the rig back become a test of their own."""
        facts = dict(facts)
        problems = [FindingRecord.model_validate(problem) for problem in facts.pop("problems", ())]
        with self._changing:
            if "launches" in facts:
                earlier = self.record.rigs[rig].launches[: facts.pop("known_boots", 0)]
                facts["launches"] = earlier + facts["launches"]
            updated = RigRecord.model_validate(dict(self.record.rigs[rig]) | facts)
            updated.boots = len(updated.launches)
            self.record.rigs[rig] = updated
        if problems:
            first = problems[0]
            entry = TestRecord(id=f"giving_back[rig={rig}]", rig=rig, verdict=Verdict.ERROR, findings=problems)
            self.put(entry.model_copy(update={"cause": first.cause, "message": str(first), "started": time.time()}))

    def commit(self, rig: str, facts: Mapping[str, Any]) -> str | None:
        """Like `learn`, for what must be on disk before the run goes on. Returns why it is not."""
        self.learn(rig, facts)
        self._write()
        return self.trouble

    def save(self) -> None:
        """Writes run.json: at once, or a little later if it is large and has only just been written."""
        with self._changing:
            if (wait := self._next_write - time.monotonic()) <= 0:
                self._write()
            elif self._deferred is None:
                self._deferred = threading.Timer(wait, self._write)
                self._deferred.daemon = True
                self._deferred.start()

    def _write(self) -> None:
        with self._changing:
            self._cancel_deferred()
            if not self._is_closed:  # else this would turn a rig whose release is not shown back into a pass
                account.settle_gates(self.record, self._manifest, self._gates)
            self.record.seconds = round(time.time() - self.record.started, 3)
            text = self.record.model_dump_json(indent=1) + "\n"
            self._next_write = time.monotonic() + (len(text) / _LARGE if len(text) > _LARGE else 0)
            try:
                write_atomically(self.folder / RECORD, text)
                self.trouble = None
            except OSError as error:
                self.trouble = f"{self.folder / RECORD} could not be written: {error.strerror}"

    def _cancel_deferred(self) -> None:
        if self._deferred:
            self._deferred.cancel()
        self._deferred = None

    def close(self, *, cut_short: bool, other_failures: int = 0) -> None:
        """Gives the bars, gates, rigs and the run their final verdicts, and writes the record."""
        with self._changing:
            account.settle_bars(self.record, self._manifest)
            account.settle_gates(self.record, self._manifest, self._gates)
            account.conclude(self.record, self._manifest, cut_short=cut_short, other_failures=other_failures)
            self._is_closed = True
            self._write()

    def spoil(self, why: str) -> None:
        """Turns a closed run into an error, for when its record or reports could not be written."""
        self.record.notes.append(why)
        self.record.verdict = worst([self.record.verdict, Verdict.ERROR])
        account.settle_release(self.record)
        self._write()

    def discard(self) -> None:
        """Removes the record of a run that was refused before it began, and its folder if that is then empty."""
        self._cancel_deferred()
        with contextlib.suppress(OSError):
            (self.folder / RECORD).unlink(missing_ok=True)
            remove_lone_gitignore(self.folder)
            self.folder.rmdir()
