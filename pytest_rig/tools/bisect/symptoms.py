"""Tells from a run's record whether a commit has the fault that a bisection is looking for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytest_rig.core.outcomes import Verdict
from pytest_rig.decision.release import is_regression, unexcused
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.tools.bisect.git import Mark


class Symptom(NamedTuple):
    """One way in which a test fails."""

    test: str
    cause: str | None
    key: str
    """Tells apart the faults that have one cause."""


def symptoms_in(record: RunRecord) -> set[Symptom]:
    """The symptoms of all the failed tests of a run."""
    symptoms: set[Symptom] = set()
    for test in record.tests:
        symptoms |= _symptoms_of(test)
    return symptoms


def _symptoms_of(test: TestRecord) -> set[Symptom]:
    """A symptom for each finding that has the test's own cause. Empty unless the test failed."""
    if test.verdict is not Verdict.FAIL:
        return set()
    keys = [finding.key for finding in test.findings if finding.cause == test.cause]
    return {Symptom(test.id, test.cause, key) for key in keys or [""]}


def describe(test: TestRecord) -> str:
    """The test's name, and one line on how it ended."""
    first_line = test.message.partition("\n")[0]
    return f"{test.name}: {first_line or test.verdict}"


def mark_of(record: RunRecord, wanted: set[Symptom]) -> tuple[Mark, str]:
    """The mark for the commit that gave this record, and the reason for it.

    It is bad if it has one of the wanted symptoms, and good if all the tests that they belong to pass. Otherwise it
    is skipped: another failure may be another bug, which hides whether this one is there.
    """
    for test in record.tests:
        if _symptoms_of(test) & wanted:
            return "bad", describe(test)
    tests = {test.id: test for test in record.tests}
    for test_id in sorted({symptom.test for symptom in wanted}):
        if test_id not in tests:
            return "skip", f"{test_id} did not run"
        if tests[test_id].verdict is not Verdict.PASS:
            return "skip", describe(tests[test_id])
    return "good", "passes"


def regressions_in(tests: Iterable[TestRecord]) -> set[Symptom]:
    """The symptoms of a release's tests, without the faults that the baseline has too or that were accepted."""
    symptoms: set[Symptom] = set()
    for test in filter(is_regression, tests):
        symptoms.update(Symptom(test.id, finding.cause, finding.key) for finding in unexcused(test) if finding.cause)
    return symptoms


def mark_of_release(record: RunRecord, wanted: set[Symptom]) -> tuple[Mark, str]:
    """As `mark_of`, for a release's run. There a test that fails only as the baseline does speaks for the build."""
    for test in record.tests:
        if regressions_in([test]) & wanted:
            return "bad", describe(test)
    tests = {test.id: test for test in record.tests}
    for test_id in sorted({symptom.test for symptom in wanted}):
        if test_id not in tests:
            return "skip", f"{test_id} did not run"
        test = tests[test_id]
        has_only_old_faults = test.verdict is Verdict.KNOWN_FAILURE and not (test.cut_short or unexcused(test))
        if test.verdict is not Verdict.PASS and not has_only_old_faults:
            return "skip", describe(test)
    return "good", "passes"
