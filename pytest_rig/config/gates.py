"""Every gate, declared once. Other code asks a gate's declaration, and never goes by its name.

Every pytest run on the machine imports this module, so it imports only the standard library.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_rig.config.rig import RigConfig


class Stage(IntEnum):
    """When a gate runs in a release: the cheap ones first, so that a "no" costs little downtime.

    A gate also runs after every gate that it needs. The gaps between the values leave room for that.
    """

    LAUNCH = 0
    REQUESTS = 10
    STATE = 20
    BASELINE = 30
    TOOLS = 40
    COMPARISON = 45
    """Not a gate's own: the tests that share their boots are judged here, whatever their gate."""
    OTHER = 50
    SOAK = 100
    SPEED = 110
    PROMOTION = 120
    TIMED_SOAK = 130


class Baseline(Enum):
    """Which of a gate's tests a release also runs on the baseline."""

    NEVER = auto()
    """The gate checks what the candidate says of itself, so the baseline can excuse nothing."""
    FAILED = auto()
    """Those that fail, to learn whether the baseline fails in the same way."""
    ALL = auto()
    """All of them, as they are cheap. That also finds what the candidate has fixed, or can no longer do."""


def _always(rig: RigConfig) -> bool:
    return True


def _never(rig: RigConfig) -> bool:
    return False


@dataclass(frozen=True)
class Gate:
    """A group of tests under one marker."""

    title: str
    needs: tuple[str, ...] = ()
    """The gates that run before this one, and block it if they fail."""
    required: Callable[[RigConfig], bool] = _never
    """Whether a release of this rig needs a result from the gate. If not, its tests count only where they exist."""
    stage: Stage = Stage.OTHER
    baseline: Baseline = Baseline.FAILED
    proves_launch: bool = False
    """A failure means that the launch does not work. Nothing is then shown, even if the baseline fails too."""
    open_ended: bool = False
    """Its tests go on until they are decided, so such gates share the time that a deadline leaves."""
    fixed_seconds: Callable[[RigConfig], float | None] = lambda _: None
    """How long it runs, where the rig says so."""
    reads_replay: bool = False
    """Its tests read the rig's `replay` file, which is checked before production is stopped."""
    fits_budget: bool = False
    """In a release, its tests on the rig's own launch are sized to the downtime that is allowed."""
    decides: bool = False
    """Asking for it starts a release: every other gate runs, and the run ends with a verdict on deploying."""
    defaults: Callable[[RigConfig], RigConfig] = lambda rig: rig
    """Fills in the settings that differ when this gate is asked for. It leaves alone what the user has set."""

    def stage_on(self, rig: RigConfig) -> Stage:
        # A gate of a fixed length may take hours, so everything that could say "no" goes before it.
        return Stage.TIMED_SOAK if self.fixed_seconds(rig) else self.stage


def _release_defaults(rig: RigConfig) -> RigConfig:
    changes: dict[str, object] = {}
    if "shared_boots" not in rig.perf.model_fields_set:
        changes["perf"] = rig.perf.model_copy(update={"shared_boots": True})
    if "measure_rounding" not in rig.model_fields_set:
        changes["measure_rounding"] = True
    if not {"significant_only", "tolerance"} & rig.cost.model_fields_set:
        changes["cost"] = rig.cost.model_copy(update={"significant_only": True})
    if "other_launches" not in rig.diff.model_fields_set:
        changes["diff"] = rig.diff.model_copy(update={"other_launches": False})
    if not rig.quality.model_fields_set:
        changes["quality"] = rig.quality.model_copy(update={"optional": True})
    return rig.model_copy(update=changes)


