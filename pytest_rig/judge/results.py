"""What a scenario or a check found, and the kinds of metric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.config.bars import Bar
from pytest_rig.core.outcomes import Cause, Finding, Metric
from pytest_rig.core.reproduction import Reproduction
from pytest_rig.plan.launch import Launch


@dataclass(frozen=True)
class Measure:
    """A kind of metric: its unit, and the cause that a missed bar on it has."""

    unit: str = ""
    cause: Cause = Cause.BAR_MISSED


TELEMETRY_UNITS = {
    "least_free_mib": "MiB",
    "peak_used_mib": "MiB",
    "host_growth_mib": "MiB",
    "swap_growth_mib": "MiB",
    "rss_mib": "MiB",
    "pinned_mib": "MiB",
    "swapped_mib": "MiB",
    "utilisation": "%",
    "power": "W",
    "energy_per_token": "J",
    "temperature": "°C",
    "throttled_samples": "",
    "xid_events": "",
    "foreign_gpu_processes": "",
}

MEASURES = {name: Measure(unit) for name, unit in TELEMETRY_UNITS.items()}
"""Every name that a bar can be set on. Scenarios add theirs with `measures`."""


def measures(**kinds: Measure) -> None:
    """Declares kinds of metric, by name."""
    MEASURES.update(kinds)


@dataclass
class Result:
    """What a scenario or a check found. `judge` turns it into a verdict."""

    title: str
    metrics: dict[str, Metric] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    """Preconditions that did not hold, and faults that need no bar."""
    bars: dict[str, Bar] = field(default_factory=dict)
    """The scenario's own; a test's or a cell's bar of the same name replaces one."""
    informative: set[str] = field(default_factory=set)
    """The metrics on which a missed bar does not fail, as it is known not to mean harm here."""
    on_miss: dict[str, Finding] = field(default_factory=dict, repr=False)
    """What a missed bar on a metric would mean, where the scenario knows better than the metric's kind."""
    notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """How the candidate differs from the baseline without being worse. A release lists them."""
    texts: dict[str, str] = field(default_factory=dict, repr=False)
    """Transcripts, diffs and the like, by title."""
    tables: dict[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict, repr=False)
    label: str = ""
    """Tells this result's metrics from those of others in the same test."""
    parts: list[Result] = field(default_factory=list, repr=False)
    """Results that are judged whenever this one is."""
    launch: Launch | None = field(default=None, repr=False)
    seconds: float = field(default=0.0, repr=False)
    """How long its scenario took."""
    baseline_findings: list[Finding] = field(default_factory=list, repr=False)
    """Of a comparison: the faults that the baseline showed by itself. In a release, they excuse the candidate's."""

    def measure(self, name: str, value: float | None, unit: str | None = None, *, of: object = None) -> None:
        """Records a metric, as `name[of]` if `of` is given. A value of None leaves none, and so meets no bar."""
        if value is None:
            return
        if unit is None:
            unit = MEASURES.get(name, Measure()).unit
        if of is not None:
            name = f"{name}[{of}]"
        self.metrics[name] = Metric(float(value), unit)

    def find(
        self,
        cause: Cause | None,
        message: str,
        process: str | None = "server",
        lines: Sequence[str] = (),
        *,
        key: str | None = None,
        size: float = 1.0,
        cut_short: bool = False,
        reproduction: Reproduction | None = None,
    ) -> None:
        """Adds a finding. With no cause, the result is inconclusive. `Finding` explains the keywords."""
        if cause is None:
            process = None
        finding = Finding(
            cause, message, process, tuple(lines), key=key, size=size, cut_short=cut_short, reproduction=reproduction
        )
        self.findings.append(finding)

    def __getitem__(self, name: str) -> float:
        return self.metrics[name].value
