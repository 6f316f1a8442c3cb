"""Checks a result's metrics against its bars."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_rig.config.bars import Bar
from pytest_rig.core.outcomes import Cause, Finding, Metric
from pytest_rig.judge.results import MEASURES, Measure, Result


@dataclass(frozen=True)
class BarCheck:
    """One metric against one bar."""

    name: str
    metric: Metric
    bar: Bar

    @property
    def holds(self) -> bool:
        return self.bar.holds(self.metric.value)

    @property
    def distance(self) -> float:
        """How far the value lies from the bar's nearest limit."""
        limits = [limit for limit in (self.bar.lowest, self.bar.highest) if limit is not None]
        return min(abs(self.metric.value - limit) for limit in limits)

    def __str__(self) -> str:
        value = f"{self.metric.value:.4g} {self.metric.unit}".strip()
        return f"{self.name} is {value}; the bar is {self.bar}"


def kind_of(name: str) -> str:
    """A metric's name without its brackets: `recall[slot 0 early]` is a `recall`."""
    return name.partition("[")[0]


def covers(bar_name: str, metric_name: str) -> bool:
    """Whether a bar applies to a metric: it names either that metric or its kind."""
    return bar_name in (metric_name, kind_of(metric_name))


def rule(result: Result, own: Mapping[str, Bar], configured: Mapping[str, Bar]) -> tuple[list[BarCheck], list[Finding]]:
    """Each metric against its bar, and the result's findings with one more for each bar that is missed.

    The `configured` bars (of the rig and the cell) override the test's `own`, and those override the result's.
    """
    checks = []
    for name, metric in result.metrics.items():
        if bar := _bar_for(name, configured, own, result.bars):
            if name in result.informative:
                bar = bar.model_copy(update={"gating": False})
            checks.append(BarCheck(name, metric, bar))

    findings = list(result.findings)
    findings += [_missed(result, check) for check in checks if check.bar.gating and not check.holds]
    if findings:  # they explain why a metric may be missing
        return checks, findings

    # A configured bar may be meant for another test of its cell, so it need not find its metric here.
    for bar_name in result.bars:
        if not any(covers(bar_name, metric_name) for metric_name in result.metrics):
            findings.append(unmeasured(bar_name))
    return checks, findings


def _bar_for(metric_name: str, *tables: Mapping[str, Bar]) -> Bar | None:
    """The metric's bar in the first table that has one. Within a table, its full name goes before its kind."""
    for bars in tables:
        for key in (metric_name, kind_of(metric_name)):
            if key in bars:
                return bars[key]
    return None


def unmeasured(name: str, hint: str = "") -> Finding:
    """The finding for a bar whose metric nothing has measured."""
    return Finding(Cause.NOT_MEASURED, f"there is a bar on {name!r}, which was never measured{hint}", key=name)


def _missed(result: Result, check: BarCheck) -> Finding:
    """The finding for a missed bar. Its size is the distance to the bar, and its key by default the metric."""
    meaning = result.on_miss.get(check.name)
    if meaning is None:
        cause = MEASURES.get(kind_of(check.name), Measure()).cause
        return Finding(cause, str(check), "server", key=check.name, size=check.distance)
    key = meaning.key or check.name
    return dataclasses.replace(meaning, message=f"{check}; {meaning.message}", key=key, size=check.distance)
