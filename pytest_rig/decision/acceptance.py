"""Findings that the rig's owner has accepted with `pytest-rig accept`: at their size, and for one pair of builds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pydantic import BaseModel, ConfigDict

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.decision.release import unexcused
from pytest_rig.plan.launch import fingerprint
from pytest_rig.record.model import BootRecord, FindingRecord, TestRecord

_TRADES = (
    Cause.SLOWER,
    Cause.COSTLIER,
    Cause.MEMORY_GROWTH,
    Cause.BAR_MISSED,
    Cause.CACHE_NOT_REUSED,
    Cause.NO_OVERLAP,
    Cause.API_BROKEN,
    Cause.UNSUPPORTED,
)


class Accepted(BaseModel):
    """One entry of the file of accepted findings."""

    model_config = ConfigDict(extra="forbid")

    rig: str
    builds: str
    """A digest of both sides' binaries, launches and models."""
    test: str
    cause: Cause
    process: str | None = None
    key: str
    size: float | None = None
    message: str = ""

    def as_finding(self) -> FindingRecord:
        facts = self.model_dump(include={"cause", "process", "key", "size", "message"})
        return FindingRecord(verdict=Verdict.FAIL, **facts)


def is_a_trade(finding: FindingRecord) -> bool:
    """Whether an owner may well live with this. Anything else, such as a crash or corrupt output, is grave."""
    return finding.verdict is Verdict.FAIL and finding.cause in _TRADES


def can_be_accepted(finding: FindingRecord) -> bool:
    """A fault of the rig says nothing about the build, and a breach of the floor would harm the rig again."""
    return finding.verdict is Verdict.FAIL and finding.cause != Cause.FLOOR_BREACHED


def pair_of_builds(boots: Iterable[BootRecord]) -> str | None:
    """A digest of what the baseline and the candidate ran in their first boots. None unless both have booted."""
    sides: dict[str, object] = {}
    for boot in boots:
        if boot.files and boot.variant not in sides:
            code = sorted(str(digest) for process in boot.files.values() for digest in process["sha256"].values())
            inputs = [each.get("sampled_sha256") for each in (boot.model, *boot.inputs)]
            sides[boot.variant] = [code, boot.shape, inputs]
    if BASELINE not in sides or CANDIDATE not in sides:
        return None
    return fingerprint([sides[BASELINE], sides[CANDIDATE]])


def apply_accepted(test: TestRecord, accepted: Sequence[Accepted], builds: str | None) -> None:
    """Notes in a failed test what has been accepted of it. If that leaves nothing new, it is a known failure."""
    if test.verdict is not Verdict.FAIL or test.pre_existing:
        return
    entries = [entry for entry in accepted if (entry.rig, entry.builds, entry.test) == (test.rig, builds, test.name)]
    test.accepted_findings += [entry.as_finding() for entry in entries]
    if entries and not any(finding.verdict is not Verdict.INCONCLUSIVE for finding in unexcused(test)):
        test.verdict = Verdict.KNOWN_FAILURE
        test.message = f"accepted for this pair of builds\n{test.message}"
