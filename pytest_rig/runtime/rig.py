"""A test's view of its rig."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Unpack
from urllib.parse import urlsplit

from pytest_rig.agent.health import port_of
from pytest_rig.config.layers import Sizes
from pytest_rig.config.rig import CANDIDATE, RigConfig, ServerProcess
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.hosts.ssh import Forward
from pytest_rig.hosts.telemetry import Window
from pytest_rig.judge.judge import Judge
from pytest_rig.plan.launch import Launch, LaunchOptions, Request, has_variant, resolve
from pytest_rig.plan.requirements import NOT_OURS, why_rig_cannot_run
from pytest_rig.runtime.boot import attach
from pytest_rig.runtime.collecting import Collected, collect_alone
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.preflight import resolve_with_model
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigNeeded, RigSession
from pytest_rig.runtime.shared_boots import SharedBoots
from pytest_rig.runtime.visits import RepeatedComparison


class Rig:
    """The `rig` fixture: plans and boots launches on behalf of one test."""

    def __init__(
        self, session: RigSession, test: TestContext, cell: str | None = None, config: RigConfig | None = None
    ) -> None:
        """`config` is the session's, unless the test runs on a stand-in."""
        self.session = session
        self.test = test
        self.config = config or session.config
        self.judge = Judge(self.config.bars_of(cell if cell in self.config.cells else None), self.test.add)
        self.shared_boots: SharedBoots | None = None
        """In a release, the boots from which comparisons collect ahead of their tests."""
        self.cell = cell
        """Of the test's `launch` marker; `launch()` uses it unless told another."""
        self.as_candidate = CANDIDATE
        """The variant that boots where a test asks for the candidate."""

    def __repr__(self) -> str:
        return f"<rig {self.name}>"

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def sizes(self) -> Sizes:
        return self.config.sizes_of(self.cell)

    @property
    def time_allowed(self) -> float:
        """Seconds that a check may take from now on, if it can use any amount. Infinite without a deadline."""
        return self.session.time_left * self.test.time_share

    def has_variant(self, name: str) -> bool:
        return has_variant(self.config, name)

    def plan(self, variant: str | None = None, cell: str | None = None, **overrides: Unpack[LaunchOptions]) -> Launch:
        """The launch of a variant in a cell, with these changes. Nothing is booted."""
        return self.resolve(Request.of(variant, cell or self.cell, **overrides))

    def resolve(self, request: Request) -> Launch:
        """The launch for a request. Raises NotApplicable if the rig lacks its variant or its cell."""
        if request.variant == CANDIDATE:
            request = dataclasses.replace(request, variant=self.as_candidate)
        if reason := why_rig_cannot_run(self.config, request):
            raise NotApplicable(reason)
        return resolve_with_model(self.config, request)

    def serve(self, launch: Launch, *, fresh: bool = False, beside: bool = False) -> Server:
        """Makes this the live launch, and leaves it running for whoever wants it next. `beside` spares the last."""
        deployment = self.session.deploy(launch, self.test, fresh=fresh, beside=beside)
        return Server(deployment, launch, self.test, self.session.issued)

    def collect(self, comparisons: Sequence[RepeatedComparison[Any]], old: Launch, new: Launch) -> list[Collected]:
        """Each comparison's data from both sides: that of the shared boots if it is there, else from boots now."""
        if shared := self.shared_boots:
            if self.test in shared:
                return shared.take(self.test)
            if self.session.is_planning and shared.enter(self.test, comparisons, old, new):
                raise RigNeeded
        return collect_alone(self.session, self.test, comparisons, old, new)

    def serve_together(self, launches: Sequence[Launch]) -> list[Server]:
        """Boots the launches at the same time. They must have been seen to fit side by side."""
        deployments = self.session.deploy_together(launches, self.test)
        return [Server(each, each.launch, self.test, self.session.issued) for each in deployments]

    @contextlib.contextmanager
    def launch(
        self,
        variant: str | None = None,
        cell: str | None = None,
        *,
        fresh: bool = True,
        **overrides: Unpack[LaunchOptions],
    ) -> Iterator[Server]:
        """Stops the live launch, boots this one and stops it again. With `fresh=False` it is reused and left up."""
        if fresh and self.config.server.attached:
            raise NotApplicable(NOT_OURS)
        server = self.serve(self.plan(variant, cell, **overrides), fresh=fresh)
        try:
            yield server
        finally:
            if fresh and self.session.live is server.deployment:
                self.session.stop_live(self.test)

    @contextlib.contextmanager
    def workers_only(self, launch: Launch, *, loads_model: bool = True) -> Iterator[Deployment]:
        """Starts a launch's workers without its server, for one of llama.cpp's other tools to use."""
        self.test.launches.append(launch)
        deployment = self.session.start_workers(launch, self.test, fresh=True, loads_model=loads_model)
        try:
            yield deployment
        finally:
            self.session.stop_live(self.test)

    @contextlib.contextmanager
    def production(self) -> Iterator[Server]:
        """Stops our processes, restores production and attaches to it. The rig stays locked."""
        production = self.config.production
        if production is None:
            raise NotApplicable(f"rig {self.name} has no [production]")
        self.test.can_be_carried = False
        self.test.used_production = True
        self.session.take()
        self.session.stop_live(self.test)
        if not self.session.lease.production["was_up"]:
            raise NotApplicable("production was down before the run, and is left down")
        self.session.lease.restore()

        url = urlsplit(production.url) if production.url else urlsplit(production.health)._replace(query="")
        url = url._replace(path=url.path.removesuffix("/health"))
        host = None
        with contextlib.ExitStack() as stack:
            # On another host, production may listen on loopback alone, so it is reached through ssh.
            if ssh := self.session.hosts.links[production.host].ssh:
                forward = Forward(ssh, str(url.hostname), port_of(url.geturl()), self.config.timeouts.link)
                stack.callback(forward.close)
                credentials, at, host = url.netloc.rpartition("@")
                url = url._replace(netloc=f"{credentials}{at}127.0.0.1:{forward.port}")
            server = ServerProcess(url=url.geturl(), api_key=production.api_key)
            attached = self.config.model_copy(update={"server": server, "workers": (), "bars": production.bars})
            launch = resolve(attached, Request())
            yield Server(attach(self.session.hosts, launch, host), launch, self.test, self.session.issued)


@dataclasses.dataclass
class SafetyFloor:
    """Memory as the floor sees it, in MiB by device: `host`, `gpu0`, `host@spark2`."""

    session: RigSession
    window: Window

    def _latest(self, key: str) -> dict[str, float]:
        """One value of each device's reading, taken now."""
        self.session.hosts.sample()
        return {name: reading[key] / MIB for name, reading in self.session.hosts.telemetry.latest.items()}

    @property
    def floors(self) -> dict[str, float]:
        return self._latest("floor")

    @property
    def free(self) -> dict[str, float]:
        return self._latest("free")

    @property
    def least_free(self) -> dict[str, float]:
        """The least free memory since this test began."""
        self.session.hosts.sample()
        return {name: min(value for _, value in trace.points) for name, trace in self.window.traces.items()}
