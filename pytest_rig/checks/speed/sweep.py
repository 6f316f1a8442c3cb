"""Speed along one flag's values, or along depth. It only informs, since one boot a point cannot judge."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_rig.checks.common.prefill import prefill
from pytest_rig.core.outcomes import Cause, NotApplicable, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.runtime.rig import Rig

_FIGURES = ("prefill_rate", "decode_rate", "ttft")
_EXPECTED_OUTCOMES: dict[Cause | None, str] = {
    Cause.OUT_OF_MEMORY: "does not fit",
    Cause.FLOOR_BREACHED: "does not fit",
    Cause.CONTEXT_OVERFLOW: "does not fit",
    Cause.UNSUPPORTED: "is not supported",
}


@dataclass(frozen=True)
class _Point:
    """One launch of the sweep: either a flag with its value, or a depth."""

    value: str
    flag: str | None = None
    depth: int | None = None


def sweep(rig: Rig) -> Result:
    """Times a cold prefill at each point of the cell's `sweep`, and returns the curve as a table.

    A value that does not fit or is not supported is a point of the curve. Any other fault ends the test.
    """
    spec = rig.config.cells[rig.cell].sweep if rig.cell else None
    if spec is None:
        raise NotApplicable("the cell has no `sweep`")
    parameter = spec.flag or "depth"
    if spec.values:
        points = [_Point(value, flag=parameter) for value in spec.values]
    else:
        points = [_Point(str(depth), depth=depth) for depth in spec.depths]

    rows: list[dict[str, object]] = []
    result = Result(f"Sweep of {parameter}", notes=["one boot a point: the curve informs, and is no verdict on speed"])
    result.tables["sweep"] = rows
    rig.test.add(result)
    for point in points:
        row: dict[str, object] = {"parameter": parameter, "value": point.value, **dict.fromkeys(_FIGURES)}
        try:
            launch = rig.plan(args=[point.flag, point.value]) if point.flag else rig.plan()
            timed = prefill(rig.serve(launch), point.depth)
        except RigFault as fault:
            outcome = _EXPECTED_OUTCOMES.get(fault.finding.cause)
            rows.append(row | {"outcome": outcome or fault.finding.cause})
            if outcome is None:
                raise
            result.notes.append(f"{parameter} {point.value} {outcome}: {fault.finding.message}")
            rig.session.expect_the_fault()
            continue
        timed.label = f"{parameter} {point.value}"
        result.parts.append(timed)
        rows.append(row | {name: timed[name] for name in _FIGURES if name in timed.metrics})
    if not result.parts:
        result.find(Cause.NOT_MEASURED, f"no value of {parameter} could be booted")
    return result
