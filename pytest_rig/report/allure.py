"""allure-results/, made from the record so that it shows the record's verdicts."""

from __future__ import annotations

import base64
import csv
import html
import io
import json
import mimetypes
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attr
from allure_commons import model2 as allure

from pytest_rig.core.outcomes import Cause, Verdict, worst
from pytest_rig.record.contents import clear_subfolder
from pytest_rig.record.model import Attachment, BarRecord, RunRecord, Step, TestRecord
from pytest_rig.report import digest, figures, files, provenance
from pytest_rig.report.digest import printable
from pytest_rig.report.files import Chart

Json = dict[str, Any]

RESULTS = "allure-results"
_STATUS = {Verdict.PASS: "passed", Verdict.FAIL: "failed", Verdict.ERROR: "broken", Verdict.INTERRUPTED: "broken"}
_STATUS[Verdict.INCONCLUSIVE] = "unknown"  # a colour of its own: it ran, which a skip did not
_ALL_TEXT = 32 << 20
"""Shared out among the attachments: the page is one file, and must still open."""
_LEAST_TEXT, _MOST_TEXT = 16 << 10, 512 << 10
_MOST_BOOTS = 3
_LONGEST_MESSAGE = 8000
_LARGEST_FILE = 4 << 20
_OF_MEMORY = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY)
_SPARE = (Verdict.INTERRUPTED, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE, Verdict.BLOCKED, Verdict.NOT_RUN)


def _status(verdict: Verdict) -> str:
    return _STATUS.get(verdict, "skipped")


def categories(record: RunRecord) -> list[Json]:
    """One for each cause, and for each verdict that has none. Both generations of Allure read this form."""
    causes = [cause for cause in Cause if any(test.cause == cause for test in record.tests)]
    rules: dict[str, str] = {cause: rf"(fail|error)( \([^)]*\))?: {cause}\b" for cause in causes}
    rules |= {verdict: rf"{verdict}\b" for verdict in _SPARE}
    return [{"name": name, "messageRegex": rf"^{start}[\s\S]*"} for name, start in rules.items()]


def _environment(record: RunRecord) -> Iterator[tuple[str, str]]:
    for name in record.rigs:
        prefix = f"{name}: " if len(record.rigs) > 1 else ""
        yield from ((prefix + key, text) for key, text in digest.scope(record, name) + provenance.of_rig(record, name))
    yield from provenance.of_run(record)


def _properties(facts: Iterable[tuple[str, str]]) -> str:
    """Java's format, in which a name can stand only once."""

    def quoted(text: str) -> str:
        units = memoryview(printable(text).encode("utf-16")[2:]).cast("H")
        return "".join(chr(unit) if unit < 128 and chr(unit).isalnum() else f"\\u{unit:04x}" for unit in units)

    merged: dict[str, str] = {}
    for name, text in facts:
        merged[name] = f"{merged[name]}; {text}" if name in merged else text
    return "".join(f"{quoted(name)}={quoted(text)}\n" for name, text in merged.items())


