"""summary.md, to be pasted into a pull request as it is: no pictures, no links, and short enough for a comment.

It is built from blocks, such as a heading, a paragraph or a table. An empty block is left out.

A GitHub comment holds 65,536 characters, so the folded parts are dropped where the text would pass 60,000. Provenance
and launch commands name files without their folders; the pytest command, findings and notes are quoted as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import BootRecord, RigRecord, RunRecord, TestRecord
from pytest_rig.report import digest, figures, problems, provenance, release
from pytest_rig.report.caveats import caveats
from pytest_rig.report.digest import name_of
from pytest_rig.report.figures import cell_text
from pytest_rig.report.files import Row, tables_of
from pytest_rig.report.markdown_text import code, escaped, fenced, table
from pytest_rig.report.next_step import next_step

LONGEST = 60_000
"""Characters. GitHub takes 65,536 in a comment."""
_MAX_ROWS = 40
_MAX_FINDINGS = 10
_TABLES_SHOWN_ELSEWHERE = ("soak", "mended", "turns", "memory", "trace before the breach", "ratios", "variants")
"""The titles of the recorded tables that have a section or a chart of their own."""


class _Detail(Enum):
    """How much the summary holds, from most to least."""

    FULL = auto()
    NO_BARS_OR_LAUNCHES = auto()
    BRIEF = auto()


def summary(record: RunRecord, folder: Path) -> str:
    """The text of summary.md, with as much detail as fits. The tables that tests recorded are read from `folder`."""
    text = ""
    for detail in _Detail:
        blocks = [block for block in _all_blocks(record, folder, detail) if block]
        text = "\n\n".join(blocks) + "\n"
        if len(text) <= LONGEST:
            break
    return text


def _all_blocks(record: RunRecord, folder: Path, detail: _Detail) -> Iterator[str]:
    yield _heading(record)
    for alarm in digest.alarms(record):
        yield _alarm_box(alarm)
    for rig in record.rigs:
        yield from _release_or_upgrade(record, rig, folder)
    yield from _first_cause(record)
    for rig in record.rigs:
        yield from _rig_section(record, rig, folder, detail)
    yield "### Provenance"
    yield _provenance_table(record)
    if detail is not _Detail.FULL:
        yield "Details are left out to fit a comment; run.json and the Allure page have them."


def _symbol(verdict: Verdict, is_clean: bool = True) -> str:
    """The emoji for a verdict. A pass gets its green one only if `is_clean`."""
    if verdict in digest.BAD:
        return "❌"
    if verdict is Verdict.PASS and is_clean:
        return "✅"
    if verdict in (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE):
        return "🟡"
    return "⚪"


def _section(title: str, *blocks: str) -> list[str]:
    """The blocks under a heading, or nothing if all are empty."""
    return [f"#### {title}", *blocks] if any(blocks) else []


def _folded(title: str, *blocks: str) -> list[str]:
    """The blocks folded away under a title, or nothing if all are empty."""
    return [f"<details><summary>{title}</summary>", *blocks, "</details>"] if any(blocks) else []


def _bullets(lines: Sequence[str]) -> str:
    """A list of plain lines, cut short if it is long."""
    return "\n".join(f"- {escaped(line)}" for line in digest.first_few(lines, _MAX_ROWS, "run.json"))


def _heading(record: RunRecord) -> str:
    """The first line: each rig's release verdict, or the run's verdict if it was no release."""
    releases = [f"{release.word(record, name)} on {code(name)}" for name, rig in record.rigs.items() if rig.release]
    verdict = "; ".join(releases) or record.verdict
    return f"## {_symbol(record.verdict, record.succeeded)} pytest-rig verdict: {verdict}"


def _alarm_box(alarm: digest.Alarm) -> str:
    """The alarm as a quotation, which GitHub shows as a red box."""
    text = f"[!CAUTION]\n**{escaped(alarm.title)}**\n\n{fenced(alarm.message)}\n\nRun {code(alarm.remedy)}."
    return "\n".join(f"> {line}".rstrip() for line in text.split("\n"))


def _release_or_upgrade(record: RunRecord, rig: str, folder: Path) -> Iterator[str]:
    """The sections of a rig's release verdict. Outside a release: what changes between its two builds, if two ran."""
    where = f" on {code(rig)}" if len(record.rigs) > 1 else ""
    if record.rigs[rig].release:
        yield f"From {escaped(release.commits(record, rig))}{where}."
        for title, lines in release.sections(record, rig, folder).items():
            yield f"**{title.capitalize()}**"
            yield _bullets(lines)
        yield "**Next**"
        advice, *commands = next_step(record, rig, folder)
        yield escaped(advice)
        yield from (fenced(command, "sh") for command in commands)
    elif record.rigs[rig].upgrade:
        commits, *changes = digest.upgrade(record, rig)
        yield f"**Upgrade{where} from {escaped(commits)}**"
        yield _bullets(changes)


