"""What a release found, in plain text and in full. summary.md has all of it, and the screen as much as fits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_rig.checks.cost.counts import Counter
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.blocking import ALREADY_NO
from pytest_rig.decision.release import Decision, decide
from pytest_rig.record.model import FindingRecord, RunRecord, SkippedBy, TestRecord
from pytest_rig.record.resume import NOT_CARRIED
from pytest_rig.report import digest, figures, measured
from pytest_rig.report.files import tables_of
from pytest_rig.report.regressions import build_name, fault_identity, new_faults

_WORTH_TELLING = 0.9
"""A cost is listed as better if it has fallen to this share of the baseline's."""
_LONGEST_LINE = 2000


@dataclass
class Item:
    """One thing to tell, and the tests that show it."""

    text: str
    finding: FindingRecord | None = None
    tests: list[TestRecord] = field(default_factory=list)

    def __str__(self) -> str:
        text = digest.first_line(self.text)
        if self.finding and self.finding.key:
            text += f"; key: {self.finding.key}"
        if self.tests:
            text += f" ({digest.some_of([digest.name_of(test) for test in self.tests], 1)})"
        return text


def word(record: RunRecord, rig: str) -> str:
    """The release verdict as it is shown, such as "do not deploy"."""
    return str(record.rigs[rig].release).replace("-", " ")


def commits(record: RunRecord, rig: str, names: Mapping[str, str] | None = None) -> str:
    """Which builds were compared: "baseline b7700 (0c1e57098) to candidate b9222 (f5e6915c2)".

    `names` has the user's names for the variants' builds, where the caller knows them.
    """
    tried = {boot.variant for boot in record.rigs[rig].launches}

    def describe(variant: str) -> str:
        given = (names or {}).get(variant)
        own = build_name(record, rig, variant)
        if own is None:
            state = "(never ready)" if variant in tried else "(not started)"
            return " ".join(filter(None, [variant, given, state]))
        if not given or given in own:
            return f"{variant} {own}"
        if own in given:
            return f"{variant} {given}"
        return f"{variant} {given} ({own.replace(' (', ', ').removesuffix(')')})"

    if record.rigs[rig].lacks_baseline:
        return f"{describe(CANDIDATE)}, with no baseline"
    return f"{describe(BASELINE)} to {describe(CANDIDATE)}"


def sections(record: RunRecord, rig: str, folder: Path) -> dict[str, list[str]]:
    """All that the release found, by title. A title with no lines is left out."""
    facts = record.rigs[rig]
    tests = record.tests_of(rig)
    decision = decide(record, rig)
    found: dict[str, Sequence[object]] = {
        "launch": facts.differences,
        "worse": worse(decision),
        "first bad": first_bad(record, rig),
        "not shown": not_shown(decision),
        "better": better(folder, tests),
        "old faults": known(decision, tests, is_shared=True),
        "accepted": known(decision, tests, is_shared=False),
        "changes": [*changes(tests), *digest.upgrade(record, rig)[1:], *digest.twins(record, rig)],
        "speed": measured.speed(record, rig, folder),
        "memory": measured.memory(record, rig, folder),
        "tested": measured.extent(record, rig),
        "downtime": measured.downtime(record, rig),
        "run again": list(dict.fromkeys(note for test in tests for note in test.notes if note.startswith(NOT_CARRIED))),
        "not tested": list(_not_tested(record, rig, decision)),
    }
    return {title: [str(line) for line in lines] for title, lines in found.items() if lines}


def worse(decision: Decision) -> list[Item]:
    """Each fault that the baseline lacks, once. A test on the stand-in and its twin on the real launch share one."""
    items: dict[object, Item] = {}
    for test in decision.worse:
        faults = new_faults(test)
        for finding in faults:
            item = items.setdefault(fault_identity(finding), Item(_head(finding), finding))
            item.tests.append(test)
        if not faults:
            items.setdefault(digest.reason(test), Item(digest.reason(test))).tests.append(test)
    return list(items.values())


def first_bad(record: RunRecord, rig: str) -> list[str]:
    facts = record.rigs[rig]
    if not facts.first_bad:
        return []
    return [facts.first_bad + (f"; the newest good one is {facts.last_good}" if facts.last_good else "")]


def not_shown(decision: Decision) -> list[Item]:
    """What applies and was not decided. Tests that a fault has kept from running are left to that fault's line."""
    has_a_cause = decision.worse or any(test.verdict in digest.BAD for test in decision.undecided)
    tests = [test for test in decision.undecided if not (has_a_cause and test.verdict is Verdict.BLOCKED)]
    worst_first = sorted(tests, key=lambda test: list(Verdict).index(test.verdict))
    return _grouped((_why_undecided(test), test) for test in worst_first) + [Item(gap) for gap in decision.gaps]


