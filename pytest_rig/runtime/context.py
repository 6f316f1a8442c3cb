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
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.deployment import Deployment


class TestContext:
    """What a check needs to know of the test that runs it, and where it leaves its results."""

    __test__ = False

    def __init__(
        self, name: str, seed: int, folder: Path, origin: float, report: Callable[[str], None] = lambda _: None
    ) -> None:
        """`origin` is the start of the run on the monotonic clock. `report` shows the user what the test is doing."""
        self.name = name
        self.seed = seed
        self.folder = folder
        self.origin = origin
        self.say = report
        self.gates: frozenset[str] = frozenset()
        self.time_share = 1.0
        """The share of the time until the deadline that this test may take. Later tests need the rest."""
        self.allowance = Allowance()
        """The work that the test may ask of each boot."""
        self.results: list[Result] = []
        self.notes: list[str] = []
        self.deployments: dict[Deployment, dict[str, int]] = {}
        """Those that the test has used, with the size of each log when it began to."""
        self._left: set[Deployment] = set()
        """Those that went on to serve others in good health. What becomes of them is not this test's doing."""
        self.repeats: list[TestContext] = []
        """The same test's runs on the baseline."""
        self.launches: list[Launch] = []
        self.exchanges: collections.deque[Exchange] = collections.deque(maxlen=50)
        """The last requests of the official clients."""
        self.tokens = 0
        """How many the test has had generated."""
        self.shared_seconds = 0.0
        """Its part in a release's shared boots, less the time that it has waited for them."""
        self.used_production = False
        self.can_be_carried = True
        """False once the test has looked at something that `--rig-resume` does not watch."""
        self.draws: collections.Counter[str] = collections.Counter()
        """How many generators `random` has given out, by purpose."""
        self._progress = Appender(folder / "progress.jsonl")

    def random(self, purpose: str) -> random.Random:
        """A new generator. Its numbers depend on the run's seed and on this test, and not on other tests."""
        self.draws[purpose] += 1
        return random.Random(f"{self.seed}/{self.name}/{purpose}/{self.draws[purpose]}")

    def add(self, result: Result) -> None:
        """Puts a result on the test's record, once."""
        if not any(result is known for known in self.results):
            self.results.append(result)

    def use(self, deployment: Deployment) -> None:
        """Notes that the test uses a deployment. What that logs from now on belongs to the test."""
        self.deployments.setdefault(deployment, {name: log.size for name, log in deployment.logs.items()})
        self._left.discard(deployment)

    def leave_all(self) -> None:
        """Notes that the test is done with its deployments for now. A later fault of one is not the test's."""
        self._left.update(deployment for deployment in self.deployments if not deployment.fault)

    def share_boots_of(self, other: TestContext) -> None:
        """Notes that this test rests on another's boots too."""
        for deployment, log_sizes in other.deployments.items():
            self.deployments.setdefault(deployment, log_sizes)
            if deployment in other._left:
                self._left.add(deployment)
            else:
                self._left.discard(deployment)
        known = {launch.key for launch in self.launches}
        self.launches += [launch for launch in other.launches if launch.key not in known]

    def begin_again(self) -> None:
        """Forgets a trial run of the test's function, so that the real one gets the same random numbers."""
        self.results.clear()
        self.notes.clear()
        self.draws.clear()

    @property
    def faults(self) -> list[Finding]:
        """What ended the deployments that it used."""
        found: list[Finding] = []
        for deployment in self.deployments:
            if deployment.fault and deployment not in self._left:
                found += deployment.fault.findings
        return found

    def progress(self, kind: str, **facts: object) -> None:
        """Writes a line to progress.jsonl at once, so that a run that is killed still shows how far it came."""
        self._progress.write(json.dumps({"t": round(time.monotonic() - self.origin, 3), "kind": kind, **facts}) + "\n")
