"""The plain-text pieces from which every report is made: names, verdicts, counts, the gates' rows and alarms.

Each report escapes this text in its own way.
"""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.account import roll_up
from pytest_rig.record.model import GateRecord, RunRecord, TestRecord

BAD = (Verdict.FAIL, Verdict.ERROR, Verdict.INTERRUPTED)
"""The verdicts that are shown in red."""
NOT_STARTED = (Verdict.BLOCKED, Verdict.SKIPPED, Verdict.NOT_RUN)
NO_GATE = "other"
"""Stands in place of a marker in the row of the tests that belong to no gate."""

# Control characters but tab and newline; Unicode's line breaks and direction marks; what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a model or a log cannot steer a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def clipped(text: str, limit: int) -> str:
    """The text, cut to `limit` characters, and between two words if there is a gap nearby. It then ends in "..."."""
    if len(text) <= limit:
        return text
    gap = text.rfind(" ", max(limit - 40, 1), limit - 3)
    return f"{text[:gap]} ..." if gap > 0 else f"{text[: limit - 3]}..."


def first_line(text: str, limit: int = 400) -> str:
    """The text's first line, cut to `limit` characters."""
    return clipped(text.partition("\n")[0], limit)


def plural(count: int, noun: str) -> str:
    """The count with its noun: "1 boot", "2 boots"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    """A length of time in its two largest units: "45 s", "3 min 20 s", "2 h 5 min"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def some_of(names: Sequence[str], limit: int = 3) -> str:
    """The first `limit` names, and how many more there are: "a, b, c and 4 more"."""
    shown = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit} more"
    return shown


def first_few(lines: Sequence[str], limit: int, whole_list: str) -> list[str]:
    """The first `limit` lines. If there are more, a last line says how many, and names the file that has them."""
    shown = list(lines[:limit])
    if len(lines) > limit:
        shown.append(f"and {len(lines) - limit} more in {whole_list}")
    return shown


def name_of(test: TestRecord) -> str:
    """The test's id without its file, and without its rig, under which every report lists it anyway."""
    return without_rig(test.id, test.rig)


def without_rig(test_id: str, rig: str) -> str:
    """Shorten a test's id: "t.py::test_a[rig=mine-q8]" becomes "test_a[q8]"."""
    name = test_id.partition("::")[2] or test_id
    parameter = re.escape(f"rig={rig}")
    only = rf"\[{parameter}\]$"
    first = rf"(?<=\[){parameter}-"
    later = rf"-{parameter}(?=[-\]])"
    return re.sub(f"{only}|{first}|{later}", "", name, count=1)


def is_restore_failure(test: TestRecord) -> bool:
    """Whether this is no real test, but the entry that a record gets when a rig was not given back as it was found."""
    return test.id.startswith("giving_back[")


def verdict_text(test: TestRecord) -> str:
    """The test's verdict, with what a reader must not overlook: "pass (carried over)"."""
    remarks = []
    if test.carried_from:
        remarks.append("carried over")
    if test.stand_in:
        remarks.append("on a stand-in")
    if test.pre_existing:
        remarks.append("pre-existing")
    return f"{test.verdict} ({', '.join(remarks)})" if remarks else test.verdict


def reason(test: TestRecord) -> str:
    """One line that says why a test did not pass."""
    return first_line(test.message).removeprefix(f"{test.verdict}: ") or "the run ended before this test"


def count_verdicts(tests: Iterable[TestRecord], unselected: int = 0) -> str:
    """How many tests have each verdict, the worst first: "1 fail, 5 pass, 2 not selected"."""
    worst_first = sorted(tests, key=lambda test: list(Verdict).index(test.verdict))
    counts = collections.Counter(verdict_text(test) for test in worst_first)
    parts = [f"{count} {verdict}" for verdict, count in counts.items()]
    if unselected > 0:
        parts.append(f"{unselected} not selected")
    return ", ".join(parts) or "no tests"


@dataclass(frozen=True)
class GateRow:
    """What the gate table of a report says of one gate on one rig."""

    marker: str
    title: str
    verdict: Verdict
    tests: list[TestRecord]
    """Those that were selected."""
    ran: int
    """How many reached a verdict of their own."""
    total: int
    """How many the suite has, selected or not, plus `unread`."""
    unread: int = 0
    """How many files could not be collected, and may hold tests of this gate."""
    unmeasured: Sequence[str] = ()
    """The bars that nothing measured."""

    @property
    def is_partial(self) -> bool:
        return 0 < self.ran < self.total or bool(self.unmeasured)

    @property
    def verdict_text(self) -> str:
        return f"{self.verdict} (partial)" if self.is_partial else self.verdict

    @property
    def is_clean_pass(self) -> bool:
        """Whether the whole gate ran and every test passed. Only such a gate is shown in green."""
        return not self.is_partial and all(test.verdict is Verdict.PASS for test in self.tests)

    @property
    def causes(self) -> list[str]:
        """The cause of each failure or error, once each."""
        causes = [test.cause for test in self.tests if test.cause and test.verdict in BAD]
        return list(dict.fromkeys(causes))

    @property
    def gaps(self) -> list[str]:
        """What makes the gate partial, besides the verdicts of its selected tests."""
        gaps = []
        unselected = self.total - len(self.tests) - self.unread
        if unselected > 0:
            gaps.append(f"{unselected} not selected")
        if self.unread > 0:
            gaps.append(f"{plural(self.unread, 'file')} not collected")
        if self.unmeasured:
            gaps.append(f"{plural(len(self.unmeasured), 'bar')} never measured")
        return gaps


