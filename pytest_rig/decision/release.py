"""May the candidate be deployed? Weighs a rig's record, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, Release, Verdict
from pytest_rig.record.model import RunRecord, TestRecord

_ALWAYS = ("gate_b", "gate_r", "gate_scenarios", "gate_api", "gate_g", "gate_cost", "gate_perf", "gate_soak")
"""These apply to every launch, so a suite that lacks one shows too little."""
_REFUSALS = (Cause.BAD_ARGUMENT, Cause.BAD_MODEL, Cause.RPC_VERSION_MISMATCH)
_SETTLED = (Verdict.PASS, Verdict.SKIPPED, Verdict.KNOWN_FAILURE)


@dataclass(frozen=True)
class Weighing:
    worse: list[TestRecord]
    undecided: list[TestRecord]
    gaps: list[str]
    """What applies, and has no test in this run."""

    @property
    def word(self) -> Release:
        if self.worse:
            return Release.DO_NOT_DEPLOY
        return Release.NOT_SHOWN if self.undecided or self.gaps else Release.DEPLOY


def is_regression(test: TestRecord) -> bool:
    """A build that refuses the launch which the baseline takes is one too, though that reads as the rig's fault."""
    refusing = {each.variant for each in test.findings if each.cause in _REFUSALS}
    has_failed = any(each.verdict is Verdict.FAIL for each in test.findings)
    is_refused = CANDIDATE in refusing and BASELINE not in refusing
    return test.verdict not in _SETTLED and not test.pre_existing and (has_failed or is_refused)


def weigh(record: RunRecord, rig: str) -> Weighing:
    unsettled = [test for test in record.tests_of(rig) if test.verdict not in _SETTLED]
    worse = list(filter(is_regression, unsettled))
    return Weighing(worse, [test for test in unsettled if test not in worse], list(_gaps(record, rig)))


def _gaps(record: RunRecord, rig: str) -> Iterator[str]:
    facts, tests = record.rigs[rig], record.tests_of(rig)
    is_compared = any(launch.variant == BASELINE for test in tests for launch in test.launches)
    if not is_compared and all(test.verdict in _SETTLED for test in tests):
        yield "nothing was compared with a baseline; give the build that runs today as --rig-baseline"
    for marker, gate in facts.gate_details.items():
        if not gate.total and marker in _ALWAYS:
            yield f"the suite has no test of {marker}; `pytest-rig init --update` brings it in"
        elif left_out := gate.total - gate.unread - len(record.tests_of(rig, marker)):
            yield f"{left_out} of the {gate.total} tests of {marker} were not selected"
    yield from (f"{file.path} was not collected: {file.why}" for file in record.unread)
    if record.verdict in (Verdict.INTERRUPTED, Verdict.ERROR, Verdict.FAIL):
        yield from record.notes
