"""May the candidate be deployed? `decide` answers from a run's record, and from nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, Release, Verdict
from pytest_rig.decision.sharing import new_findings
from pytest_rig.record.model import FindingRecord, GateRecord, RunRecord, SkippedBy, TestRecord

_REFUSALS = (Cause.BAD_ARGUMENT, Cause.BAD_MODEL, Cause.RPC_VERSION_MISMATCH)
_WENT_WRONG = (Verdict.INTERRUPTED, Verdict.ERROR, Verdict.FAIL)


@dataclass(frozen=True)
class Decision:
    """The release verdict of one rig, with its reasons."""

    worse: list[TestRecord]
    """The tests that show a regression."""
    undecided: list[TestRecord]
    """The tests that apply, and left something unknown."""
    gaps: list[str]
    """What a release needs, and has no test in this run."""

    @property
    def verdict(self) -> Release:
        if self.worse:
            return Release.DO_NOT_DEPLOY
        if self.undecided or self.gaps:
            return Release.NOT_SHOWN
        return Release.DEPLOY


def decide(record: RunRecord, rig: str) -> Decision:
    """Gives "deploy" only if all that applies to the rig was decided, and nothing got worse."""
    worse = []
    undecided = []
    for test in record.tests_of(rig):
        if is_regression(test):
            worse.append(test)
        elif not is_decided(test):
            undecided.append(test)

    gaps = list(_gaps(record, rig))
    if not (worse or undecided or gaps) and record.rigs[rig].verdict in _WENT_WRONG:
        gaps.append(f"the rig's verdict is {record.rigs[rig].verdict}")
    return Decision(worse, undecided, gaps)


def is_regression(test: TestRecord) -> bool:
    """Whether the test shows a fault of the candidate that the baseline lacks, and that nobody has accepted."""
    if _is_listed(test):
        return False
    if any(finding.verdict is Verdict.FAIL for finding in unexcused(test)):
        return True
    # A refused launch reads as the rig's fault. It is the candidate's if the baseline takes the same launch.
    refusing = {finding.variant for finding in test.findings if finding.cause in _REFUSALS}
    return CANDIDATE in refusing and BASELINE not in refusing


def _is_listed(test: TestRecord) -> bool:
    """Whether the test fails as `known_failures` or an xfail marker says. Those accept a fault of any size."""
    return test.verdict is Verdict.KNOWN_FAILURE and not test.pre_existing and not test.accepted_findings


def unexcused(test: TestRecord) -> list[FindingRecord]:
    """The test's findings that the baseline does not have too, and that have not been accepted."""
    return new_findings(test.findings, [*test.baseline_findings, *test.accepted_findings])


def is_decided(test: TestRecord) -> bool:
    """Whether a test that shows no regression has left nothing unknown."""
    if test.verdict is Verdict.SKIPPED:
        return test.skipped_by is not SkippedBy.MARKER
    if test.verdict is Verdict.KNOWN_FAILURE and not _is_listed(test):
        # The fault is shared or accepted, but one may lie behind it.
        has_doubts = any(finding.verdict is not Verdict.FAIL for finding in test.findings)
        return not (test.cut_short or has_doubts)
    return test.verdict is Verdict.PASS or _is_listed(test)


def _gaps(record: RunRecord, rig: str) -> Iterator[str]:
    facts = record.rigs[rig]
    tests = record.tests_of(rig)
    is_compared = any(launch.variant == BASELINE for test in tests for launch in test.launches)
    if facts.lacks_baseline:
        yield "nothing was compared with a baseline; give the build that runs today as --rig-baseline"
    elif not is_compared and all(map(is_decided, tests)):
        yield "nothing was compared with the baseline, as no test that ran has booted it"
    for marker, gate in facts.gate_details.items():
        if gap := _gap_in_gate(marker, gate, record.tests_of(rig, marker)):
            yield gap
    for file in record.unread:
        yield f"{file.path} was not collected: {file.why}"
    if record.verdict in _WENT_WRONG:
        yield from record.notes


def _gap_in_gate(marker: str, gate: GateRecord, tests: list[TestRecord]) -> str | None:
    """What the gate lacks for a release, if anything. `tests` are those of its tests that were selected."""
    in_suite = gate.total - gate.unread
    if len(tests) < in_suite:
        return f"{in_suite - len(tests)} of the {in_suite} tests of {marker} were not selected"
    if not gate.required:
        return None
    if not tests:
        return f"the suite has no test of {marker}; `pytest-rig init --update` adds it"
    if all(map(is_decided, tests)) and not any(map(_has_a_result, tests)):
        return f"no test of {marker} ran to its end"
    return None


def _has_a_result(test: TestRecord) -> bool:
    """Whether the test ran to its end, or was found not to apply to this launch."""
    if test.verdict is Verdict.SKIPPED:
        return test.skipped_by is SkippedBy.LAUNCH
    return not test.cut_short
