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
    Cause.API_CHANGED,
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


def pair_of_builds(boots: Iterable[BootRecord], *, on_stand_in: bool) -> str | None:
    """A digest of what the baseline and the candidate ran in their first boots. None unless both have booted.

    The boots are those of the rehearsal, or else those of the real launch.
    """
    sides: dict[str, object] = {}
    for boot in boots:
        if boot.files and boot.rehearsal == on_stand_in and boot.variant not in sides:
            code = sorted(str(digest) for process in boot.files.values() for digest in process["sha256"].values())
            inputs = [each.get("sampled_sha256") for each in (boot.model, *boot.inputs)]
            # A stand-in's shape holds the path of its model, which is another in each run.
            sides[boot.variant] = [code, "" if on_stand_in else boot.shape, inputs]
    if BASELINE not in sides or CANDIDATE not in sides:
        return None
    return fingerprint([sides[BASELINE], sides[CANDIDATE]])


def apply_accepted(test: TestRecord, accepted: Sequence[Accepted], boots: Sequence[BootRecord]) -> None:
    """Notes in a failed test what has been accepted of it. If that leaves nothing new, it is a known failure.

    `boots` are those of the test's rig. What was accepted of the rehearsal is accepted of the real launch too.
    """
    if test.verdict is not Verdict.FAIL or test.pre_existing:
        return
    builds = pair_of_builds(boots, on_stand_in=test.stand_in)
    rehearsed = None if test.stand_in else pair_of_builds(boots, on_stand_in=True)
    keys = {finding.key for finding in test.findings}
    entries = []
    for entry in accepted:
        is_its_own = entry.builds == builds and entry.test == test.name
        if entry.rig == test.rig and (is_its_own or (entry.builds == rehearsed and entry.key in keys)):
            entries.append(entry)
    test.accepted_findings += [entry.as_finding() for entry in entries]
    if entries and not any(finding.verdict is not Verdict.INCONCLUSIVE for finding in unexcused(test)):
        test.verdict = Verdict.KNOWN_FAILURE
        test.message = f"accepted for this pair of builds\n{test.message}"
