"""Whether a rig has what a launch needs."""

from __future__ import annotations

from pytest_rig.config.fields import suggest
from pytest_rig.config.layers import Cell
from pytest_rig.config.rig import CANDIDATE, RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import Request, has_variant

NOT_OURS = "needs ownership of the server, which is attached"


class Undefined(InputError):
    """A cell or a variant that no rig has. A test that was only skipped for it would never run anywhere."""


def why_rig_cannot_run(rig: RigConfig, request: Request) -> str | None:
    """Why this rig cannot run the request; None if it can. Raises Undefined if no rig in the file could."""
    if request.cell is not None:
        _require_defined(rig, "cell", request.cell)
    _require_defined(rig, "variant", request.variant)

    if request.cell is not None and request.cell not in rig.cells:
        return f"rig {rig.name} has no cell {request.cell!r}"
    if rig.server.attached:
        needs_another_launch = request.overrides or (request.cell and _changes_the_server(rig.cells[request.cell]))
        if needs_another_launch or not has_variant(rig, request.variant):
            return NOT_OURS
    elif request.variant != CANDIDATE and not has_variant(rig, request.variant):
        return f"rig {rig.name} has no variant {request.variant!r}"
    return None


def _require_defined(rig: RigConfig, kind: str, name: str) -> None:
    """Raise Undefined unless some rig in the file has a cell or a variant (`kind`) of this name."""
    known = rig.names_in_file(kind)
    if name not in known:
        raise Undefined(f"no rig in {rig.file} has a {kind} {name!r}; {suggest(name, known, f'{kind}s')}")


def _changes_the_server(cell: Cell) -> bool:
    return bool(cell.model or cell.env or any(edits.args or edits.unset for edits in cell.edits))
