"""What becomes of a test that has findings: whether to run it on the baseline, and which verdict it gets."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pytest_rig.config.gates import Baseline, Gate
from pytest_rig.config.protocol import KnownFailure
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import OUT_OF_TIME, Cause, Finding, Verdict, worst
from pytest_rig.decision.acceptance import Accepted
from pytest_rig.decision.known_failures import why_not_covered
from pytest_rig.decision.sharing import new_findings
from pytest_rig.record.model import FindingRecord

_WRONG_ANSWERS = {
    Cause.KV_LOST,
    Cause.LEAK,
    Cause.DEGENERATE_OUTPUT,
    Cause.PARITY_BROKEN,
    Cause.API_BROKEN,
    Cause.KEY_NOT_CHECKED,
    Cause.CACHE_NOT_REUSED,
}
_DIFFERENCES = {Cause.PARITY_BROKEN, Cause.SLOWER, Cause.COSTLIER}


@dataclass(frozen=True)
class Conclusion:
    """A test's verdict, with what its entry in the record says about it."""

    verdict: Verdict
    findings: Sequence[Finding]
    """Worst first."""
    message: str
    pre_existing: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    """How one test's findings are treated. They follow from the declarations of its gates."""

    gates: Sequence[Gate]
    is_release: bool
    has_baseline: bool
    accepted: Sequence[Accepted] = ()

    @property
    def repeats_passes(self) -> bool:
        """Whether the baseline is given the test even if the candidate passes or skips it."""
        return self.is_release and all(gate.baseline is Baseline.ALL for gate in self.gates)

    @property
    def _proves_launch(self) -> bool:
        return any(gate.proves_launch for gate in self.gates)

    def wants_baseline(self, findings: Sequence[Finding], variants: Collection[str]) -> bool:
        """Whether running the test on the baseline could change how these findings are read.

        `variants` are those that the test has booted.
        """
        causes = {finding.cause for finding in findings if finding.cause}
        if not self.has_baseline or any(gate.baseline is Baseline.NEVER for gate in self.gates):
            return False
        if Cause.FLOOR_BREACHED in causes or any(finding.verdict is Verdict.ERROR for finding in findings):
            return False
        if set(variants) - {BASELINE, CANDIDATE}:
            return False  # a third variant, such as the control, may run the candidate's binaries
        if self._proves_launch and Cause.FEATURE_INACTIVE in causes:
            return False  # the feature is what the candidate adds, so the baseline always lacks it
        if BASELINE in variants and (not causes or causes & _DIFFERENCES):
            return False  # the test has compared the two already
        if not causes:
            return all(self._may_not_apply(finding) for finding in findings)
        return self.is_release or bool(causes & _WRONG_ANSWERS)

    def _may_not_apply(self, finding: Finding) -> bool:
        """Whether this is a doubt that means "does not apply" if no build does better."""
        if finding.key == OUT_OF_TIME.key:
            return False
        return finding.cause is None and (finding.may_be_the_model or self.repeats_passes)

    def conclude(
        self, findings: Sequence[Finding], baseline: Sequence[Finding] | None, listed: KnownFailure | None
    ) -> Conclusion:
        """The verdict of a test with these findings, which come worst first.

        `baseline` has the findings of the same test on the baseline, or is None if it did not run there.
        `listed` is the test's entry in `known_failures`.
        """
        inapplicable = [finding for finding in findings if self._does_not_apply(finding, baseline)]
        remarks = [self._cannot_be_shown(finding) for finding in inapplicable]
        findings = [finding for finding in findings if finding not in inapplicable]
        if not findings:
            return Conclusion(Verdict.SKIPPED, [], remarks[0])

        verdict = worst(finding.verdict for finding in findings)
        message = "\n".join(map(str, findings))
        is_shared = baseline is not None and verdict is not Verdict.INCONCLUSIVE and _are_shared(findings, baseline)
        if is_shared:
            remarks.append("pre-existing: the baseline shares this failure, so it is no regression")
        elif baseline is not None and verdict is Verdict.FAIL:
            remarks.append("the baseline does not share this failure")

        excuse = None
        if listed and (why_not := why_not_covered(listed, findings)):
            remarks.append(f"its entry in known_failures does not apply: {why_not}")
        elif listed:
            excuse = listed.reason
        elif is_shared and self.is_release and not self._proves_launch:
            excuse = "the baseline fails in the same way"
        if excuse is not None:
            return Conclusion(Verdict.KNOWN_FAILURE, findings, f"{excuse}\n{message}", is_shared, remarks)
        return Conclusion(verdict, findings, message, is_shared, remarks)

    def _does_not_apply(self, finding: Finding, baseline: Sequence[Finding] | None) -> bool:
        if not self._may_not_apply(finding):
            return False
        if not self.has_baseline:
            return finding.may_be_the_model
        # How large a doubt is, and how often it comes, says nothing about the build.
        return any(_is_the_same_doubt(finding, other) for other in baseline or ())

    def _cannot_be_shown(self, finding: Finding) -> str:
        subject = "neither build can" if self.has_baseline else "this launch cannot"
        return f"{subject} show it: {finding.message}"


def _is_the_same_doubt(ours: Finding, theirs: Finding) -> bool:
    if ours.key is None:
        return _are_shared([ours], [theirs])
    return theirs.cause is None and theirs.key == ours.key


def _are_shared(ours: Sequence[Finding], theirs: Sequence[Finding]) -> bool:
    return not new_findings(list(map(FindingRecord.of, ours)), list(map(FindingRecord.of, theirs)))


def confirmed_doubts(findings: Sequence[Finding]) -> list[Finding]:
    """The faults that a test's doubts turn out to be, given that the baseline passes the same test."""
    if any(finding.cause for finding in findings):
        return []
    faults = []
    for doubt in findings:
        if doubt.suspects:
            message = f"the baseline passes this test, and for the candidate {doubt.message}"
            faults.append(Finding(doubt.suspects, message, SERVER, doubt.lines, key=doubt.key, size=doubt.size))
    return faults
