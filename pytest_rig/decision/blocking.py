"""Which tests need not run, because of what earlier tests on the same rig have found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_rig.config.gates import Gate, Stage, with_needs
from pytest_rig.core.outcomes import Cause, Verdict
from pytest_rig.decision.acceptance import is_a_trade
from pytest_rig.decision.release import is_regression, unexcused
from pytest_rig.record.model import TestRecord

ALREADY_NO = "the answer is already no"
"""How the message of a test begins that a release has left out after a regression."""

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

    def __init__(self) -> None:
        self._causes: list[str | None] = []
        """Of the regressions so far."""
        self._first_stage = 0
        self._found_in_rehearsal: str | None = None

    def note(self, test: TestRecord, stage: int, *, is_a_trade: bool) -> None:
        """Takes in a test that has ended. A trade ends nothing.

        Yet production is not stopped for a candidate that the rehearsal has shown to be worse, and not merely changed.
        """
        if not is_regression(test):
            return
        is_merely_changed = {finding.cause for finding in unexcused(test)} == {Cause.API_CHANGED}
        if test.stand_in and not is_merely_changed:
            self._found_in_rehearsal = self._found_in_rehearsal or test.cause
        if not is_a_trade:
            if not self._causes:
                self._first_stage = stage
            self._causes.append(test.cause)

    def reason(self, stage: int, *, on_stand_in: bool) -> str | None:
        """Why a test of this stage need not run, or None."""
        if self._found_in_rehearsal and not on_stand_in:
            return f"{ALREADY_NO} ({self._found_in_rehearsal})"
        if self._causes and (len(self._causes) >= _ENOUGH_REGRESSIONS or stage > self._first_stage):
            return f"{ALREADY_NO} ({self._causes[0]})"
        return None
