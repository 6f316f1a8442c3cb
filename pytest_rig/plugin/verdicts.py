"""From pytest's exceptions to findings, and from a verdict to what pytest and its plugins see."""

from __future__ import annotations

import pytest

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, InputError, RigFault, Verdict
from pytest_rig.record.model import TestRecord

Status = tuple[str, str, tuple[str, dict[str, bool]]]

_STATUS: dict[str, tuple[str, str, str]] = {
    Verdict.FAIL: ("failed", "F", "red"),
    Verdict.ERROR: ("error", "E", "red"),
    Verdict.INTERRUPTED: ("error", "!", "red"),
    Verdict.INCONCLUSIVE: ("inconclusive", "?", "yellow"),
    Verdict.BLOCKED: ("skipped", "b", "yellow"),
    Verdict.NOT_RUN: ("skipped", "-", "yellow"),
    Verdict.PASS: ("passed", "c", "green"),
}
_WORDS = {Verdict.FAIL: "FAILED", Verdict.PASS: "CARRIED OVER"}


def findings_in(error: BaseException) -> list[Finding]:
    if isinstance(error, RigFault):
        return list(error.findings)
    if isinstance(error, InputError):
        return [Finding(Cause.RIG_UNFIT, str(error))]
    if isinstance(error.__cause__, RigFault) and type(error).__module__ == "openai":
        return list(error.__cause__.findings)
    if type(error).__module__ == "openai" and hasattr(error, "body"):  # the server's error, and not the test's
        return [Finding(Cause.REQUEST_FAILED, str(error), SERVER)]
    message, *lines = (str(error) or type(error).__name__).splitlines()[:20]
    if isinstance(error, pytest.fail.Exception) and message.startswith("Timeout"):
        return [Finding(Cause.STALLED, message)]
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return [Finding(Cause.ASSERTION, message, None, tuple(lines))]
    return [Finding(Cause.HARNESS_ERROR, f"{type(error).__name__}: {message}", None, tuple(lines))]


def restate(report: pytest.TestReport, record: TestRecord, text: str | None) -> None:
    """For a phase that raised. `text` replaces the traceback, unless that shows the user's own code."""
    vars(report).pop("wasxfail", None)
    if record.verdict in (Verdict.FAIL, Verdict.ERROR, Verdict.INTERRUPTED):
        report.outcome = "failed"
        report.longrepr = text or report.longrepr
    else:
        reason = record.message if record.verdict is not Verdict.PASS else f"carried over from {record.carried_from}"
        word = f"{record.verdict}: " if record.verdict in (Verdict.BLOCKED, Verdict.NOT_RUN) else ""
        report.outcome = "skipped"
        report.longrepr = (report.location[0], (report.location[1] or 0) + 1, word + reason)
        if record.verdict is Verdict.KNOWN_FAILURE:
            report.wasxfail = reason.partition("\n")[0]
    report.rig_verdict = record.verdict.value  # type: ignore[attr-defined]


def status_of(report: pytest.TestReport | pytest.CollectReport) -> Status | None:
    verdict = getattr(report, "rig_verdict", None)
    if verdict not in _STATUS:
        return None
    category, letter, colour = _STATUS[verdict]
    return category, letter, (_WORDS.get(verdict, verdict.upper()), {colour: True})
