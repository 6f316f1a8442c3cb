"""What one test on one rig gathers while it runs."""

from __future__ import annotations

import collections
import json
import random
import time
from collections.abc import Callable
from pathlib import Path

from pytest_rig.core.outcomes import Finding
from pytest_rig.hosts.log import Appender
from pytest_rig.judge.results import Result
from pytest_rig.llama.exchange import Exchange
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.deployment import Deployment


class TestContext:
    __test__ = False

    def __init__(
        self, name: str, seed: int, folder: Path, origin: float, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self.name, self.seed, self.folder, self.origin = name, seed, folder, origin
        self.results: list[Result] = []
        self.notes: list[str] = []
        self.deployments: dict[Deployment, dict[str, int]] = {}
        """Those that the test used, with the size of each log when it began to."""
        self.launches: list[Launch] = []
        self.exchanges: collections.deque[Exchange] = collections.deque(maxlen=50)
        """The last requests of the official clients."""
        self.tokens = 0
        self.gates: frozenset[str] = frozenset()
        self.time_share = 1.0
        """The share of the time until the deadline that this test may take. Later tests need the rest."""
        self.used_production = False
        self.shared: list[Finding] = []
        """Those of its findings that the baseline has too."""
        self.can_be_carried = True
        """False once the test has looked at something that `--rig-resume` does not watch."""
        self.say = report
        """Shows what the test is doing right now."""
        self.draws: collections.Counter[str] = collections.Counter()
        self._progress = Appender(folder / "progress.jsonl")

    def random(self, purpose: str) -> random.Random:
        """Depends on the run's seed and the test, and not on what ran before."""
        self.draws[purpose] += 1
        return random.Random(f"{self.seed}/{self.name}/{purpose}/{self.draws[purpose]}")

    def add(self, result: Result) -> None:
        if not any(result is known for known in self.results):
            self.results.append(result)

    def use(self, deployment: Deployment) -> None:
        self.deployments.setdefault(deployment, {name: log.size for name, log in deployment.logs.items()})

    @property
    def pre_existing(self) -> bool:
        return bool(self.shared)

    @property
    def faults(self) -> list[Finding]:
        """What ended the deployments that it used."""
        return [finding for each in self.deployments if each.fault for finding in each.fault.findings]

    def progress(self, kind: str, **facts: object) -> None:
        """Reaches the disk at once, so that a run that is killed still shows how far it came."""
        self._progress.write(json.dumps({"t": round(time.monotonic() - self.origin, 3), "kind": kind, **facts}) + "\n")
