"""Which tests need not run, because of what earlier tests on the same rig have found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_rig.config.gates import Gate, Stage, with_needs
from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.decision.acceptance import is_a_trade
from pytest_rig.decision.release import is_regression, unexcused
from pytest_rig.record.model import TestRecord

_OF_THE_FLOOR = (Cause.FLOOR_BREACHED, Cause.FLOOR_UNMEASURABLE)
_ENOUGH_REGRESSIONS = 3


def may_be_accepted_later(test: TestRecord, gates: Mapping[str, Gate]) -> bool:
    """Whether a failed test of a release must block nothing, so that accepting it leaves a whole run."""
    if test.verdict is not Verdict.FAIL or any(gates[name].stage is Stage.LAUNCH for name in test.gates):
        return False
    faults = [finding for finding in unexcused(test) if finding.cause]
    return not test.cut_short and all(map(is_a_trade, faults))


class FailedGates:
    """One rig's failed gates so far. They block the gates that need them."""

    def __init__(self, gates: Mapping[str, Gate]) -> None:
        self._gates = gates
        self._first_causes: dict[str, str | None] = {}
        self._breached: set[str] = set()

    def note(self, test: TestRecord) -> None:
        if test.verdict not in (Verdict.FAIL, Verdict.ERROR):
            return
        for gate in test.gates:
            self._first_causes.setdefault(gate, test.cause)
        if any(finding.cause in _OF_THE_FLOOR for finding in test.findings):
            self._breached.update(test.gates)

    def reason(self, gates: Sequence[str]) -> str | None:
        """Why a test of these gates must not run, or None. A failure also blocks through gates that did not run."""
        for gate in gates:
            if gate in self._breached:
                return f"the floor tripped earlier in {gate}"
            needs = with_needs(self._gates, self._gates[gate].needs)
            for failed, cause in self._first_causes.items():
                if failed in needs:
                    return f"{gate} needs {failed}, which failed ({cause})"
        return None


class EarlyEnd:
    """Ends a release once the answer is no, so that production comes back sooner.

    The stage of the first regression still finishes, as its other tests say more about what broke.
    """

    def __init__(self, stages: Mapping[str, int]) -> None:
        """`stages` has each gate's place in the release."""
        self._stages = stages
        self._regressions: list[TestRecord] = []

    def note(self, test: TestRecord) -> None:
        if is_regression(test):
            self._regressions.append(test)

    def reason(self, gates: Sequence[str]) -> str | None:
        """Why a test of these gates need not run, or None."""
        if not self._regressions:
            return None
        first = self._regressions[0]
        if len(self._regressions) >= _ENOUGH_REGRESSIONS or self._stage(gates) > self._stage(first.gates):
            return f"the answer is already no ({first.cause})"
        return None

    def _stage(self, gates: Sequence[str]) -> int:
        return max((self._stages[gate] for gate in gates), default=0)
