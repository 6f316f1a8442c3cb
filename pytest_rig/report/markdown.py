"""summary.md, to be pasted into a pull request as it is: no pictures, no links, and short enough for a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, figures, provenance, release
from pytest_rig.report.digest import name_of, printable
from pytest_rig.report.files import tables_of

LONGEST = 60_000
"""GitHub takes 65,536 characters in a comment."""
_MOST_ROWS = 40
_MOST_FINDINGS = 10
_SHOWN_OTHERWISE = ("soak", "mended", "turns", "memory", "trace before the breach", "ratios", "variants")
_LIVE = re.compile(r"[\\`*_\[\]<>|&~@$#]|://|www\.|:[\w+-]+:|^([-+=]+|\d+[.)])$", re.I)
"""What Markdown or a forge would act on. A backslash stops neither a mention nor a link; a code span stops all."""


def code(text: str) -> str:
    text = " ".join(printable(text).split())
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}" if text else ""


def escaped(text: str) -> str:
    """One line that shows as it is written."""
    return " ".join(_word(word) for word in printable(text).split())


def _word(word: str) -> str:
    if not _LIVE.search(word):
        return word
    core = word.lstrip("(").rstrip("),;.:") if not word.startswith(":") else word
    before, _, after = word.partition(core) if _LIVE.search(core) else ("", "", "")
    return f"{before}{code(core)}{after}" if before or after else code(word)


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already. Empty without rows."""
    lines = [f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) if lines[1:] else ""


def _mark(verdict: Verdict, is_clean: bool = True) -> str:
    if verdict in digest.BAD:
        return "❌"
    if verdict is Verdict.PASS and is_clean:
        return "✅"
    return "🟡" if verdict in (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE) else "⚪"


def _section(title: str, *blocks: str) -> list[str]:
    return [f"#### {title}", *blocks] if any(blocks) else []