def _first_cause(record: RunRecord) -> Iterator[str]:
    """The notes on the whole run, and the test to look at first with the command that repeats it."""
    run_problem = problems.run_problem(record)  # it quotes the notes
    yield _bullets([run_problem] if run_problem else record.notes)
    test = problems.first_problem(record)
    if test:
        yield f"**First cause**, in {code(name_of(test))}: {escaped(digest.first_line(test.message))}"
        yield fenced(problems.replay_command(record, test), "sh")


def _provenance_table(record: RunRecord) -> str:
    """What was run, with which builds and models, and on what hardware."""
    rows = []
    for name, text in provenance.of_run(record):
        rows.append([name, code(text) if name == "command" else escaped(text)])
    for rig in record.rigs:
        prefix = f"{rig}: " if len(record.rigs) > 1 else ""
        for name, text in provenance.of_rig(record, rig):
            rows.append([escaped(prefix + name), escaped(text)])
    return table(["what", "was"], rows)


def _rig_section(record: RunRecord, name: str, folder: Path, detail: _Detail) -> Iterator[str]:
    """All the blocks about one rig."""
    rig = record.rigs[name]
    tests = record.tests_of(name)
    yield f"### Rig {code(name)}: {rig.verdict}"
    yield f"{digest.count_verdicts(tests, len(rig.not_selected))}; {digest.plural(rig.boots, 'boot')}."
    for line in digest.twins(record, name):
        yield f"> {escaped(line)}."
    yield _gates_table(record, name, folder)
    least_free = figures.least_free(test for test in tests if not test.stand_in)
    if least_free:
        yield f"Least free memory: {escaped(least_free)}."

    longest_message = 300 if detail is _Detail.BRIEF else 1500
    yield from _section("Findings", *_findings(tests, longest_message))
    variants = _recorded_tables(folder, tests, only="variants")
    yield from _section("Speed against the baseline", _ratios_table(folder, tests), *variants)
    yield from _section("Notes", _bullets(caveats(record, name)))
    yield from _section("Not run", _bullets(_not_run(record, name)))
    if detail is not _Detail.BRIEF:
        yield from _folded("Every test", _tests_table(folder, tests), *_recorded_tables(folder, tests))
    if detail is _Detail.FULL:
        yield from _folded("Every bar", _judged_bars_table(tests), _configured_bars_table(rig))
        yield from _folded("The first launch of each variant and cell", *_first_launches(rig))


def _gates_table(record: RunRecord, rig: str, folder: Path) -> str:
    rows = []
    for gate in digest.gate_rows(record, rig):
        name = gate.title if gate.marker == digest.NO_GATE else f"{code(gate.marker)} {escaped(gate.title)}"
        verdict = f"{_symbol(gate.verdict, gate.is_clean_pass)} {gate.verdict_text}"
        counts = ", ".join([digest.count_verdicts(gate.tests), *gate.gaps])
        facts = gate.causes + figures.headlines(folder, gate.tests, 4)
        rows.append([name, verdict, counts, escaped("; ".join(facts))])
    return table(["gate", "verdict", "tests", "causes and figures"], rows)


def _findings(tests: Sequence[TestRecord], longest_message: int) -> Iterator[str]:
    """Each bad test's message and keys. Tests that failed alike, as after a failed boot, share an entry."""
    groups: dict[tuple[str, str], list[TestRecord]] = {}
    for test in tests:
        if test.verdict in digest.BAD and not digest.is_restore_failure(test):  # that one has its alarm
            groups.setdefault((digest.verdict_text(test), test.message), []).append(test)

    left_out = []
    for number, ((verdict, message), group) in enumerate(groups.items(), 1):
        names = [name_of(test) for test in group]
        if number > _MAX_FINDINGS:
            left_out += names
            continue
        yield f"**{verdict}**: {escaped(digest.some_of(names))}"
        yield fenced(digest.clipped(message, longest_message))
        keys = [code(key) for key in problems.finding_keys(group[0])]
        if keys:
            yield f"Keys: {digest.some_of(keys, 8)}"
    if left_out:
        yield f"Also {escaped(digest.some_of(left_out, _MAX_ROWS))}."


