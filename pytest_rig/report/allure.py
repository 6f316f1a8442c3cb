"""Writes allure-results/ from the record, so that Allure shows the record's verdicts.

In a rig test, allure.attach, allure.attach.file, allure.step and allure.dynamic.description reach the page; Allure's
links, labels and titles do not. A log slice or transcript is cut in the middle to 512 KiB, or to as little as 16 KiB in
a run with thousands. An attached file over 4 MiB is left out. The page says where the whole is.
"""

from __future__ import annotations

import contextlib
import json
import mimetypes
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attr
from allure_commons import model2 as allure

from pytest_rig.core.outcomes import Cause, Verdict, worst
from pytest_rig.record.contents import clear_subfolder
from pytest_rig.record.model import Attachment, BarRecord, BootRecord, RunRecord, Step, TestRecord
from pytest_rig.report import digest, figures, files, problems, provenance
from pytest_rig.report.allure_formats import LONGEST_MESSAGE, csv_table, description_html, evidence_of, java_properties
from pytest_rig.report.caveats import scope
from pytest_rig.report.digest import printable
from pytest_rig.report.files import Chart

Json = dict[str, Any]

RESULTS = "allure-results"

_STATUSES = {
    Verdict.PASS: "passed",
    Verdict.FAIL: "failed",
    Verdict.ERROR: "broken",
    Verdict.INTERRUPTED: "broken",
    Verdict.INCONCLUSIVE: "unknown",  # a colour of its own, since it ran and a skipped test did not
}
"""Allure's status for each verdict. Any other is "skipped"."""
_VERDICT_CATEGORIES = (
    Verdict.INTERRUPTED,
    Verdict.INCONCLUSIVE,
    Verdict.KNOWN_FAILURE,
    Verdict.BLOCKED,
    Verdict.NOT_RUN,
)

# In bytes. The page is one file and must still open, so the text attachments share a budget.
_TEXT_BUDGET = 32 << 20
_MIN_TEXT = 16 << 10
_MAX_TEXT = 512 << 10
_MAX_FILE = 4 << 20

_MAX_UNFOLDED_BOOTS = 3


def write_allure_results(record: RunRecord, folder: Path, summary: str, charts: Sequence[Chart] = ()) -> None:
    """Replace the run's files in allure-results/. `summary` is the text of summary.md.

    If that fails, none of them is left: results that lack the last, failed tests would read as a pass.
    """
    clear_subfolder(folder, record.rigs, RESULTS)
    try:
        _Writer(record, folder, charts).write(summary)
    except BaseException:
        with contextlib.suppress(OSError):
            clear_subfolder(folder, record.rigs, RESULTS)
        raise


def categories(record: RunRecord) -> list[Json]:
    """Allure's rules for sorting tests by their message: one for each cause, and for each verdict that has no cause.

    Allure 2 and Allure 3 both read this form.
    """
    causes = {test.cause for test in record.tests}
    message_starts: dict[str, str] = {}
    for cause in Cause:
        if cause in causes:
            message_starts[cause] = rf"(fail|error)( \([^)]*\))?: {cause}\b"  # "fail (pre-existing): leak"
    for verdict in _VERDICT_CATEGORIES:
        message_starts[verdict] = rf"{verdict}\b"
    return [{"name": name, "messageRegex": rf"^{start}[\s\S]*"} for name, start in message_starts.items()]