def _folded(title: str, blocks: Sequence[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", *blocks, "</details>"] if any(blocks) else []


def _bullets(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_ROWS} more in run.json"] * (len(lines) > _MOST_ROWS)
    return "\n".join(f"- {escaped(line)}" for line in [*lines[:_MOST_ROWS], *more])


def summary(record: RunRecord, folder: Path) -> str:
    """The tables that scenarios recorded, A/B intervals among them, are read from `folder`."""
    text = ""
    for detail in (2, 1, 0):
        text = "\n\n".join(filter(None, _blocks(record, folder, detail))) + "\n"
        if len(text) <= LONGEST:
            break
    return text


def _blocks(record: RunRecord, folder: Path, detail: int) -> Iterator[str]:
    words = [f"{release.word(record, name)} on {code(name)}" for name, rig in record.rigs.items() if rig.release]
    yield f"## {_mark(record.verdict)} pytest-rig verdict: {'; '.join(words) or record.verdict}"
    for alarm in digest.alarms(record):
        lines = [f"**{escaped(alarm.title)}**", "", fenced(alarm.message), "", f"Run {code(alarm.remedy)}."]
        yield "\n".join(f"> {line}".rstrip() for line in "\n".join(["[!CAUTION]", *lines]).split("\n"))
    for name, rig in record.rigs.items():
        where = f" on {code(name)}" * (len(record.rigs) > 1)
        if rig.release:
            yield f"From {escaped(release.commits(record, name))}{where}."
            for title, lines in release.sections(record, name, folder).items():
                yield from (f"**{title.capitalize()}**", _bullets(lines))
        elif lines := digest.upgrade(record, name):
            yield f"**Upgrade{where} from {escaped(lines[0])}**"
            yield _bullets(lines[1:])
    yield _bullets([why] if (why := digest.run_problem(record)) else record.notes)
    if problem := digest.first_problem(record):
        yield f"**First cause**, in {code(name_of(problem))}: {escaped(digest.first_line(problem.message))}"
        yield fenced(digest.replay(record, problem), "sh")
    for name in record.rigs:
        yield from _rig(record, name, folder, detail)
    yield "### Provenance"
    facts = [(key, code(value) if key == "command" else escaped(value)) for key, value in provenance.of_run(record)]
    for name in record.rigs:
        prefix = f"{name}: " if len(record.rigs) > 1 else ""
        facts += [(escaped(prefix + key), escaped(value)) for key, value in provenance.of_rig(record, name)]
    yield table(["what", "was"], facts)
    if detail < 2:
        yield "Details are left out to fit a comment; run.json and the Allure page have them."


def _rig(record: RunRecord, name: str, folder: Path, detail: int) -> Iterator[str]:
    rig, tests = record.rigs[name], record.tests_of(name)
    yield f"### Rig {code(name)}: {rig.verdict}"
    yield f"{digest.tally(tests, len(rig.not_selected))}; {digest.plural(rig.boots, 'boot')}."
    yield from (f"> {escaped(line)}." for line in digest.twins(record, name))
    rows = (
        [
            f"{code(row.marker)} {escaped(row.title)}" if row.marker != digest.NO_GATE else row.title,
            f"{_mark(row.verdict, row.is_clean_pass)} {row.standing}",
            row.extent,
            escaped("; ".join(row.causes + figures.headlines(folder, row.tests, 4))),
        ]
        for row in digest.gate_rows(record, name)
    )
    yield table(["gate", "verdict", "tests", "causes and figures"], rows)
    if free := figures.least_free(tests):
        yield f"Least free memory: {escaped(free)}."
    yield from _section("Findings", *_findings(tests, 1500 if detail else 300))
    yield from _section("Speed against the baseline", _ratios(folder, tests), *_tables(folder, tests, "variants"))
    yield from _section("Notes", _bullets(digest.caveats(record, name)))
    yield from _section("Not run", _bullets(_not_run(record, name)))
    if detail:
        yield from _folded("Every test", [_tests(folder, tests), *_tables(folder, tests)])
    if detail > 1:
        configured = ([code(bar.key), escaped(bar.bar), bar.outcome] for bar in rig.bars)
        yield from _folded("Every bar", [_bars(tests), table(["in rigs.toml", "bar", "outcome"], configured)])
        launches = {provenance.launch_name(boot): boot for boot in reversed(rig.launches) if boot.commands}
        texts = [f"## {title}\n{provenance.commands(boot, exact=False)}" for title, boot in sorted(launches.items())]
        yield from _folded("The first launch of each variant and cell", [fenced(text, "sh") for text in texts])


def _findings(tests: Sequence[TestRecord], room: int) -> Iterator[str]:
    """Tests that failed alike, as all do on a launch that cannot boot, share an entry."""
    alike: dict[tuple[str, str], list[str]] = {}
    for test in tests:
        if test.verdict in digest.BAD and not digest.is_giving_back(test):
            alike.setdefault((digest.standing(test), test.message), []).append(name_of(test))
    for (standing, message), names in list(alike.items())[:_MOST_FINDINGS]:
        yield f"**{standing}**: {escaped(digest.some_of(names))}"
        yield fenced(digest.clipped(message, room))
    if rest := [name for names in list(alike.values())[_MOST_FINDINGS:] for name in names]:
        yield f"Also {escaped(digest.some_of(rest, _MOST_ROWS))}."


def _ratios(folder: Path, tests: Sequence[TestRecord]) -> str:
    rows = (
        [
            name_of(test),
            *(figures.cell(row.get(key)) for key in ("metric", "variant")),
            " → ".join(figures.cell(row.get(key)) for key in ("reference", "value")) + f" {row.get('unit', '')}"
            if "value" in row
            else "",
            figures.interval(row),
            figures.cell(row.get("verdict")),
            f"{100 * row['margin']:.3g}%" if figures.is_number(row.get("margin")) else "",
            figures.cell(row.get("pairs")),
        ]
        for test in tests
        for row in figures.ratios_of(folder, [test])
    )
    header = ["test", "metric", "variant", "baseline → variant", "ratio (interval)", "verdict", "margin", "pairs"]
    return table(header, ([escaped(cell) for cell in row] for row in rows))


def _not_run(record: RunRecord, rig: str) -> list[str]:
    lines = [f"{why} ({digest.some_of(names, 6)})" for why, names in digest.untried(record, rig).items()]
    if gates := digest.absent_gates(record, rig):
        lines.append(f"gates of which no test was selected: {', '.join(gates)}")
    if names := [digest.without_rig(test_id, rig) for test_id in record.rigs[rig].not_selected]:
        lines.append(f"{digest.plural(len(names), 'test')} not selected: {digest.some_of(names, 6)}")
    return lines


def _tests(folder: Path, tests: Sequence[TestRecord]) -> str:
    rows = (
        [
            code(name_of(test)),
            f"{_mark(test.verdict)} {digest.standing(test)}",
            digest.duration(test.seconds),
            escaped("; ".join(figures.headlines(folder, [test], 8))),
        ]
        for test in tests
    )
    return table(["test", "verdict", "time", "figures"], rows)


def _tables(folder: Path, tests: Sequence[TestRecord], only: str | None = None) -> Iterator[str]:
    for test in tests:
        for title, rows in tables_of(folder, test, only):
            if (only or title not in _SHOWN_OTHERWISE) and (columns := figures.columns_of(rows)):
                cut = f", the first {_MOST_ROWS} of {len(rows)} rows" if len(rows) > _MOST_ROWS else ""
                yield f"{code(name_of(test))}: {escaped(title)}{cut}"
                cells = ([escaped(figures.cell(row.get(key))) for key in columns] for row in rows[:_MOST_ROWS])
                yield table([escaped(column) for column in columns], cells)


def _bars(tests: Sequence[TestRecord]) -> str:
    rows = dict.fromkeys(
        (
            code(name_of(test)),
            code(bar.metric),
            *map(escaped, (figures.figure(bar), figures.limit(bar), figures.ruling(bar))),
        )
        for test in tests
        for step in test.steps
        for bar in step.bars
    )
    return table(["test", "metric", "value", "bar", "ruling"], rows)
