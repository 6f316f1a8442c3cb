"""The one screen of a run of gate_release, in plain text."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.release import weigh
from pytest_rig.llama.programs import commit_in
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, figures
from pytest_rig.report.files import tables_of


def word(record: RunRecord, rig: str) -> str:
    return str(record.rigs[rig].release).replace("-", " ")


def commits(record: RunRecord, rig: str) -> str:
    boots = [*record.rigs[rig].launches, *(boot for test in record.tests_of(rig) for boot in test.rested_on)]
    builds = {boot.variant: commit_in(boot.build) or boot.build for boot in boots if boot.build}
    return " to ".join(f"{name} {builds.get(name, '(never ready)')}" for name in (BASELINE, CANDIDATE))


def sections(record: RunRecord, rig: str, folder: Path) -> dict[str, list[str]]:
    """Lines by title. None is empty."""
    tests, weighing = record.tests_of(rig), weigh(record, rig)
    known = [test for test in tests if test.verdict is Verdict.KNOWN_FAILURE]
    waiting = [test for test in weighing.undecided if test.verdict is Verdict.BLOCKED and weighing.worse]
    found = {
        "worse": _by_reason(weighing.worse),
        "not shown": _by_reason(test for test in weighing.undecided if test not in waiting) + weighing.gaps,
        "better": list(_better(folder, tests)),
        "both builds": [_fault(test) for test in known if test.pre_existing],
        "accepted": [_fault(test) for test in known if not test.pre_existing],
        "changes": digest.upgrade(record, rig)[1:] + digest.twins(record, rig),
        "not covered": _not_covered(tests, waiting),
    }
    return {title: lines for title, lines in found.items() if lines}


def _fault(test: TestRecord) -> str:
    said = digest.first_line(str(test.findings[0])) if test.findings else digest.reason(test)
    return f"{said} ({digest.name_of(test)})"


def _by_reason(tests: Iterable[TestRecord]) -> list[str]:
    names = collections.defaultdict(list)
    for test in tests:
        names[digest.reason(test) + ", as on the baseline" * test.pre_existing].append(digest.name_of(test))
    return [f"{reason} ({digest.some_of(each, 1)})" for reason, each in names.items()]


def _better(folder: Path, tests: Sequence[TestRecord]) -> Iterator[str]:
    for test in tests:
        for row in (row for _, rows in tables_of(folder, test, "mended") for row in rows):
            name = digest.without_rig(str(row.get("test")), test.rig)
            said = digest.first_line(str(row.get("baseline")))
            yield f"mended: {row.get('cause')} in {name} ({said})"
    for row in (row for row in figures.ratios_of(folder, tests) if row.get("verdict") == "faster"):
        yield f"faster: {row.get('metric')}, {figures.interval(row)}"
    costs = [row for test in tests for _, rows in tables_of(folder, test, "costs") for row in rows]
    sides = {row.get("counter"): (row.get(BASELINE), row.get(CANDIDATE)) for row in costs}
    lower = [f"{name} {new / old - 1:+.0%}" for name, (old, new) in sides.items() if old and new and new < 0.9 * old]
    if lower:
        yield f"cheaper: {digest.some_of(lower, 4)}"


def _not_covered(tests: Sequence[TestRecord], waiting: Sequence[TestRecord]) -> list[str]:
    """Gates of which nothing applied are only named."""
    gates = dict.fromkeys(gate for test in tests for gate in test.gates if gate != "gate_release")
    idle = [gate for gate in gates if all(test.verdict is Verdict.SKIPPED for test in tests if gate in test.gates)]
    skipped = [test for test in tests if test.verdict is Verdict.SKIPPED and not {*test.gates} <= {*idle}]
    left = ", ".join(dict.fromkeys(gate for test in waiting for gate in test.gates))
    return [
        *[f"left out once the answer was no: {left}"] * bool(left),
        *[f"gates that do not apply: {', '.join(idle)}"] * bool(idle),
        *filter(None, ["; ".join(dict.fromkeys(map(digest.reason, reversed(skipped))))]),
    ]
