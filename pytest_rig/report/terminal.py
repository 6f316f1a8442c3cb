"""The text that ends a run in the terminal: the gates, the first cause and the verdict, or a release's screen."""

from __future__ import annotations

import io
import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest, problems
from pytest_rig.report.caveats import caveats
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import headlines, least_free
from pytest_rig.report.screen import screen

_MAX_NOTES = 12
_HEIGHT = 20
"""Of a release's screen. Whoever prints it has a few lines of their own."""
_INDENT = (0, 0, 0, 2)
"""A table cell's padding: top, right, bottom and left."""


def summary(record: RunRecord, folder: Path, *, width: int = 80, colour: bool = False) -> str:
    """The text for a terminal of this width. The tables that tests recorded are read from `folder`."""
    releases = [name for name, rig in record.rigs.items() if rig.release]
    if releases:
        screens = [
            screen(record, name, folder, width=width, height=_HEIGHT, colour=colour, with_alarms=name == releases[-1])
            for name in releases
        ]
        return "\n".join(screens)

    output = io.StringIO()
    # Rich keeps to the width only if it is given a height too.
    console = Console(file=output, width=max(width, 60), height=25, color_system="standard" if colour else None)
    for rig in record.rigs:
        _print_rig(console, record, rig, folder)
    _print_first_cause(console, record)
    _print_next_steps(console, record, folder)
    _print_line(console, f"verdict: {record.verdict}", "", f"bold {_style(record.verdict, record.succeeded)}")
    for alarm in digest.alarms(record):  # last, where the eye is
        _print_line(console, f"\n!!! {alarm.title} ".ljust(console.width, "!"), "", "bold white on red")
        _print_line(console, "", alarm.message)
        _print_line(console, "run: ", alarm.remedy, "bold red")
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def _style(verdict: Verdict, is_clean: bool = True) -> str:
    """The colour of a verdict. A pass is green only if `is_clean`."""
    if verdict in digest.BAD:
        return "bold red"
    return "green" if verdict is Verdict.PASS and is_clean else "yellow"


def _text(words: str, style: str = "") -> Text:
    """Text that rich shows as it is. In a plain string it would look for markup."""
    return Text(printable(words), style)


def _print_line(console: Console, label: str, words: str, label_style: str = "bold") -> None:
    """Print a styled label and plain words. The terminal does the wrapping, so that a command can be copied whole."""
    console.print(_text(label, label_style) + _text(words), soft_wrap=True)


def _print_rig(console: Console, record: RunRecord, name: str, folder: Path) -> None:
    """Print a rig's heading, its gates and its remarks."""
    rig = record.rigs[name]
    counts = digest.count_verdicts(record.tests_of(name), len(rig.not_selected))
    boots = digest.plural(rig.boots, "boot")
    _print_line(console, f"rig {name}: {rig.verdict}", f" ({counts}; {boots})", _style(rig.verdict))
    if rig.upgrade:
        commits, *changes = digest.upgrade(record, name)
        _print_line(console, "upgrade from ", commits)
        for change in changes:
            _print_line(console, "  - ", change)
    gates = _gates_table(record, name, folder)
    if gates.rows:
        console.print(gates)
        console.line()
    console.print(_remarks_table(record, name))
    console.line()


def _print_first_cause(console: Console, record: RunRecord) -> None:
    """Print the notes on the whole run, and the test to look at first with the command that repeats it."""
    for note in record.notes:
        _print_line(console, "note: ", note, "yellow")
    test = problems.first_problem(record)
    if test is None:
        run_problem = problems.run_problem(record)
        if run_problem and not record.notes:  # otherwise the notes have said it
            _print_line(console, "why: ", run_problem, "bold red")
        return
    _print_line(console, "first cause: ", digest.first_line(test.message), "bold red")
    keys = problems.finding_keys(test)
    if keys:
        _print_line(console, "keys: ", digest.some_of(keys))
    remark = " (pre-existing: the baseline shares it)" if test.pre_existing else ""
    _print_line(console, "in: ", test.id + remark)
    _print_line(console, "replay: ", problems.replay_command(record, test))


def _print_next_steps(console: Console, record: RunRecord, folder: Path) -> None:
    """Print how to resume an interrupted run, and where its reports are."""
    if folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    can_resume = any(test.basis for test in record.tests)
    if record.verdict is Verdict.INTERRUPTED and can_resume:
        _print_line(console, "resume: ", f"add {shlex.quote(f'--rig-resume={folder}')} to the same command")
    _print_line(console, "report: ", str(folder / "summary.md"))
    _print_line(console, "charts: ", shlex.join(["pytest-rig", "report", str(folder), "--open"]))


def _labelled_table() -> Table:
    """An empty table with no header, for rows of a short label and a text that may be folded."""
    table = Table(box=None, padding=_INDENT, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _gates_table(record: RunRecord, rig: str, folder: Path) -> Table:
    table = Table(box=None, padding=_INDENT, header_style="dim")
    for title in ("gate", "verdict", "passed"):
        table.add_column(title, no_wrap=True)
    table.add_column("causes and figures", overflow="fold")
    for gate in digest.gate_rows(record, rig):
        verdict = _text(gate.verdict_text, _style(gate.verdict, gate.is_clean_pass))
        passed = sum(test.verdict is Verdict.PASS for test in gate.tests)
        description = _text(gate.title, "dim")
        facts = _gate_facts(gate, folder)
        if facts:
            description += _text(f": {'; '.join(facts)}")
        table.add_row(_text(gate.marker), verdict, _text(f"{passed} of {gate.total}"), description)
    return table


def _gate_facts(gate: digest.GateRow, folder: Path) -> list[str]:
    """What a gate's verdict and its count of passes do not tell: other verdicts, gaps, causes and figures."""
    exceptions = gate.gaps
    unlike_the_gate = [test for test in gate.tests if digest.verdict_text(test) not in (gate.verdict, Verdict.PASS)]
    if unlike_the_gate:
        exceptions = [digest.count_verdicts(unlike_the_gate), *exceptions]
    facts = [", ".join(exceptions)] if exceptions else []
    return facts + gate.causes + headlines(folder, gate.tests, 3)


def _remarks_table(record: RunRecord, rig: str) -> Table:
    """What was not run, what qualifies the verdict, and the least free memory."""
    not_run = digest.tests_not_started(record, rig, names_per_line=3)
    unselected_gates = digest.unselected_gates(record, rig)
    if unselected_gates:
        not_run.insert(0, ", ".join(unselected_gates))
    notes = digest.twins(record, rig) + caveats(record, rig)

    table = _labelled_table()
    for label, lines in (("not run", not_run), ("note", notes)):
        for line in digest.first_few(lines, _MAX_NOTES, "summary.md"):
            table.add_row(_text(label, "yellow"), _text(line))
    memory = least_free(record.tests_of(rig))
    if memory:
        table.add_row(_text("memory", "dim"), _text(f"least free: {memory}"))
    return table
