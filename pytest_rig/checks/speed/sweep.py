"""Cell F: speed along one flag's values, or along depth. It informs; one boot a point cannot judge."""

from __future__ import annotations

from pytest_rig.checks.common.prefill import prefill
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.runtime.rig import Rig

_FIGURES = ("prefill_rate", "decode_rate", "ttft")
_DOES_NOT_FIT = (Cause.OUT_OF_MEMORY, Cause.FLOOR_BREACHED, Cause.CONTEXT_OVERFLOW)


def sweep(rig: Rig) -> Result:
    """A value that does not fit or is not supported is a point of the curve. Any other fault ends the test."""
    spec = rig.config.cells[rig.cell].sweep if rig.cell else None
    if spec is None:
        raise NotApplicable("the cell has no `sweep`")
    parameter = spec.flag or "depth"
    rows: list[dict[str, object]] = []
    result = Result(f"Sweep of {parameter}", notes=["one boot a point: the curve informs, and is no verdict on speed"])
    result.tables["sweep"] = rows
    rig.test.add(result)
    points: list[tuple[str, list[str], int | None]] = [(value, [parameter, value], None) for value in spec.values]
    for value, args, depth in points or [(str(depth), [], depth) for depth in spec.depths]:
        row: dict[str, object] = {"parameter": parameter, "value": value}
        try:
            point = prefill(rig.serve(rig.plan(args=args) if args else rig.plan()), depth)
        except RigFault as fault:
            outcome = _outcome(fault.finding)
            rows.append(row | dict.fromkeys(_FIGURES) | {"outcome": outcome or fault.finding.cause})
            if outcome is None:
                raise
            result.notes.append(f"{parameter} {value} {outcome}: {fault.finding.message}")
            rig.session.expect_the_fault()
            continue
        point.label = f"{parameter} {value}"
        result.parts.append(point)
        rows.append(row | {name: point[name] if name in point.metrics else None for name in _FIGURES})
    if not result.parts:
        result.find(Cause.NOT_MEASURED, f"no value of {parameter} could be booted")
    return result


def _outcome(finding: Finding) -> str | None:
    if finding.cause in _DOES_NOT_FIT:
        return "does not fit"
    return "is not supported" if finding.cause is Cause.UNSUPPORTED else None
