"""A run's metrics, each under the key that says what it may be compared with."""

from __future__ import annotations

import ntpath
from collections.abc import Iterator
from typing import NamedTuple

from pytest_rig.core.outcomes import Verdict
from pytest_rig.judge.bars import kind_of
from pytest_rig.plan.launch import fingerprint
from pytest_rig.record.model import RunRecord, TestRecord

HEADLINES = ("prefill_rate", "decode_rate", "decode_per_slot", "ttft", "speed_ratio", "perplexity", "kld")

# An error or an interruption says nothing about the build.
_MEASURED = (Verdict.PASS, Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE)


class Key(NamedTuple):
    """Equal for two values that differ at most in the binaries that gave them."""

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
        return kind_of(self.metric).partition("#")[0] in HEADLINES

    @property
    def short_test(self) -> str:
        return self.test.replace(f"[rig={self.rig}]", "").replace(f"rig={self.rig}-", "").rpartition("::")[2]


class Value(NamedTuple):
    value: float
    unit: str
    build: str


def values_in(record: RunRecord) -> Iterator[tuple[Key, Value]]:
    """A pass that was carried over belongs to the run that measured it."""
    for test in (test for test in record.tests if test.verdict in _MEASURED and not test.carried_from):
        known = record.rigs[test.rig].launches if test.rig in record.rigs else []
        boots = [known[number - 1] for number in test.boots if 0 < number <= len(known)]
        models = {
            f"{ntpath.basename(str(boot.model.get('path')))}@{str(boot.model.get('sampled_sha256'))[:8]}"
            for boot in boots
            if boot.model
        }
        cell = test.cell or "+".join(sorted({launch.cell for launch in test.launches if launch.cell}))
        launch = fingerprint(sorted({(launch.variant, launch.shape) for launch in test.launches}))[:8]
        builds = {boot.variant: boot.build for boot in boots if boot.build}
        build = builds.get("candidate") or next(iter(builds.values()), "")
        for name, metric in test.metrics.items():
            if metric.value is not None:
                key = Key(test.rig, test.id, name, cell, "+".join(sorted(models)), launch, _work(test, name))
                yield key, Value(metric.value, metric.unit, build)


def _work(test: TestRecord, name: str) -> str:
    kind, metric = kind_of(name).partition("#")[0], test.metrics[name]
    steps = (s for s in test.steps if any(kind_of(own) == kind and m == metric for own, m in s.metrics.items()))
    return next((step.title for step in steps), "")