def known(decision: Decision, tests: Sequence[TestRecord], *, is_shared: bool) -> list[Item]:
    """The faults that do not block: those that the baseline has too, or else those that the user has accepted."""
    items: dict[object, Item] = {}
    for test in tests:
        if test.verdict is Verdict.KNOWN_FAILURE and test.pre_existing == is_shared and test not in decision.undecided:
            # A shared fault is only news, so one finding stands for its test. What was accepted is all shown.
            for finding in test.findings[:1] if is_shared else test.findings:
                items.setdefault(fault_identity(finding), Item(_head(finding), finding)).tests.append(test)
            if not test.findings:
                items.setdefault(digest.reason(test), Item(digest.reason(test))).tests.append(test)
    return list(items.values())


def changes(tests: Sequence[TestRecord]) -> list[str]:
    """What the checks found to differ without being worse, each once."""
    return list(dict.fromkeys(change for test in tests for step in test.steps for change in step.changes))


def better(folder: Path, tests: Sequence[TestRecord]) -> list[str]:
    """Faults that only the baseline has, speeds that rose, and costs that fell."""
    lines = []
    for test in tests:
        for _, rows in tables_of(folder, test, "mended"):
            for row in rows:
                name = str(row.get("test")).partition("[")[0]  # the same for both twins
                lines.append(f"fixed: {row.get('cause')} in {name} ({digest.first_line(str(row.get('baseline')))})")

    for row in measured.ratios(folder, tests):
        if row.get("verdict") == "faster":
            lines.append(f"faster: {measured.ratio_text(row)}")

    lower = []
    costs: dict[str, tuple[Any, Any]] = measured.costs(folder, tests)
    for name, (old, new) in costs.items():
        if figures.is_number(old) and figures.is_number(new) and 0 < new < _WORTH_TELLING * old:
            counter = Counter.parse(name)
            lower.append(f"{counter.in_words if counter else name} {new / old - 1:+.0%}")
    if lower:
        lines.append(f"cheaper: {digest.some_of(lower, 4)}")
    return list(dict.fromkeys(lines))


def _grouped(reasons: Iterable[tuple[str, TestRecord]]) -> list[Item]:
    """One item for each distinct reason, with the tests that have it."""
    items: dict[str, Item] = {}
    for reason, test in reasons:
        items.setdefault(reason, Item(reason)).tests.append(test)
    return list(items.values())


def _head(finding: FindingRecord) -> str:
    return digest.first_line(str(finding), _LONGEST_LINE)


def _first_finding(test: TestRecord) -> str:
    return _head(test.findings[0]) if test.findings else digest.reason(test)


def _why_undecided(test: TestRecord) -> str:
    if test.skipped_by is SkippedBy.MARKER:
        return f"a `skip` marker switches it off: {digest.reason(test)}"
    if test.verdict is Verdict.BLOCKED and test.message.startswith(ALREADY_NO):
        return "the run had ended at what is now accepted"
    if test.pre_existing and test.verdict is Verdict.KNOWN_FAILURE:
        return f"a fault that the baseline has too kept the rest from being measured: {_first_finding(test)}"
    if test.accepted_findings and test.verdict is Verdict.KNOWN_FAILURE:
        return f"an accepted fault kept the rest from being measured: {_first_finding(test)}"
    if test.pre_existing:
        return f"{digest.reason(test)}, as on the baseline"
    return "; ".join([digest.reason(test), *(note for note in test.notes if "known_failures" in note)])


def not_applicable(decision: Decision, tests: Sequence[TestRecord]) -> list[TestRecord]:
    """The tests that were skipped as they do not apply. One whose twin decides in its place is not among them."""
    skipped = [test for test in tests if test.verdict is Verdict.SKIPPED and test not in decision.undecided]
    return [test for test in skipped if test.skipped_by is not SkippedBy.REHEARSAL]


def _not_tested(record: RunRecord, rig: str, decision: Decision) -> Iterator[str]:
    """What did not apply. A gate that a release can do without, and of which nothing applied, is only named."""
    tests = record.tests_of(rig)
    left_out = [test for test in decision.undecided if test.verdict is Verdict.BLOCKED]
    if left_out and decision.worse:
        gates = dict.fromkeys(gate for test in left_out for gate in test.gates)
        yield f"left out once the answer was no: {', '.join(gates)}"

    skipped = not_applicable(decision, tests)
    required = {marker for marker, gate in record.rigs[rig].gate_details.items() if gate.required}
    applied = {gate for test in tests if test.verdict is not Verdict.SKIPPED for gate in test.gates}
    if idle := dict.fromkeys(gate for test in skipped for gate in test.gates if gate not in applied | required):
        yield f"gates that do not apply: {', '.join(idle)}"
    yield from dict.fromkeys(digest.reason(test) for test in reversed(skipped) if not set(test.gates) <= set(idle))