class _Writer:
    """Writes one run's results. Allure's times are milliseconds since the epoch."""

    def __init__(self, record: RunRecord, folder: Path, charts: Sequence[Chart]) -> None:
        self._record = record
        self._folder = folder
        self._charts = charts
        self._out = folder / RESULTS
        self._attachments_written = 0
        attachment_count = sum(len(files.attachments_of(test)) for test in record.tests)
        fair_share = _TEXT_BUDGET // max(attachment_count, 1)
        self._text_limit = min(max(fair_share, _MIN_TEXT), _MAX_TEXT)
        self._gates: dict[tuple[str, str], digest.GateRow] = {}
        for rig in record.rigs:
            for gate in digest.gate_rows(record, rig):
                self._gates[rig, gate.marker] = gate

    def write(self, summary: str) -> None:
        """Write every file of the results."""
        self._write_tests()
        errors = []
        for alarm in digest.alarms(self._record):
            message = printable(f"{alarm.title}: {alarm.message}")
            errors.append(allure.GlobalError(message=message, trace=printable(alarm.remedy)))
        attachments = [self._attach("summary.md", summary), *self._attach_charts(None)]
        self._write_json("run-globals.json", _as_json(allure.Globals(attachments, errors)))
        self._write_json("categories.json", categories(self._record))
        properties = java_properties(_environment(self._record))
        (self._out / "environment.properties").write_text(properties, encoding="ascii")

    def _write_tests(self) -> None:
        """Write a result file for each test, and one for the run's own problem if no test shows it."""
        tests = list(self._record.tests)
        run_entry = problems.run_problem_as_test(self._record)
        if run_entry:
            tests.append(run_entry)
        # Allure sorts tests by their start. One that did not run in this run gets a time just after the one before it.
        stop = self._record.started
        for test in tests:
            start = max(stop + 0.001, test.started or 0)
            stop = start if test.carried_from else start + test.seconds
            result = self._test_result(test, round(start * 1000), round(stop * 1000))
            self._write_json(result.file_pattern.format(prefix=result.uuid), _as_json(result))

    def _write_json(self, name: str, data: object) -> None:
        (self._out / name).write_text(json.dumps(data), encoding="ascii")

    def _uuid(self, name: object) -> str:
        """A UUID for something in this run, which is the same whenever its results are written again."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((self._record.started, name))))

    def _attach(self, title: str, content: str | bytes, suffix: str = ".txt") -> allure.Attachment:
        """Write the content to a new file, and return the attachment that refers to it."""
        self._attachments_written += 1
        name = f"{self._uuid(self._attachments_written)}-attachment{suffix}"
        data = printable(content).encode() if isinstance(content, str) else content
        (self._out / name).write_bytes(data)
        mime_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
        return allure.Attachment(printable(title), name, mime_type)

    def _charts_of(self, test_id: str | None) -> list[Chart]:
        """The charts of a test, or for None those of whole rigs."""
        return [chart for chart in self._charts if chart.test == test_id]

    def _attach_charts(self, test_id: str | None) -> list[allure.Attachment]:
        return [self._attach(chart.title, chart.path.read_bytes(), ".png") for chart in self._charts_of(test_id)]

    def _attach_evidence(self, attachment: Attachment) -> allure.Attachment:
        """Copy an attachment of the record: a table as CSV, a small file whole, and text up to its limit."""
        title = attachment.title
        path = files.file_inside(self._folder, attachment.path)
        if path is None:
            return self._attach(f"{title} (missing)", f"{attachment.path} is not in the run folder")
        if attachment.kind == "table":
            rows = files.rows_of(self._folder, attachment)
            if rows:
                return self._attach(title, csv_table(rows), ".csv")
        if attachment.kind == "file" and path.suffix != ".txt":
            if path.stat().st_size > _MAX_FILE:
                return self._attach(title, f"too large for this page; see {attachment.path}")
            return self._attach(title, path.read_bytes(), path.suffix)
        text = files.excerpt(path, attachment.start, attachment.end, self._text_limit, attachment.path)
        if not text:
            return self._attach(f"{title}: empty", "nothing was written")
        return self._attach(title, text)

    def _test_result(self, test: TestRecord, start: int, stop: int) -> allure.TestResult:
        """The test as Allure's result. Its attachments are written on the way."""
        id_across_runs = str(uuid.uuid5(uuid.NAMESPACE_URL, ascii(test.id)))
        labels = [allure.Label(name, printable(value)) for name, value in self._labels(test)]
        message = ""
        if test.verdict is not Verdict.PASS:
            message = f"{digest.verdict_text(test)}: {digest.reason(test)}\n{evidence_of(test)}".rstrip()
        steps = self._boot_steps(test, start)
        steps += [self._check_step(step, start) for step in test.steps]
        attachments = self._attach_charts(test.id)
        attachments += [self._attach_evidence(attachment) for attachment in test.attachments]
        return allure.TestResult(
            uuid=self._uuid(test.id),
            historyId=id_across_runs,
            testCaseId=id_across_runs,
            name=printable(_title(test)),
            fullName=printable(test.id),
            status=_status(test.verdict),
            statusDetails=_details(message),
            stage="finished",
            start=start,
            stop=stop,
            descriptionHtml=description_html(self._record, test, self._folder, self._charts_of(test.id)),
            parameters=[allure.Parameter("rig", printable(test.rig))],
            labels=labels,
            titlePath=[label.value for label in labels if label.name in ("parentSuite", "suite")],
            steps=steps,
            attachments=attachments,
        )

    def _labels(self, test: TestRecord) -> list[tuple[str, str]]:
        """The (name, value) labels that place a test in Allure's tree, under its rig and its gate, and its tags."""
        rig_title = test.rig
        rig = self._record.rigs.get(test.rig)
        if rig:
            rig_title += f" · {rig.verdict}"
            if rig.twins:
                rig_title += " · A/A"
        labels = [("parentSuite", rig_title)]

        marker = test.gates[-1] if test.gates else digest.NO_GATE
        gate = self._gates.get((test.rig, marker))
        if digest.is_restore_failure(test):
            labels += [("suite", "THE RIG WAS NOT GIVEN BACK"), ("severity", "blocker")]
        elif gate:
            gate_title = f"{marker}: {gate.title}" if test.gates else gate.title
            labels.append(("suite", f"{gate_title} · {gate.verdict_text}"))

        tags = dict.fromkeys([test.verdict, test.cause, *test.gates, "stand-in" if test.stand_in else None])
        return labels + [("tag", tag) for tag in tags if tag]

    def _boot_steps(self, test: TestRecord, start: int) -> list[allure.TestStepResult]:
        """A step for each of the test's boots. Many are folded into one, to keep the result on the screen."""
        boots = provenance.titled_boots(self._record, test)
        steps = [self._boot_step(title, boot, start) for title, boot in boots]
        if len(steps) <= _MAX_UNFOLDED_BOOTS:
            return steps
        status = "passed" if all(step.status == "passed" for step in steps) else "skipped"
        seconds = sum(boot.seconds for _, boot in boots)
        return [_step(f"{len(steps)} boots", status, start, seconds, steps=steps)]

    def _boot_step(self, title: str, boot: BootRecord, start: int) -> allure.TestStepResult:
        """A boot with its commands. It has no verdict of its own, so one that failed is shown as skipped."""
        attachments = [self._attach("launch commands", provenance.commands(boot))]
        became_ready = boot.files or boot.build
        if became_ready:
            return _step(title, "passed", start, boot.seconds, attachments=attachments)
        return _step(f"{title} (no server became ready)", "skipped", start, boot.seconds, attachments=attachments)

    def _check_step(self, step: Step, start: int) -> allure.TestStepResult:
        """A check's result, with its bars, metrics and attachments. It is shown as passed only if it was judged."""
        is_unjudged = bool(step.metrics) and not step.judged
        if step.findings:
            status = _status(worst(finding.verdict for finding in step.findings))
        elif is_unjudged:
            status = "skipped"
        else:
            status = "passed"
        attachments = []
        if step.metrics:
            rows = [{"metric": name, "value": figures.value_text(metric)} for name, metric in step.metrics.items()]
            attachments.append(self._attach("all metrics", csv_table(rows), ".csv"))
        attachments += [self._attach_evidence(attachment) for attachment in step.attachments]
        findings = "\n".join(map(str, step.findings))
        return _step(
            f"{step.title} (not judged)" if is_unjudged else step.title,
            status,
            start,
            step.seconds,
            steps=[_bar_step(bar, start) for bar in step.bars],
            attachments=attachments,
            statusDetails=_details(digest.clipped(findings, LONGEST_MESSAGE)),
        )


