"""What a run was asked to show, and the outcome of each item. What has none is not a pass."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from pytest_rig.config.bars import Bar
from pytest_rig.config.gates import Gate
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Release, Verdict, worst
from pytest_rig.decision.release import weigh
from pytest_rig.judge.bars import covers, kind_of, unmeasured
from pytest_rig.judge.results import TELEMETRY_UNITS
from pytest_rig.record.model import (
    BarOutcome,
    ConfiguredBar,
    FindingRecord,
    GateRecord,
    LaunchRecord,
    RunRecord,
    TestRecord,
    UnreadFile,
)

_RAN = (Verdict.PASS, Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE)
_CUT_SHORT = (Verdict.FAIL, Verdict.ERROR, Verdict.BLOCKED, Verdict.INTERRUPTED, Verdict.NOT_RUN)


class Selected(BaseModel):
    test: TestRecord
    boots: list[LaunchRecord] = []
    fresh: bool = False
    any_boot: bool = False
    skipped: str | None = None


class Manifest(BaseModel):
    """Known before any test runs."""

    selected: list[Selected] = []
    unselected: list[TestRecord] = []
    """Of the same suite, whether or not pytest collected them."""
    unread: list[UnreadFile] = []
    named_gates: list[str] = []
    bars: dict[str, list[ConfiguredBar]] = {}
    """By rig."""


def configured_bars(rig: RigConfig) -> list[ConfiguredBar]:
    tables: list[tuple[str, Mapping[str, Bar], dict[str, Any]]] = [("", rig.bars, {})]
    tables += [(f"cells.{name}.", cell.bars, {"cell": name}) for name, cell in rig.cells.items()]
    tables += [("production.", rig.production.bars, {"of_production": True})] if rig.production else []
    return [
        ConfiguredBar(key=f"{prefix}bars.{name}", metric=name, bar=str(bar), gating=bar.gating, **scope)
        for prefix, bars, scope in tables
        for name, bar in bars.items()
    ]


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


def settle_gates(record: RunRecord, manifest: Manifest, gates: Mapping[str, Gate]) -> None:
    """A file that could not be read counts as a test of every gate, since it may hold one."""
    selected, unselected = _by_gate(record.tests), _by_gate(manifest.unselected)
    for name, rig in record.rigs.items():
        never = [bar for bar in rig.bars if bar.gating and bar.outcome is BarOutcome.NEVER_MEASURED]
        for marker, gate in gates.items():
            tests = selected[name, marker]
            unread = len(manifest.unread) if tests else 0
            rig.gates[marker] = roll_up(tests)
            rig.gate_details[marker] = GateRecord(
                title=gate.title,
                ran=sum(test.verdict in _RAN for test in tests),
                total=len(tests) + len(unselected[name, marker]) + unread,
                unread=unread,
                unmeasured=[bar.key for bar in never if any(_applies(bar, test) for test in tests)],
            )
        rig.verdict = roll_up(record.tests_of(name))
        if rig.verdict is Verdict.PASS and any(not selected[name, marker] for marker in manifest.named_gates):
            rig.verdict = Verdict.INCONCLUSIVE


def _applies(bar: ConfiguredBar, test: TestRecord) -> bool:
    if bar.of_production:
        return test.used_production
    return bar.cell is None or bar.cell in (test.cell, *(launch.cell for launch in test.launches))


def _outcome(bar: ConfiguredBar, tests: Sequence[TestRecord], unselected: Sequence[TestRecord]) -> BarOutcome:
    judged = [step for test in tests for step in test.steps if step.judged]
    if holds := [ruling.holds for step in judged for ruling in step.bars if covers(bar.metric, ruling.metric)]:
        return BarOutcome.HELD if all(holds) else BarOutcome.MISSED
    passes, kind = [test for test in tests if test.verdict is Verdict.PASS], kind_of(bar.metric)
    if not passes:
        return BarOutcome.NOT_RUN
    # No other test would have done better: this kind has other labels here, or comes from sensors that all tests have.
    has_other_labels = any(kind_of(name) == kind for step in judged for name in step.metrics)
    is_hopeless = has_other_labels or (kind in TELEMETRY_UNITS and any(test.tokens for test in passes))
    is_whole = not unselected and not any(test.verdict in _CUT_SHORT for test in tests)
    return BarOutcome.NEVER_MEASURED if is_whole or is_hopeless else BarOutcome.NOT_RUN


def settle_bars(record: RunRecord, manifest: Manifest) -> None:
    """A bar that nothing measured is an error of the last test that passed under it."""
    blamed: list[tuple[TestRecord, FindingRecord]] = []
    for name, rig in record.rigs.items():
        left_out = [test for test in manifest.unselected if test.rig == name and test.verdict is Verdict.NOT_RUN]
        for bar in rig.bars:
            tests = [test for test in record.tests_of(name) if _applies(bar, test)]
            bar.outcome = _outcome(bar, tests, [test for test in left_out if _applies(bar, test)])
            if bar.gating and bar.outcome is BarOutcome.NEVER_MEASURED:
                last = next(test for test in reversed(tests) if test.verdict is Verdict.PASS)
                blamed.append((last, FindingRecord.of(unmeasured(bar.metric, f" (rigs.{name}.{bar.key})"))))
    for test, finding in blamed:
        test.findings.append(finding)
        test.verdict, test.cause, test.basis = finding.verdict, finding.cause, None
        test.message = "\n".join(map(str, test.findings))


def conclude(record: RunRecord, manifest: Manifest, *, cut_short: bool, other_failures: int) -> None:
    """`other_failures` counts those of tests that belong to no rig."""
    verdicts = [rig.verdict for rig in record.rigs.values()]
    for name, rig in record.rigs.items():
        empty = [marker for marker in manifest.named_gates if not record.tests_of(name, marker)]
        rig.notes += [f"{marker} was asked for, and none of its tests was selected" for marker in empty]
        if rig.lost:
            record.notes.append(f"the disk was full, and these are incomplete: {', '.join(rig.lost[:3])}")
            verdicts.append(Verdict.ERROR)
    if other_failures:
        record.notes.append(f"{other_failures} failure(s) outside the rig tests")
        verdicts.append(Verdict.FAIL)
    if cut_short or roll_up(record.tests) is Verdict.INTERRUPTED:
        verdicts.append(Verdict.INTERRUPTED)
    record.verdict = worst(verdicts)
    if any(rig.release for rig in record.rigs.values()):
        settle_release(record)
    elif record.strict and record.succeeded and (undecided := _undecided(record)):
        record.notes.append(f"--rig-strict fails the run: {'; '.join(undecided)}")
        record.verdict = Verdict.FAIL


def settle_release(record: RunRecord) -> None:
    for name, rig in record.rigs.items():
        rig.release = rig.release and weigh(record, name).word
        if rig.release is Release.NOT_SHOWN:
            rig.verdict = worst([rig.verdict, Verdict.INCONCLUSIVE])
            record.verdict = worst([record.verdict, Verdict.INCONCLUSIVE])


def _undecided(record: RunRecord) -> list[str]:
    loose = (Verdict.INCONCLUSIVE, Verdict.SKIPPED)
    gates = [
        f"{gate} on {name} is {verdict}"
        for name, rig in record.rigs.items()
        for gate, verdict in rig.gates.items()
        if verdict in loose
    ]
    rigs = [f"{name} is {rig.verdict}" for name, rig in record.rigs.items() if rig.verdict in loose]
    return (gates or rigs) + [f"{file.path} was not collected" for file in record.unread if not file.on_purpose]
