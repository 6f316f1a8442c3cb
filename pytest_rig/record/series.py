"""A run's metrics, each under a key that says which values of other runs it may be compared with.

The key has the rig, test, cell and metric, the model's name and sampled digest, a digest of the launch, and the
scenario's title. So a changed flag starts a new series, while a new driver shows as a step. Failed tests count; errors,
interrupted tests and passes that were carried over do not.
"""

from __future__ import annotations

import ntpath
from collections.abc import Iterator
from typing import NamedTuple

from pytest_rig.core.outcomes import Verdict
from pytest_rig.judge.bars import kind_of
from pytest_rig.plan.launch import fingerprint
from pytest_rig.record.model import BootRecord, RunRecord, TestRecord

SPEED_RATIO = "speed_ratio"
HEADLINES = ("prefill_rate", "decode_rate", "decode_per_slot", "ttft", SPEED_RATIO, "perplexity", "kld")
"""The kinds of metric that are shown unless the user asks for others."""

# An error or an interruption says nothing about the build.
_MEASURED = (Verdict.PASS, Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE)


def metric_kind(name: str) -> str:
    """A recorded metric's name without its label or repeat number: `ttft[512]` and `ttft#2` both give `ttft`."""
    return kind_of(name).partition("#")[0]


class SeriesKey(NamedTuple):
    """Equal for two values that differ at most in the binaries that gave them. The fields are the history's columns."""

    rig: str
    test: str
    metric: str
    cell: str
    model: str
    """The file's name and a digest of its content."""
    launch: str
    """A digest of every process's host, devices, arguments and environment."""
    work: str
    """The title of the scenario, which holds its size."""

    @property
    def is_headline(self) -> bool:
        return metric_kind(self.metric) in HEADLINES

    @property
    def short_test(self) -> str:
        """The test's name, without its file and its rig."""
        without_rig = self.test.replace(f"[rig={self.rig}]", "").replace(f"rig={self.rig}-", "")
        return without_rig.rpartition("::")[2]


class Value(NamedTuple):
    value: float
    unit: str
    build: str


def numbered_boots(record: RunRecord, test: TestRecord) -> list[tuple[int, BootRecord]]:
    """The boots of this run that the test used, each with its number. A killed run's record may lack some."""
    rig = record.rigs.get(test.rig)
    if rig is None:
        return []
    return [(number, rig.launches[number - 1]) for number in test.boots if 0 < number <= len(rig.launches)]


def values_in(record: RunRecord) -> Iterator[tuple[SeriesKey, Value]]:
    """Every value that this run measured, with its key. A pass that was carried over belongs to the earlier run."""
    for test in record.tests:
        if test.verdict in _MEASURED and not test.carried_from:
            yield from _values_of_test(record, test)


def _values_of_test(record: RunRecord, test: TestRecord) -> Iterator[tuple[SeriesKey, Value]]:
    boots = [boot for _, boot in numbered_boots(record, test)]
    cell = test.cell or "+".join(sorted({launch.cell for launch in test.launches if launch.cell}))
    model = "+".join(sorted({_model_name(boot) for boot in boots if boot.model}))
    shapes = sorted({(launch.variant, launch.shape) for launch in test.launches})
    launch_digest = fingerprint(shapes)[:8]
    build = _build_under_test(boots)
    step_titles = _step_titles(test)
    for name, metric in test.metrics.items():
        if metric.value is not None:
            work = step_titles.get((metric_kind(name), metric.value, metric.unit), "")
            key = SeriesKey(test.rig, test.id, name, cell, model, launch_digest, work)
            yield key, Value(metric.value, metric.unit, build)


def _model_name(boot: BootRecord) -> str:
    """The name of the model's file, with the start of its digest."""
    name = ntpath.basename(str(boot.model.get("path")))  # ntpath splits at both kinds of slash
    digest = str(boot.model.get("sampled_sha256"))
    return f"{name}@{digest[:8]}"


def _build_under_test(boots: list[BootRecord]) -> str:
    """The candidate's build, or that of the first variant if the candidate did not run. Empty if none is known."""
    builds = {boot.variant: boot.build for boot in boots if boot.build}
    return builds.get("candidate") or next(iter(builds.values()), "")


def _step_titles(test: TestRecord) -> dict[tuple[str, float | None, str], str]:
    """The title of the first step that measured each (kind, value, unit).

    Names cannot serve for this, since the test lists its steps' metrics with labels and numbers added.
    """
    titles: dict[tuple[str, float | None, str], str] = {}
    for step in test.steps:
        for name, metric in step.metrics.items():
            titles.setdefault((kind_of(name), metric.value, metric.unit), step.title)
    return titles