def gate_rows(record: RunRecord, rig: str) -> Iterator[GateRow]:
    """A row for each gate of which a test was selected on this rig, and then one for the tests of no gate."""
    for marker, verdict in record.rigs[rig].gates.items():
        tests = record.tests_of(rig, marker)
        if not tests:
            continue
        gate = record.rigs[rig].gate_details.get(marker)
        if gate is None:
            gate = GateRecord(title=marker, ran=_count_finished(tests), total=len(tests))
        yield GateRow(marker, gate.title, verdict, tests, gate.ran, gate.total, gate.unread, gate.unmeasured)
    others = [test for test in record.tests_of(rig) if not test.gates and not is_restore_failure(test)]
    if others:
        yield GateRow(NO_GATE, "In no gate", roll_up(others), others, _count_finished(others), len(others))


def _count_finished(tests: Iterable[TestRecord]) -> int:
    """How many of the tests ran to their end."""
    return sum(test.verdict not in (*NOT_STARTED, Verdict.INTERRUPTED) for test in tests)


def unselected_gates(record: RunRecord, rig: str) -> list[str]:
    """The markers of the gates of which no test was selected on this rig."""
    return [marker for marker in record.rigs[rig].gates if not record.tests_of(rig, marker)]


def tests_not_started(record: RunRecord, rig: str, names_per_line: int) -> list[str]:
    """A line for each reason why selected tests did not run, with the names of some of those tests."""
    names_by_reason = collections.defaultdict(list)
    for test in record.tests_of(rig):
        if test.verdict in NOT_STARTED:
            names_by_reason[f"{test.verdict}: {reason(test)}"].append(name_of(test))
    return [f"{why} ({some_of(names, names_per_line)})" for why, names in names_by_reason.items()]


def twins(record: RunRecord, rig: str) -> list[str]:
    """A line for each pair of variants that turned out to be the same launch, in the order of the rig's `twins`."""
    return [
        f"A/A: {' and '.join(pair)} ran the same binaries, arguments and environment, so comparing them tests no change"
        for pair in record.rigs[rig].twins
    ]


def upgrade(record: RunRecord, rig: str) -> list[str]:
    """A line with both commits, and then one for each change that the rig's owner should know of.

    Empty unless two different builds ran.
    """
    facts = record.rigs[rig].upgrade
    if not facts:
        return []
    changes = facts.get("changes") or ["no change was found in state files, the RPC protocol, flags or defaults"]
    return [f"{facts.get('baseline')} to {facts.get('candidate')}", *changes]


@dataclass(frozen=True)
class Alarm:
    """A warning that a rig may not be as it was found."""

    title: str
    message: str
    remedy: str
    """The command that repairs it."""


def alarms(record: RunRecord) -> list[Alarm]:
    """An alarm for each rig that was not given back, or whose record ends while production was still stopped."""
    found = []
    for name, rig in record.rigs.items():
        remedy = recover_command(record, name)
        failures = [test for test in record.tests_of(name) if is_restore_failure(test)]
        was_not_seen_again = rig.production.get("was_up") and "is_up" not in rig.production
        if failures:
            found.append(Alarm(f"RIG {name} WAS NOT GIVEN BACK AS IT WAS FOUND", failures[0].message, remedy))
        elif record.verdict is Verdict.INTERRUPTED and was_not_seen_again:
            message = "the record ends before production was seen healthy again"
            found.append(Alarm(f"PRODUCTION ON RIG {name} MAY BE DOWN", message, remedy))
    return found


def recover_command(record: RunRecord, rig: str) -> str:
    """The shell command that gives this rig back, with the rigs.toml that the run used."""
    argv = ["pytest-rig", "recover", f"--rig={rig}"]
    config = option_values(record.command, ["--rig-config"]).get("--rig-config")
    if config is not None:
        argv.append(f"--config={config}")
    return shlex.join(argv)


def option_values(command: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The last value of each named option in a command line, given as `--name=value` or as `--name value`."""
    values = {}
    words = iter(command)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values[name] = value if equals else next(words, "")
    return values
