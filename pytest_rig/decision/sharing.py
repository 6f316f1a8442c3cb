"""Whether the baseline has a fault too. Faults are compared by key and size, and never by their wording alone.

These are the keys and sizes:

    finding            key                                        size
    a crash            the source file and assertion, or signal   larger, the fewer requests were served
    a missed bar       the metric                                 the distance to the bar
    a check's own      what the check calls the fault             a count, a share or a distance
    a plain `assert`   its place                                  none, so the messages must be equal
"""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import ABOUT_AS_BAD
from pytest_rig.record.model import FindingRecord


def new_findings(ours: Sequence[FindingRecord], theirs: Sequence[FindingRecord]) -> list[FindingRecord]:
    """Those of the candidate's findings that the baseline lacks, or has in a much milder form.

    Each finding of the baseline excuses one of the candidate's at most.
    """
    unmatched = sorted(theirs, key=_size, reverse=True)
    new = []
    for finding in sorted(ours, key=_size, reverse=True):
        counterpart = next((other for other in unmatched if _is_about_as_bad(finding, other)), None)
        if counterpart is None:
            new.append(finding)
        else:
            unmatched.remove(counterpart)
    return new


def _size(finding: FindingRecord) -> float:
    return finding.size or 0.0


def _is_about_as_bad(ours: FindingRecord, theirs: FindingRecord) -> bool:
    if (ours.cause, ours.process, ours.key) != (theirs.cause, theirs.process, theirs.key):
        return False
    if ours.size is None or theirs.size is None:
        # With no size to go by, any difference in what it says may be the one that matters.
        # Only the variant's own name is bound to differ.
        return ours.message.replace(BASELINE, CANDIDATE) == theirs.message.replace(BASELINE, CANDIDATE)
    return ours.size <= ABOUT_AS_BAD * theirs.size