def _status(verdict: Verdict) -> str:
    return _STATUSES.get(verdict, "skipped")


def _title(test: TestRecord) -> str:
    """The test's name. Unless it is a plain pass, its verdict and cause follow, which Allure's colours cannot show."""
    title = digest.name_of(test)
    verdict = digest.verdict_text(test)
    if verdict != Verdict.PASS:
        title += f" · {verdict}"
        if test.cause:
            title += f": {test.cause}"
    return title


def _environment(record: RunRecord) -> provenance.Facts:
    """The facts for the page's metadata: what qualifies each rig's verdict, and the provenance."""
    facts = []
    for rig in record.rigs:
        prefix = f"{rig}: " if len(record.rigs) > 1 else ""
        for name, text in scope(record, rig) + provenance.of_rig(record, rig):
            facts.append((prefix + name, text))
    return facts + provenance.of_run(record)


def _step(name: str, status: str, start: int, seconds: float, **fields: Any) -> allure.TestStepResult:
    return allure.TestStepResult(printable(name), status, start=start, stop=start + round(seconds * 1000), **fields)


def _bar_step(bar: BarRecord, start: int) -> allure.TestStepResult:
    """A bar with its value. One that does not count towards the verdict is shown as skipped."""
    text = f"{bar.metric} is {figures.value_text(bar)}; the bar is {figures.limit_text(bar)}"
    if bar.gating and bar.holds:
        return _step(text, "passed", start, 0)
    return _step(f"{text}: {figures.outcome_text(bar)}", "failed" if bar.gating else "skipped", start, 0)


def _details(message: str) -> allure.StatusDetails | None:
    return allure.StatusDetails(message=printable(message)) if message else None


def _as_json(item: Any) -> Json:
    """One of Allure's objects as plain data, without the fields that are None."""
    return attr.asdict(item, filter=lambda _, value: value is not None)
