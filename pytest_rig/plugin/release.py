"""How a run of gate_release differs from others: its order, its early end, and its questions to the baseline."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence

import pytest

from pytest_rig.checks.common.baseline import repeat_on_baseline
from pytest_rig.config.gates import Gate
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import Cause, DeadlineReached, Finding, NotApplicable, RigFault, Verdict
from pytest_rig.decision.release import is_regression
from pytest_rig.plugin.markers import Requirements
from pytest_rig.plugin.verdicts import findings_in
from pytest_rig.record.model import TestRecord
from pytest_rig.runtime.release_run import Repeatable
from pytest_rig.runtime.rig import Rig

_STAGES = {
    "gate_b": 0,
    "gate_t": 1,
    "gate_r": 2,
    "gate_scenarios": 3,
    "gate_api": 3,
    "gate_cost": 3,
    "gate_g": 4,
    "gate_router": 5,
    "gate_release": 10,
    "gate_quality": 11,
    "gate_perf": 40,
    "gate_promote": 41,
    "gate_soak": 42,
}
_ANY_OTHER = 20
_ENOUGH_REGRESSIONS = 3
REPEATED = ("gate_scenarios", "gate_api", "gate_g")
"""The gates whose tests the baseline is given too."""
_OF_A_COMPARISON = (Cause.PARITY_BROKEN, Cause.SLOWER, Cause.COSTLIER)


def stages(gates: Mapping[str, Gate], rig: RigConfig) -> dict[str, int]:
    """The cheap gates first, and none before those that it needs."""
    found: dict[str, int] = {}
    usual = _STAGES if rig.soak.duration else _STAGES | {"gate_soak": _STAGES["gate_perf"] - 1}
    for name, gate in gates.items():
        after = [] if gate.decides else [found[need] + 1 for need in gate.needs]
        found[name] = max([usual.get(name, _ANY_OTHER), *after])
    return found


class EarlyEnd:
    """Once the answer is no, the rig is needed only to finish that stage, and to say a little more about why."""

    def __init__(self, gates: Mapping[str, Gate], rig: RigConfig) -> None:
        self._stages, self._regressions = stages(gates, rig), list[TestRecord]()

    def _stage(self, gates: Sequence[str]) -> int:
        return max((self._stages[gate] for gate in gates), default=0)

    def note(self, test: TestRecord) -> None:
        self._regressions += [test] * is_regression(test)

    def reason(self, gates: Sequence[str]) -> str | None:
        found = self._regressions
        if found and (len(found) >= _ENOUGH_REGRESSIONS or self._stage(gates) > self._stage(found[0].gates)):
            return f"the answer is already no ({found[0].cause})"
        return None


def boots_needed(item: pytest.Item, needs: Requirements) -> int:
    """0 for a test that takes the live server; 1 if it chooses its launches; 2 for a comparison; 3 for fresh boots."""
    if len(needs.boots) > 1:
        return 2 + needs.fresh
    return int(needs.fresh or "llama_server" not in getattr(item, "fixturenames", ()))


def repeatable(item: pytest.Item, needs: Requirements) -> Repeatable | None:
    """None for a test with fixtures of the user's own, which were made for the candidate."""
    ours: dict[str, Callable[[Rig], object]] = {
        "rig": lambda rig: rig,
        "judge": lambda rig: rig.judge,
        "llama_server": lambda rig: rig.serve(rig.resolve(needs.request), fresh=needs.fresh),
        "rpc_workers": lambda rig: rig.serve(rig.resolve(needs.request)).workers,
    }
    if not isinstance(item, pytest.Function) or needs.request.variant != CANDIDATE or needs.runs_last:
        return None
    function, given = item.obj, getattr(getattr(item, "callspec", None), "params", {})
    names = list(inspect.signature(function).parameters)
    if not names or any(name not in ours and name not in given for name in names):
        return None
    values = {name: (item.funcargs or {}).get(name, given[name]) for name in names if name not in ours}

    def run(rig: Rig) -> None:
        try:
            function(**values, **{name: ours[name](rig) for name in names if name in ours})
        except (AssertionError, pytest.fail.Exception) as error:
            raise RigFault(*findings_in(error)) from None
        except pytest.skip.Exception as error:
            raise NotApplicable(str(error)) from None

    return Repeatable(item.name, needs.request.cell, run)


def ask_about_failure(rig: Rig, test: Repeatable, gates: Sequence[str], findings: Sequence[Finding]) -> None:
    """Not where only the candidate can be at fault: in a comparison, or in what it declares of its build or feature."""
    causes = {finding.cause for finding in findings if finding.cause}
    variants = {each.variant for each in rig.test.launches}
    was_compared = BASELINE in variants and (not causes or causes & {*_OF_A_COMPARISON})
    has_others = variants - {BASELINE, CANDIDATE}  # the control runs the candidate's binaries
    is_declared = "gate_b" in gates or ("gate_r" in gates and Cause.FEATURE_INACTIVE in causes)
    may_be_the_models = {*gates} <= {*REPEATED}  # too weak to recall, say, which leaves a test undecided on any build
    is_failure = (causes or may_be_the_models) and all(finding.verdict is not Verdict.ERROR for finding in findings)
    if (
        is_failure
        and rig.has_variant(BASELINE)
        and not (was_compared or has_others or is_declared or Cause.FLOOR_BREACHED in causes)
    ):
        with contextlib.suppress(DeadlineReached):
            repeat_on_baseline(rig, test, findings)
