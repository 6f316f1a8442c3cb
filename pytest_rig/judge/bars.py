"""Holds a result's metrics against its bars."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_rig.config.bars import Bar
from pytest_rig.core.outcomes import Cause, Finding, Metric
from pytest_rig.judge.results import MEASURES, Measure, Result


@dataclass(frozen=True)
class Ruling:
    """One metric against one bar."""

    name: str
    metric: Metric
    bar: Bar

    @property
    def holds(self) -> bool:
        return self.bar.holds(self.metric.value)

    @property
    def miss(self) -> float:
        """How far the value lies from the nearest limit."""
        return min(abs(self.metric.value - each) for each in (self.bar.lowest, self.bar.highest) if each is not None)

    def __str__(self) -> str:
        return f"{self.name} is {f'{self.metric.value:.4g} {self.metric.unit}'.strip()}; the bar is {self.bar}"


def kind_of(name: str) -> str:
    """`recall[slot 0 early]` is a `recall`."""
    return name.partition("[")[0]


def covers(bar_name: str, metric_name: str) -> bool:
    return bar_name in (metric_name, kind_of(metric_name))


def rule(result: Result, own: Mapping[str, Bar], configured: Mapping[str, Bar]) -> tuple[list[Ruling], list[Finding]]:
    """The configured bars (rig and cell) override the test's `own`, and those the scenario's.

    A configured bar may be meant for another test of its cell, so only the others must find their metric here.
    """
    rulings, findings = [], list(result.findings)
    for name, metric in result.metrics.items():
        layers = (bars.get(key) for bars in (configured, own, result.bars) for key in (name, kind_of(name)))
        if bar := next(filter(None, layers), None):
            rulings.append(Ruling(name, metric, bar))
    findings += [_miss(result, ruling) for ruling in rulings if ruling.bar.gating and not ruling.holds]
    if not findings:  # else the finding is why it was not measured
        findings += [unmeasured(name) for name in result.bars if not any(covers(name, m) for m in result.metrics)]
    return rulings, findings


def unmeasured(name: str, hint: str = "") -> Finding:
    return Finding(Cause.NOT_MEASURED, f"there is a bar on {name!r}, which was never measured{hint}")


def _miss(result: Result, ruling: Ruling) -> Finding:
    if meaning := result.on_miss.get(ruling.name):
        return dataclasses.replace(meaning, message=f"{ruling}; {meaning.message}")
    return Finding(MEASURES.get(kind_of(ruling.name), Measure()).cause, str(ruling), "server")