def _ratios_table(folder: Path, tests: Sequence[TestRecord]) -> str:
    """Every A/B ratio that the tests recorded."""
    rows = []
    for test in tests:
        for ratio in figures.ratios_of(folder, [test]):
            rows.append([escaped(text) for text in (name_of(test), *_ratio_cells(ratio))])
    header = ["test", "metric", "variant", "baseline → variant", "ratio (interval)", "verdict", "margin", "pairs"]
    return table(header, rows)


def _ratio_cells(ratio: Row) -> list[str]:
    """The plain text of a ratio's metric, variant, two values, interval, verdict, margin and number of pairs."""
    values = ""
    if "value" in ratio:
        values = f"{cell_text(ratio.get('reference'))} → {cell_text(ratio['value'])} {ratio.get('unit', '')}"
    margin = ""
    if figures.is_number(ratio.get("margin")):
        margin = f"{100 * ratio['margin']:.3g}%"
    return [
        cell_text(ratio.get("metric")),
        cell_text(ratio.get("variant")),
        values,
        figures.interval(ratio),
        cell_text(ratio.get("verdict")),
        margin,
        cell_text(ratio.get("pairs")),
    ]


def _not_run(record: RunRecord, rig: str) -> list[str]:
    """Plain lines on the tests that did not start, and on the gates and tests that were not selected."""
    lines = digest.tests_not_started(record, rig, names_per_line=6)
    gates = digest.unselected_gates(record, rig)
    if gates:
        lines.append(f"gates of which no test was selected: {', '.join(gates)}")
    names = [digest.without_rig(test_id, rig) for test_id in record.rigs[rig].not_selected]
    if names:
        lines.append(f"{digest.plural(len(names), 'test')} not selected: {digest.some_of(names, 6)}")
    return lines


def _tests_table(folder: Path, tests: Sequence[TestRecord]) -> str:
    rows = []
    for test in tests:
        verdict = f"{_symbol(test.verdict)} {digest.verdict_text(test)}"
        headlines = escaped("; ".join(figures.headlines(folder, [test], 8)))
        rows.append([code(name_of(test)), verdict, digest.duration(test.seconds), headlines])
    return table(["test", "verdict", "time", "figures"], rows)


def _recorded_tables(folder: Path, tests: Sequence[TestRecord], only: str | None = None) -> Iterator[str]:
    """A caption and a table for each table with the title `only`, or else for each that is not shown elsewhere."""
    for test in tests:
        for title, rows in tables_of(folder, test, only):
            columns = figures.columns_of(rows)
            if not columns or (only is None and title in _TABLES_SHOWN_ELSEWHERE):
                continue
            caption = f"{code(name_of(test))}: {escaped(title)}"
            if len(rows) > _MAX_ROWS:
                caption += f", the first {_MAX_ROWS} of {len(rows)} rows"
            body = []
            for row in rows[:_MAX_ROWS]:
                body.append([escaped(cell_text(row.get(column))) for column in columns])
            yield caption
            yield table([escaped(column) for column in columns], body)


def _judged_bars_table(tests: Sequence[TestRecord]) -> str:
    """Every bar that a test judged, with its value. Rows that are equal are shown once."""
    rows = []
    for test in tests:
        for step in test.steps:
            for bar in step.bars:
                texts = (figures.value_text(bar), figures.limit_text(bar), figures.outcome_text(bar))
                rows.append((code(name_of(test)), code(bar.metric), *map(escaped, texts)))
    return table(["test", "metric", "value", "bar", "outcome"], dict.fromkeys(rows))


def _configured_bars_table(rig: RigRecord) -> str:
    """Every bar that rigs.toml sets, and whether it was measured."""
    rows = [[code(bar.key), escaped(bar.bar), bar.outcome] for bar in rig.bars]
    return table(["in rigs.toml", "bar", "outcome"], rows)


def _first_launches(rig: RigRecord) -> Iterator[str]:
    """A block of commands for the first boot of each variant and cell."""
    first_boots: dict[str, BootRecord] = {}
    for boot in rig.launches:
        if boot.commands:
            first_boots.setdefault(provenance.launch_name(boot), boot)
    for title in sorted(first_boots):
        yield fenced(f"## {title}\n{provenance.commands(first_boots[title], exact=False)}", "sh")
