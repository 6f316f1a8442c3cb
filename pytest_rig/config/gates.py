"""Gates and the order in which they run. Standard library only: every pytest run imports this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    title: str
    needs: tuple[str, ...] = ()


STANDARD_GATES = {
    "gate_b": Gate("Build"),
    "gate_t": Gate("KV types", ("gate_b",)),
    "gate_r": Gate("RPC composition", ("gate_t",)),
    "gate_scenarios": Gate("Each scenario once", ("gate_r",)),
    "gate_g": Gate("Recurrent state", ("gate_r",)),
    "cell_a": Gate("Feature off against on", ("gate_g",)),
    "cell_b": Gate("Two slots at once", ("gate_g",)),
    "cell_c": Gate("Nothing is discarded", ("cell_a", "cell_b")),
    "cell_d": Gate("Multiturn", ("cell_a", "cell_b")),
    "cell_e": Gate("Matrix of switches", ("cell_c", "cell_d")),
    "cell_f": Gate("Sweep", ("gate_r",)),
    "gate_perf": Gate("Speed", ("gate_r",)),
    "gate_quality": Gate("Quality", ("gate_r",)),
    "gate_modes": Gate("Launch modes", ("gate_r",)),
    "gate_promote": Gate("Promotion", ("gate_g",)),
}


def in_order(gates: Mapping[str, Gate], names: Iterable[str] | None = None) -> list[str]:
    """The named gates and all that they need, each after its needs and otherwise as listed."""
    order: list[str] = []

    def visit(name: str, path: tuple[str, ...]) -> None:
        if name in path:
            raise ValueError(f"gates need each other in a circle: {' -> '.join((*path, name))}")
        if name not in order:
            for need in gates[name].needs:
                visit(need, (*path, name))
            order.append(name)

    for name in gates if names is None else names:
        visit(name, ())
    return order
