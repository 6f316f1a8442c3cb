"""From pytest's exceptions to findings, and from a verdict to what pytest and its plugins see."""

from __future__ import annotations

import ast
import inspect
import os
import textwrap
import traceback

import pytest

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, InputError, RigFault, Verdict
from pytest_rig.record.model import TestRecord

Status = tuple[str, str, tuple[str, dict[str, bool]]]
"""What `pytest_report_teststatus` returns: a category, a letter, and a word with its colour."""

_STATUS: dict[str, Status] = {
    Verdict.FAIL: ("failed", "F", ("FAILED", {"red": True})),
    Verdict.ERROR: ("error", "E", ("ERROR", {"red": True})),
    Verdict.INTERRUPTED: ("error", "!", ("INTERRUPTED", {"red": True})),
    Verdict.INCONCLUSIVE: ("inconclusive", "?", ("INCONCLUSIVE", {"yellow": True})),
    Verdict.BLOCKED: ("skipped", "b", ("BLOCKED", {"yellow": True})),
    Verdict.NOT_RUN: ("skipped", "-", ("NOT-RUN", {"yellow": True})),
    Verdict.PASS: ("passed", "c", ("CARRIED OVER", {"green": True})),
}
_MOST_LINES = 20


def findings_in(error: BaseException) -> list[Finding]:
    """What an exception that left a test says about the build or the rig."""
    if isinstance(error, RigFault):
        return list(error.findings)
    if isinstance(error, InputError):
        return [Finding(Cause.RIG_UNFIT, str(error))]

    # OpenAI's client wraps our own faults in its exceptions, and gives the server's errors a body.
    if type(error).__module__ == "openai":
        if isinstance(error.__cause__, RigFault):
            return list(error.__cause__.findings)
        if hasattr(error, "body"):
            return [Finding(Cause.REQUEST_FAILED, str(error), SERVER)]

    message, *lines = (str(error) or type(error).__name__).splitlines()[:_MOST_LINES]
    if isinstance(error, pytest.fail.Exception) and message.startswith("Timeout"):  # from pytest-timeout
        return [Finding(Cause.STALLED, message)]
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return [Finding(Cause.ASSERTION, message, None, tuple(lines), key=_place_of(error))]
    return [Finding(Cause.HARNESS_ERROR, f"{type(error).__name__}: {message}", None, tuple(lines))]


def _last_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Where a test asserted, or called `pytest.fail` or `judge`. Those two hide their own frames."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_locals.get("__tracebackhide__"):
            return traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False)
    return None


def _place_of(error: BaseException) -> str | None:
    frame = _last_frame(error)
    return f"{os.path.basename(frame.filename)}:{frame.lineno}" if frame else None


def failed_in_its_last_statement(item: pytest.Item, error: BaseException) -> bool:
    """Whether the test's own last statement raised this, so that nothing in the test was left undone.

    An error from deeper down does not count, as it has cut short the function that it left. Nor does one in a loop.
    """
    frame = _last_frame(error)
    function = inspect.unwrap(getattr(item, "function", failed_in_its_last_statement))
    if frame is None or (frame.filename, frame.name) != (function.__code__.co_filename, function.__code__.co_name):
        return False
    try:
        lines, first_line = inspect.getsourcelines(function)
        definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    except (OSError, SyntaxError):
        return False
    if not isinstance(definition, ast.FunctionDef):
        return False
    last = definition.body[-1]
    return isinstance(last, ast.Assert | ast.Expr) and (frame.lineno or 0) >= first_line + last.lineno - 1


def restate(report: pytest.TestReport, record: TestRecord, text: str | None) -> None:
    """Makes the report of a phase that raised say what the record says. `text`, if given, replaces the traceback."""
    vars(report).pop("wasxfail", None)
    report.rig_verdict = record.verdict.value  # type: ignore[attr-defined]
    if record.verdict in (Verdict.FAIL, Verdict.ERROR, Verdict.INTERRUPTED):
        report.outcome = "failed"
        report.longrepr = text or report.longrepr
        return

    if record.verdict is Verdict.PASS:
        reason = f"carried over from {record.carried_from}"
    elif record.verdict in (Verdict.BLOCKED, Verdict.NOT_RUN):
        reason = f"{record.verdict}: {record.message}"
    else:
        reason = record.message
    file, line, _ = report.location
    report.outcome = "skipped"
    report.longrepr = (file, (line or 0) + 1, reason)
    if record.verdict is Verdict.KNOWN_FAILURE:
        report.wasxfail = reason.partition("\n")[0]


def status_of(report: pytest.TestReport | pytest.CollectReport) -> Status | None:
    """How the terminal shows a report that `restate` has changed. None leaves it to pytest."""
    return _STATUS.get(getattr(report, "rig_verdict", ""))
