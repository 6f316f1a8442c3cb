"""What a run was asked to show, and the outcome of each bar, gate and rig. What has no outcome is not a pass."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from pytest_rig.config.bars import Bar
from pytest_rig.config.gates import Gate
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Release, Verdict, worst
from pytest_rig.decision.release import decide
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
    """A test that is to run, with the launches that it will boot."""

    test: TestRecord
    boots: list[LaunchRecord] = []
    fresh: bool = False
    any_boot: bool = False
    shares_boots: bool = False
    skipped: str | None = None
    seconds: float | None = None
    """How long it will take, where the rig says so."""


class Manifest(BaseModel):
    """What a run is asked to show. It is known before any test runs."""

    selected: list[Selected] = []
    unselected: list[TestRecord] = []
    """The other tests of the same suite, whether or not pytest collected them."""
    unread: list[UnreadFile] = []
    named_gates: list[str] = []
    """The gates that the command line asks for."""
    bars: dict[str, list[ConfiguredBar]] = {}
    """By rig."""
    required_gates: dict[str, list[str]] = {}
    """By rig: the gates from which a release needs a result."""


def configured_bars(rig: RigConfig) -> list[ConfiguredBar]:
    """Every bar that rigs.toml sets for the rig: its own, its cells' and production's."""
    found = _bars_of_table("bars", rig.bars)
    for name, cell in rig.cells.items():
        found += _bars_of_table(f"cells.{name}.bars", cell.bars, cell=name)
    if rig.production:
        found += _bars_of_table("production.bars", rig.production.bars, of_production=True)
    return found


def _bars_of_table(table: str, bars: Mapping[str, Bar], **scope: Any) -> list[ConfiguredBar]:
    return [
        ConfiguredBar(key=f"{table}.{name}", metric=name, bar=str(bar), gating=bar.gating, **scope)
        for name, bar in bars.items()
    ]


def roll_up(tests: Iterable[TestRecord]) -> Verdict:
    """The verdict of a group of tests: their worst. If only some of them have run, the group is interrupted."""
    verdicts = {test.verdict for test in tests}
    has_failed = Verdict.FAIL in verdicts or Verdict.ERROR in verdicts
    if Verdict.NOT_RUN in verdicts and len(verdicts) > 1 and not has_failed:
        return Verdict.INTERRUPTED
    return worst(verdicts)


def _by_gate(tests: Iterable[TestRecord]) -> Mapping[tuple[str, str], list[TestRecord]]:
    """The tests by rig and marker. Any other key gives an empty list."""
    found = collections.defaultdict(list)
    for test in tests:
        for marker in test.gates:
            found[test.rig, marker].append(test)
    return found


def settle_gates(record: RunRecord, manifest: Manifest, gates: Mapping[str, Gate]) -> None:
    """Gives each gate and rig in the record its verdict, from the tests so far."""
    selected = _by_gate(record.tests)
    unselected = _by_gate(manifest.unselected)
    for name, rig in record.rigs.items():
        never_measured = [bar for bar in rig.bars if bar.gating and bar.outcome is BarOutcome.NEVER_MEASURED]
        for marker, gate in gates.items():
            tests = selected[name, marker]
            # A file that could not be read counts as a test of every gate that ran, since it may hold one.
            unread = len(manifest.unread) if tests else 0
            rig.gates[marker] = roll_up(tests)
            rig.gate_details[marker] = GateRecord(
                title=gate.title,
                required=marker in manifest.required_gates.get(name, ()),
                ran=sum(test.verdict in _RAN for test in tests),
                total=len(tests) + len(unselected[name, marker]) + unread,
                unread=unread,
                unmeasured=[bar.key for bar in never_measured if _under(bar, tests)],
            )
        rig.verdict = roll_up(record.tests_of(name))
        lacks_a_named_gate = any(not selected[name, marker] for marker in manifest.named_gates)
        if rig.verdict is Verdict.PASS and lacks_a_named_gate:
            rig.verdict = Verdict.INCONCLUSIVE


def _under(bar: ConfiguredBar, tests: Iterable[TestRecord]) -> list[TestRecord]:
    """The tests to which the bar applies."""
    if bar.of_production:
        return [test for test in tests if test.used_production]
    if bar.cell is None:
        return list(tests)
    return [test for test in tests if bar.cell in _cells_of(test)]


def _cells_of(test: TestRecord) -> list[str | None]:
    return [test.cell, *(launch.cell for launch in test.launches)]


def _outcome(bar: ConfiguredBar, tests: Sequence[TestRecord], unselected: Sequence[TestRecord]) -> BarOutcome:
    """What became of a bar, given the tests under it that were selected and those that were not."""
    judged = [step for test in tests for step in test.steps if step.judged]
    checks = [check for step in judged for check in step.bars if covers(bar.metric, check.metric)]
    if checks:
        return BarOutcome.HELD if all(check.holds for check in checks) else BarOutcome.MISSED

    passes = [test for test in tests if test.verdict is Verdict.PASS]
    if not passes:
        return BarOutcome.NOT_RUN
    if not unselected and not any(test.verdict in _CUT_SHORT for test in tests):
        return BarOutcome.NEVER_MEASURED

    # Some tests did not run. In these two cases, they would not have measured it either.
    kind = kind_of(bar.metric)
    has_other_labels = any(kind_of(name) == kind for step in judged for name in step.metrics)
    lacks_its_sensor = kind in TELEMETRY_UNITS and any(test.tokens for test in passes)
    return BarOutcome.NEVER_MEASURED if has_other_labels or lacks_its_sensor else BarOutcome.NOT_RUN


def settle_bars(record: RunRecord, manifest: Manifest) -> None:
    """Gives each bar its outcome. One that nothing measured is an error of the last test that passed under it."""
    errors: list[tuple[TestRecord, FindingRecord]] = []
    for name, rig in record.rigs.items():
        left_out = [test for test in manifest.unselected if test.rig == name and test.verdict is Verdict.NOT_RUN]
        for bar in rig.bars:
            tests = _under(bar, record.tests_of(name))
            bar.outcome = _outcome(bar, tests, _under(bar, left_out))
            if bar.gating and bar.outcome is BarOutcome.NEVER_MEASURED:
                passes = [test for test in tests if test.verdict is Verdict.PASS]
                errors.append((passes[-1], FindingRecord.of(unmeasured(bar.metric, f" (rigs.{name}.{bar.key})"))))

    # Only now, as a test that is no pass any more would change the outcome of the next bar.
    for test, finding in errors:
        test.findings.append(finding)
        test.verdict = finding.verdict
        test.cause = finding.cause
        test.message = "\n".join(map(str, test.findings))
        test.basis = None  # so that --rig-resume does not carry it


def conclude(record: RunRecord, manifest: Manifest, *, cut_short: bool, other_failures: int) -> None:
    """Gives the run its verdict. `other_failures` counts the failed tests that belong to no rig."""
    verdicts = [rig.verdict for rig in record.rigs.values()]
    for name, rig in record.rigs.items():
        for marker in manifest.named_gates:
            if not record.tests_of(name, marker):
                rig.notes.append(f"{marker} was asked for, and none of its tests was selected")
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
    elif record.strict and record.verdict in (Verdict.PASS, Verdict.INCONCLUSIVE) and (gaps := _strict_gaps(record)):
        record.notes.append(f"--rig-strict fails the run: {'; '.join(gaps)}")
        record.verdict = Verdict.FAIL


def settle_release(record: RunRecord) -> None:
    """Writes down each rig's release verdict, if the run is a release. One that is not shown is no pass."""
    for name, rig in record.rigs.items():
        if rig.release is None:
            continue
        decision = decide(record, name)
        rig.release = decision.verdict
        if decision.verdict is Release.NOT_SHOWN:
            rig.verdict = worst([rig.verdict, Verdict.INCONCLUSIVE])
            record.verdict = worst([record.verdict, Verdict.INCONCLUSIVE])


def decide_again(record: RunRecord) -> None:
    """Brings the verdicts of a finished release up to date, after some of its tests have got another verdict."""
    for name, rig in record.rigs.items():
        for marker in rig.gates:
            rig.gates[marker] = roll_up(record.tests_of(name, marker))
        rig.verdict = roll_up(record.tests_of(name))
    # A run's notes are about what went wrong outside its tests, which no acceptance covers.
    if not record.notes and record.verdict is not Verdict.INTERRUPTED:
        record.verdict = worst(rig.verdict for rig in record.rigs.values())
    settle_release(record)


def _strict_gaps(record: RunRecord) -> list[str]:
    """What `--rig-strict` objects to: gates or rigs that are undecided or skipped, and files that failed to load."""
    undecided = (Verdict.INCONCLUSIVE, Verdict.SKIPPED)
    gaps = []
    for name, rig in record.rigs.items():
        gaps += [f"{gate} on {name} is {verdict}" for gate, verdict in rig.gates.items() if verdict in undecided]
    if not gaps:
        gaps = [f"{name} is {rig.verdict}" for name, rig in record.rigs.items() if rig.verdict in undecided]
    gaps += [f"{file.path} was not collected" for file in record.unread if not file.on_purpose]
    return gaps
