"""What every report says first, in plain text."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.outcomes import Verdict
from pytest_rig.record.ledger import roll_up
from pytest_rig.record.model import MetricRecord, RunRecord, TestRecord

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters spelt out, so that a model's or a log's text cannot steer a terminal or break XML."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def figure(metric: MetricRecord) -> str:
    if metric.value is None:
        return "not a number"
    if metric.unit == "share":
        return f"{metric.value:.0%}"
    number = f"{metric.value:,.0f}" if abs(metric.value) >= 1000 else f"{metric.value:.3g}"
    return f"{number} {metric.unit}".strip()


@dataclass(frozen=True)
class GateRow:
    marker: str
    title: str
    verdict: Verdict
    extent: str
    tests: list[TestRecord]


def gate_rows(record: RunRecord, rig: str) -> Iterator[GateRow]:
    """The gates of which a test was selected, then the tests of no gate."""
    details = record.rigs[rig].gate_details
    for marker, verdict in record.rigs[rig].gates.items():
        if tests := record.tests_of(rig, marker):
            ran, total = details[marker].ran, details[marker].total
            extent = f"{ran} of {total} ran" + (", partial" if 0 < ran < total else "")
            yield GateRow(marker, details[marker].title, verdict, extent, tests)
    if loose := [test for test in record.tests_of(rig) if not test.gates]:
        yield GateRow("other", "In no gate", roll_up(loose), f"{len(loose)} test(s)", loose)


def first_problem(record: RunRecord) -> TestRecord | None:
    """A rig that was not given back comes before all else."""
    bad = [test for test in record.tests if test.verdict in (Verdict.FAIL, Verdict.ERROR, Verdict.INTERRUPTED)]
    return min(bad, key=lambda test: not test.id.startswith("giving_back"), default=None)


def replay(record: RunRecord, test: TestRecord) -> str:
    if "::" not in test.id:
        return shlex.join(["pytest-rig", "recover", f"--rig={test.rig}"])
    words, kept = iter(record.command), []
    for word in words:
        if word.partition("=")[0] in ("--rig-config", "--rig-baseline", "--rig-candidate"):
            kept += [word] if "=" in word else [word, next(words, "")]
    return shlex.join(["pytest", test.id, f"--rig={test.rig}", f"--rig-seed={record.seed}", *kept])
