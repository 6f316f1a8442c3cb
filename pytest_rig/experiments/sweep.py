"""Cell F: speed along one flag's values, or along depth. It informs; one boot a point cannot judge."""

from __future__ import annotations

from pytest_rig.deploy.rig import Rig
from pytest_rig.deploy.trial import Result
from pytest_rig.outcomes import Cause, NotApplicable, RigFault
from pytest_rig.scenarios.prefill import prefill

_FIGURES = ("prefill_rate", "decode_rate", "ttft")
_END_OF_THE_RANGE = (Cause.OUT_OF_MEMORY, Cause.UNSUPPORTED)


def sweep(rig: Rig) -> Result:
    """A value that does not fit or is not supported is a point of the curve. Any other fault ends the test."""
    spec = rig.config.cells[rig.cell].sweep if rig.cell else None
    if spec is None:
        raise NotApplicable("the cell has no `sweep`")
    parameter, rows = spec.flag or "depth", []
    result = Result(f"Sweep of {parameter}", notes=["one boot a point: the curve informs, and is no verdict on speed"])
    points: list[tuple[str, list[str], int | None]] = [(value, [parameter, value], None) for value in spec.values]
    for value, args, depth in points or [(str(depth), [], depth) for depth in spec.depths]:
        row: dict[str, object] = {"parameter": parameter, "value": value}
        try:
            server = rig.serve(rig.plan(args=args) if args else rig.plan())
        except RigFault as fault:
            if fault.finding.cause not in _END_OF_THE_RANGE:
                raise
            result.notes.append(f"{parameter} {value}: {fault.finding.cause}")
            rows.append(row | dict.fromkeys(_FIGURES))
            continue
        point = prefill(server, depth)
        point.label = f"{parameter} {value}"
        result.parts.append(point)
        rows.append(row | {name: point[name] if name in point.metrics else None for name in _FIGURES})
    if not result.parts:
        result.find(Cause.NOT_MEASURED, f"no value of {parameter} could be booted")
    result.tables["sweep"] = rows
    rig.trial.add(result)
    return result
