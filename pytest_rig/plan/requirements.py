"""Whether a rig has what a launch needs."""

from __future__ import annotations

from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import Request, has_variant

NOT_OURS = "needs ownership of the server, which is attached"


class Undefined(InputError):
    """A cell or a variant that no rig has. A test that was only skipped for it would never run anywhere."""


def lack(rig: RigConfig, request: Request) -> str | None:
    """Why this rig cannot run the request, if it cannot."""
    for kind, name in (("cell", request.cell), ("variant", request.variant)):
        if name is not None and name not in (known := rig.names_in_file(kind)):
            raise Undefined(f"no rig in {rig.file} has a {kind} {name!r}; {suggest(name, known, f'{kind}s')}")
    if request.cell is not None and request.cell not in rig.cells:
        return f"rig {rig.name} has no cell {request.cell!r}"
    if rig.server.attached:
        cell = rig.cells[request.cell] if request.cell else None
        reshaped = cell and (cell.model or cell.env or any(edits.args or edits.unset for edits in cell.edits))
        if request.overrides or reshaped or not has_variant(rig, request.variant):
            return NOT_OURS
    elif request.variant != Request().variant and not has_variant(rig, request.variant):
        return f"rig {rig.name} has no variant {request.variant!r}"
    return None
