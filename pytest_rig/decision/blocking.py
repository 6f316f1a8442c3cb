"""Which tests a failure blocks, and which failures were expected."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from pytest_rig.config.gates import Gate, with_needs
from pytest_rig.config.protocol import KnownFailure
from pytest_rig.core.outcomes import Cause, Finding, Verdict


class Blockade:
    """One rig's failed gates so far."""

    def __init__(self, gates: Mapping[str, Gate]) -> None:
        self._gates = gates
        self._failed: dict[str, str] = {}
        self._breached: set[str] = set()

    def note(self, gates: Iterable[str], verdict: Verdict, causes: Sequence[Cause | None]) -> None:
        if verdict in (Verdict.FAIL, Verdict.ERROR):
            for gate in gates:
                self._failed.setdefault(gate, str(causes[0]))
                if {Cause.FLOOR_BREACHED, Cause.FLOOR_UNMEASURABLE} & set(causes):
                    self._breached.add(gate)

    def reason(self, gates: Sequence[str]) -> str | None:
        """Why a test of these gates must not run. A gate that was not selected passes a failure on."""
        for gate in gates:
            if gate in self._breached:
                return f"the floor tripped earlier in {gate}"
            needs = with_needs(self._gates, self._gates[gate].needs)
            for need in (need for need in self._failed if need in needs):
                return f"{gate} needs {need}, which failed ({self._failed[need]})"
        return None


def listing(known: Iterable[KnownFailure], test_id: str) -> KnownFailure | None:
    name = test_id.rpartition("::")[2]
    for entry in known:
        glob = entry.test.replace("[", "[[]")  # brackets belong to the id
        if any(
            fnmatch.fnmatchcase(text, glob)
            for text in (test_id, name, name.partition("[")[0], test_id.partition("[")[0])
        ):
            return entry
    return None


def excuses(entry: KnownFailure, findings: Iterable[Finding]) -> bool:
    """Without a cause, an entry covers what the variant did wrong, but neither the rig's faults nor a breach."""
    causes = {finding.cause for finding in findings if finding.cause}
    if entry.cause:
        return causes == {entry.cause}
    return all(finding.verdict is not Verdict.ERROR for finding in findings) and Cause.FLOOR_BREACHED not in causes
