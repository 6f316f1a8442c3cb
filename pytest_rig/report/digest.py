"""What every report says of a run, in plain text. Each report escapes it in its own way."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.decision.account import roll_up
from pytest_rig.record.model import BarOutcome, GateRecord, RunRecord, TestRecord

BAD = (Verdict.FAIL, Verdict.ERROR, Verdict.INTERRUPTED)
NO_GATE = "other"
_UNTRIED = (Verdict.BLOCKED, Verdict.SKIPPED, Verdict.NOT_RUN)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters spelt out, so that a model's or a log's text cannot steer a terminal or break XML."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def first_line(text: str, limit: int = 400) -> str:
    return clipped(text.partition("\n")[0], limit)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def name_of(test: TestRecord) -> str:
    """Without its file, and without the rig, under which every report lists it."""
    return without_rig(test.id, test.rig)


def without_rig(test_id: str, rig: str) -> str:
    name, mark = test_id.partition("::")[2] or test_id, re.escape(f"rig={rig}")
    return re.sub(rf"\[{mark}\]$|(?<=\[){mark}-|-{mark}(?=[-\]])", "", name, count=1)


def standing(test: TestRecord) -> str:
    """The verdict, with what a reader must not overlook."""
    words = ["carried over"] * bool(test.carried_from) + ["pre-existing"] * test.pre_existing
    return f"{test.verdict} ({', '.join(words)})" if words else test.verdict


def reason(test: TestRecord) -> str:
    """One line on why a test is not a pass."""
    return first_line(test.message).removeprefix(f"{test.verdict}: ") or "the run ended before this test"


def tally(tests: Iterable[TestRecord], unselected: int = 0) -> str:
    counts = collections.Counter(standing(test) for test in sorted(tests, key=lambda t: list(Verdict).index(t.verdict)))
    parts = [f"{count} {words}" for words, count in counts.items()]
    return ", ".join(parts + [f"{unselected} not selected"] * (unselected > 0)) or "no tests"


@dataclass(frozen=True)
class GateRow:
    marker: str
    title: str
    verdict: Verdict
    tests: list[TestRecord]
    ran: int
    total: int
    unread: int = 0
    unmeasured: Sequence[str] = ()

    @property
    def is_partial(self) -> bool:
        return 0 < self.ran < self.total or bool(self.unmeasured)

    @property
    def standing(self) -> str:
        return f"{self.verdict} (partial)" if self.is_partial else self.verdict

    @property
    def is_clean_pass(self) -> bool:
        """Only this is shown in green."""
        return not self.is_partial and all(test.verdict is Verdict.PASS for test in self.tests)

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(test.cause for test in self.tests if test.cause and test.verdict in BAD))

    @property
    def extent(self) -> str:
        return ", ".join([tally(self.tests), *self.gaps])

    @property
    def gaps(self) -> list[str]:
        """What makes it partial, besides its own tests' verdicts."""
        unselected = self.total - len(self.tests) - self.unread
        gaps = [f"{unselected} not selected"] * (unselected > 0)
        gaps += [f"{plural(self.unread, 'file')} not collected"] * (self.unread > 0)
        return gaps + [f"{plural(len(self.unmeasured), 'bar')} never measured"] * bool(self.unmeasured)


def gate_rows(record: RunRecord, rig: str) -> Iterator[GateRow]:
    """The gates of which a test was selected, then the tests of no gate."""
    details = record.rigs[rig].gate_details
    for marker, verdict in record.rigs[rig].gates.items():
        if tests := record.tests_of(rig, marker):
            known = details.get(marker) or GateRecord(title=marker, ran=_ran(tests), total=len(tests))
            yield GateRow(marker, known.title, verdict, tests, known.ran, known.total, known.unread, known.unmeasured)
    if loose := [test for test in record.tests_of(rig) if not test.gates and not is_giving_back(test)]:
        yield GateRow(NO_GATE, "In no gate", roll_up(loose), loose, _ran(loose), len(loose))


def _ran(tests: Iterable[TestRecord]) -> int:
    return sum(test.verdict not in (*_UNTRIED, Verdict.INTERRUPTED) for test in tests)


def absent_gates(record: RunRecord, rig: str) -> list[str]:
    return [marker for marker in record.rigs[rig].gates if not record.tests_of(rig, marker)]


def untried(record: RunRecord, rig: str) -> dict[str, list[str]]:
    """The names of the selected tests that did not run, by verdict and reason."""
    groups = collections.defaultdict(list)
    for test in record.tests_of(rig):
        if test.verdict in _UNTRIED:
            groups[f"{test.verdict}: {reason(test)}"].append(name_of(test))
    return groups