STANDARD_GATES = {
    "gate_b": Gate("Build", required=_always, stage=Stage.LAUNCH, baseline=Baseline.NEVER),
    "gate_t": Gate("KV types", ("gate_b",), required=lambda rig: bool(rig.kv_types), stage=Stage.LAUNCH),
    "gate_r": Gate(
        "RPC composition", ("gate_t",), required=_always, stage=Stage.LAUNCH, proves_launch=True, fits_budget=True
    ),
    "gate_scenarios": Gate(
        "Each scenario once",
        ("gate_r",),
        required=_always,
        stage=Stage.REQUESTS,
        baseline=Baseline.ALL,
        fits_budget=True,
    ),
    "gate_api": Gate(
        "What clients send",
        ("gate_r",),
        required=_always,
        stage=Stage.REQUESTS,
        baseline=Baseline.ALL,
        reads_replay=True,
        fits_budget=True,
    ),
    "gate_diff": Gate(
        "Differences from the baseline",
        ("gate_r",),
        required=_always,
        stage=Stage.REQUESTS,
        baseline=Baseline.NEVER,
        reads_replay=True,
        fits_budget=True,
    ),
    "gate_router": Gate(
        "The router", ("gate_r",), required=lambda rig: bool(rig.router), stage=Stage.STATE, fits_budget=True
    ),
    "gate_g": Gate(
        "Recurrent state", ("gate_r",), required=_always, stage=Stage.STATE, baseline=Baseline.ALL, fits_budget=True
    ),
    "cell_a": Gate("Feature off against on", ("gate_g",)),
    "cell_b": Gate("Two slots at once", ("gate_g",)),
    "cell_c": Gate("Nothing is discarded", ("cell_a", "cell_b")),
    "cell_d": Gate("Multiturn", ("cell_a", "cell_b")),
    "cell_e": Gate("Matrix of switches", ("cell_c", "cell_d")),
    "cell_f": Gate("Sweep", ("gate_r",)),
    "gate_cost": Gate("Costs, counted", ("gate_r",), required=_always, stage=Stage.REQUESTS, fits_budget=True),
    "gate_perf": Gate("Speed", ("gate_r",), required=_always, stage=Stage.SPEED, open_ended=True, fits_budget=True),
    "gate_quality": Gate("Quality", ("gate_r",), required=_always, stage=Stage.TOOLS, fits_budget=True),
    "gate_modes": Gate("Launch modes", ("gate_r",), required=lambda rig: bool(rig.modes)),
    "gate_soak": Gate(
        "Soak",
        ("gate_r",),
        required=_always,
        stage=Stage.SOAK,
        open_ended=True,
        fixed_seconds=lambda rig: rig.soak.duration,
        fits_budget=True,
    ),
    "gate_promote": Gate("Promotion", ("gate_g",), stage=Stage.PROMOTION, fits_budget=True),
    "gate_release": Gate(
        "Against the baseline",
        required=_always,
        stage=Stage.BASELINE,
        baseline=Baseline.NEVER,
        decides=True,
        defaults=_release_defaults,
        fits_budget=True,
    ),
}

REQUIRED_IN_OLD_RECORDS = (
    "gate_b",
    "gate_r",
    "gate_scenarios",
    "gate_api",
    "gate_g",
    "gate_cost",
    "gate_perf",
    "gate_soak",
)
"""What a release needed in the runs of version 0.1.0, whose records do not say so themselves."""


def declared_by_user(gate: Gate, title: str | None, needs: tuple[str, ...] | None, required: bool | None) -> Gate:
    """The gate with the keys of its table in rigs.toml. None stands for a key that the table lacks."""
    if title is not None:
        gate = replace(gate, title=title)
    if needs is not None:
        gate = replace(gate, needs=needs)
    if required is not None:
        gate = replace(gate, required=_always if required else _never)
    return gate


def in_order(gates: Mapping[str, Gate]) -> list[str]:
    """The gates' names, each after those that it needs and otherwise as listed. Raises graphlib.CycleError."""
    sorter = graphlib.TopologicalSorter({name: gate.needs for name, gate in gates.items()})
    sorter.prepare()
    order: list[str] = []
    ready: set[str] = set()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        first = next(name for name in gates if name in ready)
        order.append(first)
        ready.remove(first)
        sorter.done(first)
    return order


def with_needs(gates: Mapping[str, Gate], names: Iterable[str]) -> set[str]:
    """The named gates, and all that they need directly or through others. `gates` must be in running order."""
    found = set(names)
    for name in reversed(list(gates)):
        if name in found:
            found.update(gates[name].needs)
    return found


def release_stages(gates: Mapping[str, Gate], rig: RigConfig) -> dict[str, int]:
    """Each gate's place in a release of this rig. Gates with the same number are mixed, to save boots."""
    stages: dict[str, int] = {}
    for name, gate in gates.items():
        stage = int(gate.stage_on(rig))
        # The deciding gate needs the others only to select them.
        if not gate.decides:
            for need in gate.needs:
                stage = max(stage, stages[need] + 1)
        stages[name] = stage
    return stages
