"""Which failures the rig's owner has accepted, in `known_failures`."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence

from pytest_rig.config.protocol import KnownFailure
from pytest_rig.core.outcomes import Cause, Finding, Verdict


def entry_for(known: Iterable[KnownFailure], test_id: str) -> KnownFailure | None:
    """The first entry whose pattern matches the test's id or name, with or without its parameters."""
    name = test_id.rpartition("::")[2]
    spellings = (test_id, test_id.partition("[")[0], name, name.partition("[")[0])
    for entry in known:
        pattern = entry.test.replace("[", "[[]")  # brackets belong to the id, and are no set of characters
        if any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings):
            return entry
    return None


def why_not_covered(entry: KnownFailure, findings: Sequence[Finding]) -> str | None:
    """Why the entry does not accept these findings, or None if it does."""
    causes = {finding.cause for finding in findings if finding.cause}
    if not causes:
        return "it accepts failures, and this test was not decided"
    if entry.cause:
        return None if causes == {entry.cause} else f"it accepts only {entry.cause}"
    if Cause.FLOOR_BREACHED in causes or any(finding.verdict is Verdict.ERROR for finding in findings):
        return "without a `cause`, it accepts neither a fault of the rig nor a breach of the floor"
    return None
