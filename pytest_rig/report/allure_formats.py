"""The text formats inside allure-results/: Java properties, CSV, and the HTML that describes a test."""

from __future__ import annotations

import base64
import csv
import html
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, figures, problems
from pytest_rig.report.digest import printable
from pytest_rig.report.files import Chart, Row

LONGEST_MESSAGE = 8000
"""Characters."""
_MEMORY_CAUSES = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY)


def java_properties(facts: Iterable[tuple[str, str]]) -> str:
    """The facts as a .properties file in ASCII. A name can occur there only once, so texts with one name are joined."""
    texts_by_name: dict[str, list[str]] = {}
    for name, text in facts:
        texts_by_name.setdefault(name, []).append(text)
    lines = [f"{_java_escaped(name)}={_java_escaped('; '.join(texts))}\n" for name, texts in texts_by_name.items()]
    return "".join(lines)


def _java_escaped(text: str) -> str:
    """The text with everything but ASCII letters and digits written as Java's escapes of UTF-16 units."""
    data = printable(text).encode("utf-16-be")
    pieces = []
    for offset in range(0, len(data), 2):
        unit = int.from_bytes(data[offset : offset + 2], "big")
        is_plain = unit < 128 and chr(unit).isalnum()
        pieces.append(chr(unit) if is_plain else f"\\u{unit:04x}")
    return "".join(pieces)


def csv_table(rows: Sequence[Row]) -> str:
    """The rows as CSV, under a header."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    columns = figures.columns_of(rows)
    writer.writerow([_csv_cell(column) for column in columns])
    for row in rows:
        writer.writerow([_csv_cell(row.get(column)) for column in columns])
    return output.getvalue()


def _csv_cell(value: object) -> str:
    """The value as text. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""
    text = printable(figures.cell_text(value))
    if isinstance(value, str) and text.startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def evidence_of(test: TestRecord) -> str:
    """The lines of the test's message after the first, such as the log lines that show a cause."""
    return digest.clipped(test.message.partition("\n")[2], LONGEST_MESSAGE)


def description_html(record: RunRecord, test: TestRecord, folder: Path, charts: Sequence[Chart]) -> str:
    """The top of a test's page: what it does, its findings' keys, its figures, its notes, and these charts of it."""
    parts = []
    if test.description:
        parts.append(f"<p>{_html(test.description)}</p>")
    if test.verdict not in (Verdict.PASS, *digest.BAD):  # Allure 3 shows a message only for a failure
        parts.append(f"<p><b>{digest.verdict_text(test)}:</b> {_html(digest.reason(test))}</p>")
        evidence = evidence_of(test)
        if evidence:
            parts.append(f"<pre>{_html(evidence)}</pre>")
    keys = problems.finding_keys(test)
    if keys:
        parts.append(f"<p>Keys: <code>{_html(digest.some_of(keys, 40))}</code></p>")
    if test.cause:
        parts.append(f"<p><code>{_html(problems.replay_command(record, test))}</code></p>")
    headlines = figures.headlines(folder, [test], 8)
    if headlines:
        parts.append(f"<p>{_html(' · '.join(headlines))}</p>")
    items = [f"<li>{_html(note)}</li>" for note in [*_twin_notes(record, test), *test.notes]]
    if items:
        parts.append(f"<ul>{''.join(items)}</ul>")
    for chart in charts:
        # Each chart is an attachment too. Here it is seen without a click, which free memory seldom deserves.
        if chart.title != "free memory" or test.cause in _MEMORY_CAUSES:
            data = base64.b64encode(chart.path.read_bytes()).decode()
            parts.append(f'<img alt="{_html(chart.title)}" src="data:image/png;base64,{data}" width="100%">')
    return "".join(parts)


def _twin_notes(record: RunRecord, test: TestRecord) -> Iterator[str]:
    """A line for each pair of variants that this test launched and that turned out to be the same."""
    if test.rig not in record.rigs:
        return
    variants = {launch.variant for launch in test.launches}
    for pair, line in zip(record.rigs[test.rig].twins, digest.twins(record, test.rig), strict=True):
        if variants.issuperset(pair):
            yield line


def _html(text: str) -> str:
    return html.escape(printable(text))