def some_of(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def twins(record: RunRecord, rig: str) -> list[str]:
    return [
        f"A/A: {' and '.join(pair)} ran the same binaries, arguments and environment, so comparing them tests no change"
        for pair in record.rigs[rig].twins
    ]


def upgrade(record: RunRecord, rig: str) -> list[str]:
    """Both commits, and then what changes for the rig's owner. Empty unless two different builds ran."""
    facts = record.rigs[rig].upgrade
    if not facts:
        return []
    changes = facts.get("changes") or ["no change was found in state files, the RPC protocol, flags or defaults"]
    return [f"{facts.get('baseline')} to {facts.get('candidate')}", *changes]


def caveats(record: RunRecord, rig: str) -> list[str]:
    """All that qualifies a rig's verdict, but for twins and what was not run. A note that tests share is said once."""
    shared = collections.defaultdict(list)
    for test in record.tests_of(rig):
        notes = list(test.notes)
        if test.verdict in (Verdict.KNOWN_FAILURE, Verdict.INCONCLUSIVE):
            notes.insert(0, f"{test.verdict}: {reason(test)}")
        if test.pre_existing and not any(note.startswith("pre-existing") for note in notes):
            notes.append("pre-existing: the baseline shares this failure")
        if test.carried_from and not any(note.startswith("carried over") for note in notes):
            notes.append(f"carried over from {test.carried_from}")
        for note in notes:
            shared[first_line(note)].append(name_of(test))
    notes = [f"{note} ({some_of(names)})" for note, names in shared.items()]
    return [*record.rigs[rig].notes, *_unshown(record, rig), *notes]


def _unshown(record: RunRecord, rig: str) -> Iterator[str]:
    facts, tests = record.rigs[rig], record.tests_of(rig)
    yield from (f"{file.path} was not collected, so no gate is known to be whole: {file.why}" for file in record.unread)
    for bar in (bar for bar in facts.bars if bar.outcome is BarOutcome.NEVER_MEASURED):
        yield f"{bar.key} ({bar.bar}) was never measured"
    cells = {None, *(test.cell for test in tests if test.verdict not in _UNTRIED)}
    waiting = [bar for bar in facts.bars if bar.outcome is BarOutcome.NOT_RUN and not bar.of_production]
    if keys := [bar.key for bar in waiting if bar.cell in cells]:
        yield f"no test that ran measures {some_of(keys, 6)}"
    limited = {bar.metric for test in tests for step in test.steps for bar in step.bars if bar.holds}
    for name in (name for name in facts.unmatched_events if name in limited):
        yield f"the limit on {name} held, but its pattern never matched a line; prove it with logs.samples.{name}"


def is_giving_back(test: TestRecord) -> bool:
    return test.id.startswith("giving_back[")


@dataclass(frozen=True)
class Alarm:
    """A rig that may not be as it was found."""

    title: str
    message: str
    remedy: str


def alarms(record: RunRecord) -> list[Alarm]:
    found = []
    for name, rig in record.rigs.items():
        remedy = _recover(record, name)
        if failed := next(filter(is_giving_back, record.tests_of(name)), None):
            found.append(Alarm(f"RIG {name} WAS NOT GIVEN BACK AS IT WAS FOUND", failed.message, remedy))
        elif record.verdict is Verdict.INTERRUPTED and rig.production.get("was_up") and "is_up" not in rig.production:
            message = "the record ends before production was seen healthy again"
            found.append(Alarm(f"PRODUCTION ON RIG {name} MAY BE DOWN", message, remedy))
    return found


def first_problem(record: RunRecord) -> TestRecord | None:
    """A wrong build explains whatever failed before it was found."""
    bad = [test for test in record.tests if test.verdict in BAD]
    return min(bad, key=lambda test: test.cause not in (Cause.WRONG_BUILD, Cause.BUILD_SKEW), default=None)


def run_problem(record: RunRecord) -> str | None:
    """Why a run did not succeed, where no test shows it. Without this, its list of tests would read as a pass."""
    if record.succeeded or first_problem(record) or record.verdict is Verdict.INCONCLUSIVE:
        return None
    if record.verdict is Verdict.INTERRUPTED:
        return "; ".join(["the run ended early", *record.notes])
    return "; ".join(record.notes) or "no test passed, so nothing was shown to hold"


def run_entry(record: RunRecord) -> TestRecord | None:
    """The run's own problem as a test, for the formats that have nothing but tests."""
    if record.verdict in BAD and (why := run_problem(record)):
        return TestRecord(id="the_run", rig="the run", verdict=record.verdict, message=why)
    return None


def scope(record: RunRecord, rig: str) -> list[tuple[str, str]]:
    """How far a rig's verdict reaches, as named facts."""
    unselected, rows = len(record.rigs[rig].not_selected), list(gate_rows(record, rig))
    partial = [f"{row.marker} ({row.ran} of {row.total} ran)" for row in rows if row.is_partial]
    facts = {
        "verdict": f"{record.rigs[rig].verdict}: {tally(record.tests_of(rig), unselected)}",
        "release": record.rigs[rig].release or "",
        "twins": "; ".join(twins(record, rig)),
        "upgrade": "; ".join(upgrade(record, rig)),
        "gates passed": ", ".join(row.marker for row in rows if row.is_clean_pass and row.marker != NO_GATE),
        "partial gates": ", ".join(partial),
        "gates not run": ", ".join(absent_gates(record, rig)),
    }
    notes = [(f"note {number}", note) for number, note in enumerate([*record.notes, *caveats(record, rig)], 1)]
    return [(name, text) for name, text in facts.items() if text] + notes


def _options(record: RunRecord, names: Sequence[str]) -> dict[str, str]:
    words, found = iter(record.command), {}
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            found[name] = value if equals else next(words, "")
    return found


def _recover(record: RunRecord, rig: str) -> str:
    config = [f"--config={path}" for path in _options(record, ["--rig-config"]).values()]
    return shlex.join(["pytest-rig", "recover", f"--rig={rig}", *config])


def replay(record: RunRecord, test: TestRecord) -> str:
    if is_giving_back(test):
        return _recover(record, test.rig)
    options = _options(record, ["--rig-config", "--rig-baseline", "--rig-candidate", "--rootdir"])
    kept = [f"{name}={value}" for name, value in options.items()]
    return shlex.join(["pytest", test.selector or test.id, f"--rig={test.rig}", f"--rig-seed={record.seed}", *kept])