def _csv(rows: Sequence[files.Row]) -> str:
    def inert(value: object) -> str:
        """A spreadsheet would run text that starts like a formula."""
        text = printable(figures.cell(value))
        return f"'{text}" if isinstance(value, str) and text.startswith(("=", "+", "-", "@")) else text

    page, columns = io.StringIO(), figures.columns_of(rows)
    lines: list[Sequence[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(page, lineterminator="\n").writerows([inert(value) for value in line] for line in lines)
    return page.getvalue()


def _html(text: str) -> str:
    return html.escape(printable(text))


class _Results:
    def __init__(self, record: RunRecord, folder: Path, charts: Sequence[Chart]) -> None:
        self._record, self._folder, self._charts = record, folder, charts
        self._out = folder / RESULTS
        self._count = 0
        pieces = sum(len(files.attachments_of(test)) for test in record.tests)
        self._room = min(max(_ALL_TEXT // max(pieces, 1), _LEAST_TEXT), _MOST_TEXT)
        self._gates = {(rig, row.marker): row for rig in record.rigs for row in digest.gate_rows(record, rig)}

    def write(self, summary: str) -> None:
        record = self._record
        clear_subfolder(self._folder, record.rigs, RESULTS)
        clock = record.started  # the tree is in the order of time, which tests that did not run now have none of
        for test in filter(None, [*record.tests, digest.run_entry(record)]):
            start = max(clock + 0.001, test.started or 0)
            clock = start + (0 if test.carried_from else test.seconds)
            result = self._test(test, round(start * 1000), round(clock * 1000))
            self._json(result.file_pattern.format(prefix=result.uuid), _filled(result))
        errors = [
            allure.GlobalError(message=printable(f"{alarm.title}: {alarm.message}"), trace=printable(alarm.remedy))
            for alarm in digest.alarms(record)
        ]
        shared = [self._attach("summary.md", summary), *self._pictures(None)]
        self._json("run-globals.json", _filled(allure.Globals(shared, errors)))
        self._json("categories.json", categories(record))
        (self._out / "environment.properties").write_text(_properties(_environment(record)), encoding="ascii")

    def _json(self, name: str, data: object) -> None:
        (self._out / name).write_text(json.dumps(data), encoding="ascii")

    def _attach(self, title: str, content: str | bytes, suffix: str = ".txt") -> allure.Attachment:
        self._count += 1
        source = f"{self._id(self._count)}-attachment{suffix}"
        (self._out / source).write_bytes(printable(content).encode() if isinstance(content, str) else content)
        kind = mimetypes.guess_type(source)[0] or "application/octet-stream"
        return allure.Attachment(printable(title), source, kind)

    def _id(self, of: object) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((self._record.started, of))))

    def _pictures(self, test_id: str | None) -> list[allure.Attachment]:
        own = (chart for chart in self._charts if chart.test == test_id)
        return [self._attach(chart.title, chart.path.read_bytes(), ".png") for chart in own]

    def _evidence(self, attachment: Attachment) -> allure.Attachment:
        title, path = attachment.title, files.inside(self._folder, attachment.path)
        if path is None:
            return self._attach(f"{title} (missing)", f"{attachment.path} is not in the run folder")
        if attachment.kind == "table" and (rows := files.rows_of(self._folder, attachment)):
            return self._attach(title, _csv(rows), ".csv")
        if attachment.kind == "file" and path.suffix != ".txt":
            if path.stat().st_size <= _LARGEST_FILE:
                return self._attach(title, path.read_bytes(), path.suffix)
            return self._attach(title, f"too large for this page; see {attachment.path}")
        text = files.excerpt(path, attachment.start, attachment.end, self._room, attachment.path)
        return self._attach(title, text) if text else self._attach(f"{title}: empty", "nothing was written")

    def _test(self, test: TestRecord, start: int, stop: int) -> allure.TestResult:
        standing = digest.standing(test)
        identity = str(uuid.uuid5(uuid.NAMESPACE_URL, ascii(test.id)))
        name = digest.name_of(test)
        if standing != Verdict.PASS:
            name += f" · {standing}" + (f": {test.cause}" if test.cause else "")
        boots = list(self._boots(test, start))
        if len(boots) > _MOST_BOOTS:  # as in an A/B, whose result they would push off the screen
            status = "passed" if all(boot.status == "passed" for boot in boots) else "skipped"
            seconds = sum(boot.stop - start for boot in boots) / 1000
            boots = [_step(f"{len(boots)} boots", status, start, seconds, steps=boots)]
        labels = [allure.Label(name, printable(value)) for name, value in self._labels(test)]
        lines = digest.clipped(test.message.partition("\n")[2], _LONGEST_MESSAGE)
        details = _details(f"{standing}: {digest.reason(test)}\n{lines}".rstrip())
        return allure.TestResult(
            uuid=self._id(test.id),
            historyId=identity,
            testCaseId=identity,
            name=printable(name),
            fullName=printable(test.id),
            status=_status(test.verdict),
            statusDetails=None if test.verdict is Verdict.PASS else details,
            stage="finished",
            start=start,
            stop=stop,
            descriptionHtml=self._description(test),
            parameters=[allure.Parameter("rig", printable(test.rig))],
            labels=labels,
            titlePath=[label.value for label in labels if label.name in ("parentSuite", "suite")],
            steps=[*boots, *(self._result(step, start) for step in test.steps)],
            attachments=[*self._pictures(test.id), *map(self._evidence, test.attachments)],
        )

    def _labels(self, test: TestRecord) -> Iterator[tuple[str, str]]:
        rig = self._record.rigs.get(test.rig)
        yield "parentSuite", f"{test.rig} · {rig.verdict}{' · A/A' * bool(rig.twins)}" if rig else test.rig
        if digest.is_giving_back(test):
            yield from (("suite", "THE RIG WAS NOT GIVEN BACK"), ("severity", "blocker"))
        elif row := self._gates.get((test.rig, (test.gates or [digest.NO_GATE])[-1])):
            yield "suite", f"{f'{row.marker}: ' if test.gates else ''}{row.title} · {row.standing}"
        yield from (("tag", tag) for tag in dict.fromkeys([test.verdict, test.cause, *test.gates]) if tag)

    def _description(self, test: TestRecord) -> str:
        parts = [f"<p>{_html(test.description)}</p>"] * bool(test.description)
        if test.verdict not in (Verdict.PASS, *digest.BAD):  # Allure 3 shows the message of none but a failure
            evidence = digest.clipped(test.message.partition("\n")[2], _LONGEST_MESSAGE)
            parts.append(f"<p><b>{digest.standing(test)}:</b> {_html(digest.reason(test))}</p>")
            parts += [f"<pre>{_html(evidence)}</pre>"] * bool(evidence)
        if test.cause:
            parts.append(f"<p><code>{_html(digest.replay(self._record, test))}</code></p>")
        if shown := figures.headlines(self._folder, [test], 8):
            parts.append(f"<p>{_html(' · '.join(shown))}</p>")
        rig, variants = self._record.rigs.get(test.rig), {launch.variant for launch in test.launches}
        pairs = zip(rig.twins, digest.twins(self._record, test.rig), strict=True) if rig else ()
        if notes := [*(line for pair, line in pairs if variants.issuperset(pair)), *test.notes]:
            parts.append(f"<ul>{''.join(f'<li>{_html(note)}</li>' for note in notes)}</ul>")
        for chart in self._charts:  # here they are seen without a click
            if chart.test == test.id and (chart.title != "free memory" or test.cause in _OF_MEMORY):
                data = base64.b64encode(chart.path.read_bytes()).decode()
                parts.append(f'<img alt="{_html(chart.title)}" src="data:image/png;base64,{data}" width="100%">')
        return "".join(parts)

    def _boots(self, test: TestRecord, start: int) -> Iterator[allure.TestStepResult]:
        """A boot is no verdict, and one that never became ready is not shown as passed."""
        for title, boot in provenance.boots_of(self._record, test):
            is_ready = bool(boot.files or boot.build)
            name, status = (title, "passed") if is_ready else (f"{title} (no server became ready)", "skipped")
            commands = self._attach("launch commands", provenance.commands(boot))
            yield _step(name, status, start, boot.seconds, attachments=[commands])

    def _result(self, step: Step, start: int) -> allure.TestStepResult:
        is_open = not step.judged and bool(step.metrics)
        verdict = worst(finding.verdict for finding in step.findings) if step.findings else Verdict.PASS
        metrics = [{"metric": name, "value": figures.figure(metric)} for name, metric in step.metrics.items()]
        attachments = [self._attach("all metrics", _csv(metrics), ".csv")] if metrics else []
        return _step(
            step.title + " (not judged)" * is_open,
            "skipped" if is_open and not step.findings else _status(verdict),
            start,
            step.seconds,
            steps=[_bar(bar, start) for bar in step.bars],
            attachments=attachments + [self._evidence(attachment) for attachment in step.attachments],
            statusDetails=_details(digest.clipped("\n".join(map(str, step.findings)), _LONGEST_MESSAGE)),
        )


def _step(name: str, status: str, start: int, seconds: float, **more: Any) -> allure.TestStepResult:
    return allure.TestStepResult(printable(name), status, start=start, stop=start + round(seconds * 1000), **more)


def _details(message: str) -> allure.StatusDetails | None:
    return allure.StatusDetails(message=printable(message)) if message else None


def _bar(bar: BarRecord, start: int) -> allure.TestStepResult:
    status = ("passed" if bar.holds else "failed") if bar.gating else "skipped"
    text = f"{bar.metric} is {figures.figure(bar)}; the bar is {figures.limit(bar)}"
    return _step(text if status == "passed" else f"{text}: {figures.ruling(bar)}", status, start, 0)


def _filled(item: Any) -> Json:
    return attr.asdict(item, filter=lambda _, value: value is not None)


def write_allure_results(record: RunRecord, folder: Path, summary: str, charts: Sequence[Chart] = ()) -> None:
    _Results(record, folder, charts).write(summary)
