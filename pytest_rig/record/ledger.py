"""The record of a run in progress. Until `close`, what is on disk says `interrupted`, and so does a killed run's."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_rig.config.gates import Gate
from pytest_rig.outcomes import Verdict, worst
from pytest_rig.record.folder import RECORD, write_atomically
from pytest_rig.record.model import FindingRecord, GateRecord, RigRecord, RunRecord, TestRecord

_RAN = (Verdict.PASS, Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE)
_LARGE = 1 << 20
"""A larger record is written at this many bytes a second at most, or the cost would grow as the tests squared."""


def roll_up(tests: Iterable[TestRecord]) -> Verdict:
    """Selected tests that never ran keep the others from reading as a pass."""
    verdicts = {test.verdict for test in tests}
    if Verdict.NOT_RUN in verdicts and len(verdicts) > 1 and not verdicts & {Verdict.FAIL, Verdict.ERROR}:
        return Verdict.INTERRUPTED
    return worst(verdicts)


def _by_gate(tests: Iterable[TestRecord]) -> Mapping[tuple[str, str], list[TestRecord]]:
    """By rig and marker; empty for any other key."""
    found = collections.defaultdict(list)
    for test in tests:
        for marker in test.gates:
            found[test.rig, marker].append(test)
    return found


class Ledger:
    def __init__(self, folder: Path, record: RunRecord, gates: Mapping[str, Gate]) -> None:
        self.folder, self.record = folder, record
        self.trouble: str | None = None
        """Why the last attempt to write failed."""
        self._gates = gates
        self._places: dict[str, int] = {}
        self._texts: list[str] = []
        """Each test's JSON, so that saving does not serialise the whole run again."""
        self._unselected: list[TestRecord] = []
        self._changing = threading.RLock()
        self._next_write = 0.0
        self._deferred: threading.Timer | None = None

    def expect(self, selected: Sequence[TestRecord], unselected: Sequence[TestRecord]) -> None:
        for test in selected:
            self.put(test)
        self._unselected = list(unselected)
        for name, rig in self.record.rigs.items():
            rig.not_selected = [test.id for test in unselected if test.rig == name]
        self.save()

    def __contains__(self, test_id: str) -> bool:
        return test_id in self._places

    def __getitem__(self, test_id: str) -> TestRecord:
        return self.record.tests[self._places[test_id]]

    def put(self, test: TestRecord) -> None:
        with self._changing:
            place = self._places.setdefault(test.id, len(self._texts))
            self.record.tests[place : place + 1] = [test]
            self._texts[place : place + 1] = [test.model_dump_json()]

    def amend(self, test_id: str, verdict: Verdict, message: str, **more: Any) -> None:
        self.put(self[test_id].model_copy(update={"verdict": verdict, "message": message, **more}))

    def learn(self, rig: str, facts: Mapping[str, Any]) -> None:
        """What the rig's owner says of it. Trouble in giving the rig back is entered as a test of its own."""
        facts = dict(facts)
        problems = [FindingRecord.model_validate(problem) for problem in facts.pop("problems", ())]
        if "launches" in facts:
            facts["launches"] = self.record.rigs[rig].launches[: facts.pop("known_boots", 0)] + facts["launches"]
        with self._changing:
            learnt = self.record.rigs[rig] = RigRecord.model_validate({**dict(self.record.rigs[rig]), **facts})
            learnt.boots = len(learnt.launches)
        if problems:
            first = problems[0]
            entry = TestRecord(id=f"giving_back[rig={rig}]", rig=rig, verdict=Verdict.ERROR, findings=problems)
            self.put(entry.model_copy(update={"cause": first.cause, "message": str(first), "started": time.time()}))

    def _roll_up(self) -> None:
        selected, unselected = _by_gate(self.record.tests), _by_gate(self._unselected)
        for name, rig in self.record.rigs.items():
            rig.verdict = roll_up(self.record.tests_of(name))
            for marker, gate in self._gates.items():
                tests = selected[name, marker]
                total = len(tests) + len(unselected[name, marker])
                ran = sum(test.verdict in _RAN for test in tests)
                rig.gates[marker] = roll_up(tests)
                rig.gate_details[marker] = GateRecord(title=gate.title, ran=ran, total=total)

    def save(self) -> None:
        """At once, unless the record is large and has only just been written."""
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
            self._roll_up()
            self.record.seconds = round(time.time() - self.record.started, 3)
            head = self.record.model_dump_json(exclude={"tests"}, indent=1).removesuffix("\n}")
            tests = ",\n  ".join(self._texts)
            text = f'{head},\n "tests": [\n  {tests}\n ]\n}}\n'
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
        """`other_failures` counts those of tests that belong to no rig."""
        with self._changing:
            self._roll_up()
            self._conclude(cut_short, other_failures)
            self._write()

    def _conclude(self, cut_short: bool, other_failures: int) -> None:
        record = self.record
        verdicts = [rig.verdict for rig in record.rigs.values()]
        if other_failures:
            record.notes.append(f"{other_failures} failure(s) outside the rig tests")
            verdicts.append(Verdict.FAIL)
        if cut_short or roll_up(record.tests) is Verdict.INTERRUPTED:
            verdicts.append(Verdict.INTERRUPTED)
        record.verdict = worst(verdicts)
        if record.strict and record.succeeded and (undecided := self._undecided()):
            record.notes.append(f"--rig-strict fails the run: {'; '.join(undecided)}")
            record.verdict = Verdict.FAIL

    def _undecided(self) -> list[str]:
        loose = (Verdict.INCONCLUSIVE, Verdict.SKIPPED)
        gates = [
            f"{gate} on {name} is {verdict}"
            for name, rig in self.record.rigs.items()
            for gate, verdict in rig.gates.items()
            if verdict in loose
        ]
        return gates or [f"{name} is {rig.verdict}" for name, rig in self.record.rigs.items() if rig.verdict in loose]

    def discard(self) -> None:
        """For a run that was refused before it began."""
        self._cancel_deferred()
        (self.folder / RECORD).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
