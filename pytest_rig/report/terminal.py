"""The verdict at the end of a run."""

from __future__ import annotations

import io
import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_rig.core.outcomes import Release, Verdict
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest, release
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import headlines, least_free

_MOST_NOTES = 12
_MOST_OF_A_KIND = 4
_WORDS = {Release.DEPLOY: "bold green", Release.DO_NOT_DEPLOY: "bold red", Release.NOT_SHOWN: "bold yellow"}


def _style(verdict: Verdict, is_clean: bool = True) -> str:
    if verdict in digest.BAD:
        return "bold red"
    return "green" if verdict is Verdict.PASS and is_clean else "yellow"


def _text(words: str, style: str = "") -> Text:
    """Never a plain string, in which rich would look for markup."""
    return Text(printable(words), style)


def summary(record: RunRecord, folder: Path, *, width: int = 80, colour: bool = False) -> str:
    page = io.StringIO()
    console = Console(file=page, width=max(width, 60), height=25, color_system="standard" if colour else None)

    def say(label: str, words: str, style: str = "") -> None:
        """The terminal does the wrapping, so that a command can be copied whole."""
        console.print(_text(label, style or "bold") + _text(words), soft_wrap=True)

    for name, rig in record.rigs.items():
        tests = digest.tally(record.tests_of(name), len(rig.not_selected))
        head = f"rig {name}: {release.commits(record, name) if rig.release else rig.verdict}"
        say(head, f" ({tests}; {digest.plural(rig.boots, 'boot')})", _style(rig.verdict))
        if rig.release:
            console.print(_release(record, name, folder))
            console.line()
            continue
        for number, line in enumerate(digest.upgrade(record, name)):
            say("  - " if number else "upgrade from ", line)
        if (gates := _gates(record, name, folder)).rows:
            console.print(gates)
            console.line()
        console.print(_remarks(record, name))
        console.line()
    for note in record.notes:
        say("note: ", note, "yellow")
    if problem := digest.first_problem(record):
        say("first cause: ", digest.first_line(problem.message), "bold red")
        say("in: ", problem.id + " (pre-existing: the baseline shares it)" * problem.pre_existing)
        say("replay: ", digest.replay(record, problem))
    elif (why := digest.run_problem(record)) and not record.notes:
        say("why: ", why, "bold red")
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    if record.verdict is Verdict.INTERRUPTED and any(test.basis for test in record.tests):
        say("resume: ", f"add {shlex.quote(f'--rig-resume={shown}')} to the same command")
    say("report: ", str(shown / "summary.md"))
    say("charts: ", shlex.join(["pytest-rig", "report", str(shown), "--open"]))
    say(f"verdict: {record.verdict}", "", f"bold {_style(record.verdict)}")
    for name, rig in record.rigs.items():
        if rig.release:
            say(f"rig {name}: {release.word(record, name).upper()}", "", _WORDS[rig.release])
    for alarm in digest.alarms(record):  # last, where the eye is
        say(f"\n!!! {alarm.title} ".ljust(console.width, "!"), "", "bold white on red")
        say("", alarm.message)
        say("run: ", alarm.remedy, "bold red")
    return "".join(f"{line.rstrip()}\n" for line in page.getvalue().splitlines())


def _release(record: RunRecord, rig: str, folder: Path) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for title, lines in release.sections(record, rig, folder).items():
        more = [f"and {len(lines) - _MOST_OF_A_KIND} more in summary.md"] * (len(lines) > _MOST_OF_A_KIND)
        for number, line in enumerate(lines[:_MOST_OF_A_KIND] + more):
            table.add_row(_text("" if number else title, "bold"), _text(digest.clipped(line, 480)))
    return table


def _gates(record: RunRecord, rig: str, folder: Path) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for title in ("gate", "verdict", "passed"):
        table.add_column(title, no_wrap=True)
    table.add_column("causes and figures", overflow="fold")
    for row in digest.gate_rows(record, rig):
        passed = sum(test.verdict is Verdict.PASS for test in row.tests)
        odd = [test for test in row.tests if digest.standing(test) not in (row.verdict, Verdict.PASS)]
        extent = ", ".join([digest.tally(odd)] * bool(odd) + row.gaps)
        facts = [*filter(None, [extent]), *row.causes, *headlines(folder, row.tests, 3)]
        about = _text(row.title, "dim") + _text(f": {'; '.join(facts)}" if facts else "")
        verdict = _text(row.standing, _style(row.verdict, row.is_clean_pass))
        table.add_row(_text(row.marker), verdict, _text(f"{passed} of {row.total}"), about)
    return table


def _remarks(record: RunRecord, rig: str) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    absent = ", ".join(digest.absent_gates(record, rig))
    untried = [f"{why} ({digest.some_of(names)})" for why, names in digest.untried(record, rig).items()]
    notes = digest.twins(record, rig) + digest.caveats(record, rig)
    for label, lines in (("not run", [*filter(None, [absent]), *untried]), ("note", notes)):
        more = [f"and {len(lines) - _MOST_NOTES} more in summary.md"] * (len(lines) > _MOST_NOTES)
        for line in lines[:_MOST_NOTES] + more:
            table.add_row(_text(label, "yellow"), _text(line))
    if free := least_free(record.tests_of(rig)):
        table.add_row(_text("memory", "dim"), _text(f"least free: {free}"))
    return table
