"""What qualifies a rig's verdict, and how far the verdict reaches, in plain text."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import BarOutcome, RunRecord, TestRecord
from pytest_rig.report import digest


def caveats(record: RunRecord, rig: str) -> list[str]:
    """The notes on a rig and its tests, and what was never measured. A note that several tests have is given once.

    Variants that were the same launch, and tests that did not run, are not among them: reports list those apart.
    """
    lines = list(record.rigs[rig].notes)
    for file in record.unread:
        lines.append(f"{file.path} was not collected, so no gate is known to be whole: {file.why}")
    rehearsed = sum(test.stand_in and test.verdict not in digest.NOT_STARTED for test in record.tests_of(rig))
    if rehearsed:
        where = "the same builds, flags and chat template, with a generated model on the CPU"
        lines.append(f"{digest.plural(rehearsed, 'test')} ran on a stand-in: {where}")
    lines += _unmeasured_bars(record, rig)
    lines += _unproven_patterns(record, rig)

    names_by_note = collections.defaultdict(list)
    for test in record.tests_of(rig):
        for note in _notes_of(test):
            names_by_note[digest.first_line(note)].append(digest.name_of(test))
    for note, names in names_by_note.items():
        lines.append(f"{note} ({digest.some_of(names)})")
    return lines


def _notes_of(test: TestRecord) -> list[str]:
    """The test's own notes, and one for each thing that qualifies its verdict and that they do not mention."""
    notes = list(test.notes)
    if test.verdict in (Verdict.KNOWN_FAILURE, Verdict.INCONCLUSIVE):
        notes.insert(0, f"{test.verdict}: {digest.reason(test)}")
    if test.pre_existing and not any(note.startswith("pre-existing") for note in notes):
        notes.append("pre-existing: the baseline shares this failure")
    if test.carried_from and not any(note.startswith("carried over") for note in notes):
        notes.append(f"carried over from {test.carried_from}")
    return notes


def _unmeasured_bars(record: RunRecord, rig: str) -> Iterator[str]:
    """A line for each bar of rigs.toml that was never measured, and one for all whose tests did not run."""
    cells_that_ran = {test.cell for test in record.tests_of(rig) if test.verdict not in digest.NOT_STARTED}
    not_run = []
    for bar in record.rigs[rig].bars:
        if bar.outcome is BarOutcome.NEVER_MEASURED:
            yield f"{bar.key} ({bar.bar}) was never measured"
        applies = not bar.of_production and (bar.cell is None or bar.cell in cells_that_ran)
        if bar.outcome is BarOutcome.NOT_RUN and applies:
            not_run.append(bar.key)
    if not_run:
        yield f"no test that ran measures {digest.some_of(not_run, 6)}"


def _unproven_patterns(record: RunRecord, rig: str) -> Iterator[str]:
    """A line for each limit on a log event that may have held only because the event's pattern is wrong."""
    metrics_that_held: set[str] = set()
    for test in record.tests_of(rig):
        for step in test.steps:
            metrics_that_held.update(bar.metric for bar in step.bars if bar.holds)
    for name in record.rigs[rig].unmatched_events:
        if name in metrics_that_held:
            yield f"the limit on {name} held, but its pattern never matched a line; prove it with logs.samples.{name}"


def scope(record: RunRecord, rig: str) -> list[tuple[str, str]]:
    """A rig's verdict and all that qualifies it, as (name, text) for the formats that have only properties."""
    rig_record = record.rigs[rig]
    rows = list(digest.gate_rows(record, rig))
    counts = digest.count_verdicts(record.tests_of(rig), len(rig_record.not_selected))
    passed = [row.marker for row in rows if row.is_clean_pass and row.marker != digest.NO_GATE]
    partial = [f"{row.marker} ({row.ran} of {row.total} ran)" for row in rows if row.is_partial]
    texts = {
        "verdict": f"{rig_record.verdict}: {counts}",
        "release": rig_record.release or "",
        "downtime": "" if rig_record.downtime is None else f"{rig_record.downtime:.0f} s",
        "depth": f"{rig_record.depth} tokens" if rig_record.depth else "",
        "twins": "; ".join(digest.twins(record, rig)),
        "upgrade": "; ".join(digest.upgrade(record, rig)),
        "gates passed": ", ".join(passed),
        "partial gates": ", ".join(partial),
        "gates not run": ", ".join(digest.unselected_gates(record, rig)),
    }
    facts = [(name, text) for name, text in texts.items() if text]
    for number, note in enumerate([*record.notes, *caveats(record, rig)], 1):
        facts.append((f"note {number}", note))
    return facts
