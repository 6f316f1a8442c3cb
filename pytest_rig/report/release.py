"""The one screen of a release, in plain text."""

from __future__ import annotations

import collections
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.acceptance import is_a_trade
from pytest_rig.decision.release import Decision, decide, unexcused
from pytest_rig.llama.programs import commit_in
from pytest_rig.record.model import RunRecord, SkippedBy, TestRecord
from pytest_rig.record.resume import NOT_CARRIED
from pytest_rig.report import digest, figures
from pytest_rig.report.files import tables_of

_WORTH_TELLING = 0.9
"""A cost is listed as better if it has fallen to this share of the baseline's."""


def word(record: RunRecord, rig: str) -> str:
    """The release verdict as it is shown, such as "do not deploy"."""
    return str(record.rigs[rig].release).replace("-", " ")


def commits(record: RunRecord, rig: str) -> str:
    """Which builds were compared, such as "baseline 0c1e57098 to candidate f5e6915c2"."""
    boots = list(record.rigs[rig].launches)
    for test in record.tests_of(rig):
        boots += test.rested_on
    builds = {boot.variant: commit_in(boot.build) or boot.build for boot in boots if boot.build}
    tried = {boot.variant for boot in boots}

    def describe(variant: str) -> str:
        if variant in builds:
            return f"{variant} {builds[variant]}"
        return f"{variant} (never ready)" if variant in tried else f"{variant} (not started)"

    if record.rigs[rig].lacks_baseline:
        return f"{describe(CANDIDATE)}, with no baseline"
    return f"{describe(BASELINE)} to {describe(CANDIDATE)}"


def sections(record: RunRecord, rig: str, folder: Path) -> dict[str, list[str]]:
    """The screen's lines by their titles. A title with no lines is left out."""
    tests = record.tests_of(rig)
    decision = decide(record, rig)
    left_out = [test for test in decision.undecided if test.verdict is Verdict.BLOCKED and decision.worse]
    undecided = [test for test in decision.undecided if test not in left_out]
    known = [test for test in tests if test.verdict is Verdict.KNOWN_FAILURE and test not in undecided]
    required = {marker for marker, gate in record.rigs[rig].gate_details.items() if gate.required}
    found = {
        "launch": record.rigs[rig].differences,
        "worse": _grouped((_new_fault(test), test) for test in decision.worse),
        "not shown": _grouped((_why_undecided(test), test) for test in undecided) + decision.gaps,
        "better": list(_better(folder, tests)),
        "both builds": [_fault(test) for test in known if test.pre_existing],
        "accepted": [_fault(test) for test in known if not test.pre_existing],
        "changes": [*_changes(tests), *digest.upgrade(record, rig)[1:], *digest.twins(record, rig)],
        "run again": list(dict.fromkeys(note for test in tests for note in test.notes if note.startswith(NOT_CARRIED))),
        "not covered": list(_not_covered([test for test in tests if test not in undecided], left_out, required)),
        "next": _how_to_accept(decision, folder),
    }
    return {title: lines for title, lines in found.items() if lines}


def _changes(tests: Sequence[TestRecord]) -> list[str]:
    """What the checks found to differ without being worse, each once."""
    return list(dict.fromkeys(change for test in tests for step in test.steps for change in step.changes))


def _how_to_accept(decision: Decision, folder: Path) -> list[str]:
    """The command that accepts what blocks, if all of that is a trade which an owner may want to make."""
    faults = [finding for test in decision.worse for finding in unexcused(test) if finding.cause]
    if not faults or not all(map(is_a_trade, faults)):
        return []
    return [f"if you can live with that: {shlex.join(['pytest-rig', 'accept', os.path.relpath(folder)])}"]


def _grouped(reasons: Iterable[tuple[str, TestRecord]]) -> list[str]:
    """One line for each distinct reason, with the tests that have it."""
    names = collections.defaultdict(list)
    for reason, test in reasons:
        names[reason].append(digest.name_of(test))
    return [f"{reason} ({digest.some_of(each, 1)})" for reason, each in names.items()]


def _first_finding(test: TestRecord) -> str:
    return digest.first_line(str(test.findings[0])) if test.findings else digest.reason(test)


def _fault(test: TestRecord) -> str:
    return f"{_first_finding(test)} ({digest.name_of(test)})"


def _new_fault(test: TestRecord) -> str:
    """The test's worst finding that the baseline lacks. One that both have may come before it."""
    new = unexcused(test)
    for finding in test.findings:
        if finding in new:
            key = f" [key: {finding.key}]" if finding.key else ""
            return digest.first_line(str(finding)) + key
    return digest.reason(test)


def _why_undecided(test: TestRecord) -> str:
    if test.skipped_by is SkippedBy.MARKER:
        return f"a `skip` marker switches it off: {digest.reason(test)}"
    if test.pre_existing and test.verdict is Verdict.KNOWN_FAILURE:
        return f"a fault that the baseline has too kept the rest from being measured: {_first_finding(test)}"
    if test.accepted_findings and test.verdict is Verdict.KNOWN_FAILURE:
        return f"an accepted fault kept the rest from being measured: {_first_finding(test)}"
    if test.pre_existing:
        return f"{digest.reason(test)}, as on the baseline"
    return "; ".join([digest.reason(test), *(note for note in test.notes if "known_failures" in note)])


def _better(folder: Path, tests: Sequence[TestRecord]) -> Iterator[str]:
    costs: dict[str, tuple[Any, Any]] = {}
    for test in tests:
        for _, rows in tables_of(folder, test, "mended"):
            for row in rows:
                name = digest.without_rig(str(row.get("test")), test.rig)
                yield f"fixed: {row.get('cause')} in {name} ({digest.first_line(str(row.get('baseline')))})"
        for _, rows in tables_of(folder, test, "costs"):
            costs |= {str(row.get("counter")): (row.get(BASELINE), row.get(CANDIDATE)) for row in rows}

    for row in figures.ratios_of(folder, tests):
        if row.get("verdict") == "faster":
            yield f"faster: {row.get('metric')}, {figures.interval(row)}"

    lower = []
    for name, (old, new) in costs.items():
        if old and new and new < _WORTH_TELLING * old:
            lower.append(f"{name} {new / old - 1:+.0%}")
    if lower:
        yield f"cheaper: {digest.some_of(lower, 4)}"


def _not_covered(tests: Sequence[TestRecord], left_out: Sequence[TestRecord], required: set[str]) -> Iterator[str]:
    """What did not apply. A gate that a release can do without, and of which nothing applied, is only named."""
    if left_out:
        gates = dict.fromkeys(gate for test in left_out for gate in test.gates)
        yield f"left out once the answer was no: {', '.join(gates)}"

    skipped = [test for test in tests if test.verdict is Verdict.SKIPPED]
    applied = {gate for test in tests if test.verdict is not Verdict.SKIPPED for gate in test.gates}
    if idle := dict.fromkeys(gate for test in skipped for gate in test.gates if gate not in applied | required):
        yield f"gates that do not apply: {', '.join(idle)}"
    reasons = [digest.reason(test) for test in reversed(skipped) if not set(test.gates) <= set(idle)]
    if reasons:
        yield "; ".join(dict.fromkeys(reasons))
