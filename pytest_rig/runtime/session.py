"""A rig for the length of a run: taken on first need, booted launch after launch, and given back at the end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.llama.abilities import Abilities
from pytest_rig.plan.launch import Launch, Request
from pytest_rig.runtime import boot, watch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.diagnosis import lost_its_last_words
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.predict import Prediction, predict
from pytest_rig.runtime.preflight import Preflight, preflight, resolve_with_model
from pytest_rig.runtime.provenance import Provenance
from pytest_rig.runtime.release_run import ReleaseRun
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.shared_results import SharedResults
from pytest_rig.runtime.slots import erase_slots
from pytest_rig.runtime.stop import stop

# Another try may go better: memory and ports come and go.
_PASSING = (Cause.FLOOR_BREACHED, Cause.FLOOR_UNMEASURABLE, Cause.PORT_IN_USE, Cause.RIG_BUSY, Cause.HOST_LOST)
_SPARE_BOOTS = 2


@dataclasses.dataclass
class Hooks:
    before_boot: Callable[[Launch], object] = lambda _: None
    booted: Callable[[Server], object] = lambda _: None
    stopped: Callable[[Launch], object] = lambda _: None


class RigSession:
    def __init__(
        self,
        rig: RigConfig,
        folder: Path,
        expected: Sequence[Request] = (),
        *,
        origin: float | None = None,
        wait: float = 0,
        deadline: float | None = None,
        say: Callable[[str], None] = lambda _: None,
        compares_builds: bool = False,
    ) -> None:
        """`expected` are the launches that preflight checks. `deadline` is on the monotonic clock.

        `compares_builds`: a test will refuse a candidate that is the baseline, so preflight does.
        """
        self.config, self.hooks = rig, Hooks()
        self.hosts = Hosts(rig, folder, origin)
        self.lease = Lease(self.hosts, say)
        self.live: Deployment | None = None
        self.beside: list[Deployment] = []
        """Those that a speed comparison keeps alive with the live one. They end with it."""
        self.boots: list[Deployment] = []
        self.issued: set[str] = set()
        self.shared_results = SharedResults()
        self.release_run: ReleaseRun | None = None
        self.broken: RigFault | None = None
        """Why no test can run on this rig any more."""
        self._expected = [resolve_with_model(rig, request) for request in expected]
        self.provenance = Provenance(self.hosts, self._expected)
        self._wait, self._deadline, self._compares_builds = wait, deadline, compares_builds
        self._preflight: Preflight | None = None
        self._taken = False
        self._checked = {launch.key for launch in self._expected}
        self._booted: dict[str, Deployment] = {}
        self._unbootable: dict[str, RigFault] = {}
        self._predictions: dict[str, Prediction | None] = {}

    @property
    def is_serving(self) -> bool:
        return self.live is not None and not self.live.stopped

    @property
    def time_left(self) -> float:
        """Seconds until the deadline, less the grace that the agents get."""
        return math.inf if self._deadline is None else max(0.0, self._deadline - time.monotonic() - 3)

    @contextlib.contextmanager
    def _or_broken(self) -> Iterator[None]:
        if self.broken:
            raise self.broken
        try:
            yield
        except RigFault as fault:
            self.broken = RigFault(*(dataclasses.replace(finding, blameless=True) for finding in fault.findings))
            raise self.broken from None

    def inspect(self) -> Preflight:
        """The read-only preflight, once."""
        with self._or_broken():
            if self._preflight is None:
                self._preflight = preflight(self.hosts, self._expected, compares_builds=self._compares_builds).passed()
            return self._preflight

    def _inspect_too(self, launch: Launch) -> None:
        self.inspect()
        if launch.key not in self._checked:
            preflight(self.hosts, [launch]).passed()
            self._checked.add(launch.key)

    def abilities(self, launch: Launch) -> Abilities:
        if launch.server.attached:
            return Abilities("")
        self._inspect_too(launch)
        return self.hosts.programs.abilities(launch.server)

    def take(self) -> None:
        """Nothing is stopped for a run that could have been refused."""
        passed, alarm = self.inspect(), self.hosts.alarm.finding
        with self._or_broken():
            if alarm and alarm.cause is Cause.HOST_LOST:
                raise RigFault(alarm)
            if not self._taken:
                self.lease.take(passed, self._wait, self._deadline)
                self._taken = True

    def deploy(self, launch: Launch, test: TestContext, *, fresh: bool = False, beside: bool = False) -> Deployment:
        """The live launch with its slots cleared, if it is this one and healthy; else a new one, or one `beside` it."""
        self.take()
        test.launches.append(launch)
        live = self.live
        if live and not fresh and not live.stopped and live.launch.key == launch.key:
            test.use(live)
            watch.sync(live)
            if launch.server.attached or erase_slots(live):
                return live
        try:
            return self._boot(launch, test, fresh=fresh, beside=beside)
        except RigFault as fault:
            if self.live is live:  # nothing was started
                raise
            raise self._heard_out(fault, launch, test) from None

    def deploy_together(self, launches: Sequence[Launch], test: TestContext) -> list[Deployment]:
        """Boots them at the same time. They must have been seen to fit side by side."""
        self.stop_live(test)
        test.launches += launches
        deployments = [self._prepare(launch, test, fresh=True, beside=True) for launch in launches]
        side_by_side(lambda deployment: self._start_server(self._start_workers(deployment)), deployments)
        return [self._announce(deployment, test) for deployment in deployments]

    def _boot(self, launch: Launch, test: TestContext, *, fresh: bool, beside: bool = False) -> Deployment:
        deployment = self._start_workers(self._prepare(launch, test, fresh=fresh, beside=beside))
        return self._announce(self._start_server(deployment), test)

    def start_workers(self, launch: Launch, test: TestContext, *, fresh: bool, loads_model: bool = True) -> Deployment:
        """A launch up to the point where its model would load, for a tool in the server's place."""
        return self._start_workers(self._prepare(launch, test, fresh=fresh), loads_model=loads_model)

    def _prepare(self, launch: Launch, test: TestContext, *, fresh: bool, beside: bool = False) -> Deployment:
        self.take()
        if launch.key in self._unbootable:
            raise self._unbootable[launch.key]
        if not beside:
            self.stop_live(test)
        test.say(f"booting {launch}")
        self._inspect_too(launch)
        if self.lease.has_restored:
            self.lease.clear(self.hosts.devices.floors(launch))
        self.hooks.before_boot(launch)
        if not test.deployments:  # production's memory and the last test's launch are none of this test's
            self.hosts.sample()
            self.hosts.telemetry.forget()
        self.beside += [self.live] if self.live else []
        deployment = self.live = boot.prepare(self.lease, launch, len(self.boots) + 1, fresh=fresh)
        self.boots.append(deployment)
        test.use(deployment)
        return deployment

    def _start_workers(self, deployment: Deployment, *, loads_model: bool = True) -> Deployment:
        launch = deployment.launch
        with self._booting(deployment):
            deployment.inputs = self.provenance.inputs_of(launch)
            if changed := self.provenance.changed_inputs(launch):
                raise RigFault(*changed)
            boot.start_workers(deployment)
            if loads_model and self.config.predict and not launch.server.attached:
                self._refuse_if_too_large(deployment)
        return deployment

    def _start_server(self, deployment: Deployment) -> Deployment:
        with self._booting(deployment):
            boot.start_server(deployment)
            self.provenance.note(deployment)
            if not deployment.launch.server.attached:
                erase_slots(deployment, first=deployment.slots - 1)
        return deployment

    def _announce(self, deployment: Deployment, test: TestContext) -> Deployment:
        with self._booting(deployment):
            self.hooks.booted(Server(deployment, deployment.launch, test, self.issued))
        self._booted[deployment.launch.key] = deployment
        return deployment

    @contextlib.contextmanager
    def _booting(self, deployment: Deployment) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except BaseException as error:
            stop(deployment)
            passing = (*_PASSING, *[Cause.OUT_OF_MEMORY] * bool(self.beside))
            if isinstance(error, RigFault) and error.finding.cause not in passing:
                self._unbootable[deployment.launch.key] = error
                deployment.fault = None  # a test may expect a refusal; it may not swallow a breach
            raise
        finally:
            deployment.seconds += time.monotonic() - start

    def _refuse_if_too_large(self, deployment: Deployment) -> None:
        launch = deployment.launch
        try:
            if launch.key not in self._predictions:
                self._predictions[launch.key] = predict(self.hosts, launch, deployment.endpoints)
        except RigFault as fault:
            watch.sync(deployment)
            deployment.notes.append(f"memory use could not be predicted: {fault.finding.message}")
        watch.check(deployment)
        if prediction := self._predictions.get(launch.key):
            refusals, warnings = prediction.against(deployment.free_at_start, self.hosts.devices.floors(launch))
            deployment.notes += [*(f"predicted memory leaves out {what}" for what in prediction.left_out), *warnings]
            if refusals:
                raise RigFault(*refusals)

    def _heard_out(self, fault: RigFault, launch: Launch, test: TestContext) -> RigFault:
        """Boots again only to learn the cause of a failure. One that then boots has still failed."""
        for _ in range(_SPARE_BOOTS):
            server = self.live.server if self.live else None
            if fault.finding.cause is not Cause.SERVER_DIED or not lost_its_last_words(server):
                break
            del self._unbootable[launch.key]
            try:
                self._boot(launch, test, fresh=True)
            except RigFault as again:
                fault = again
            else:
                self.stop_live()
                self._unbootable[launch.key] = fault
                break
        return fault

    def any_boot(self, launch: Launch, test: TestContext) -> Deployment:
        """For what a boot has shown, and not for requests: one that has ended well will do."""
        earlier = self._booted.get(launch.key)
        if earlier is None or earlier.fault or not earlier.stopped:
            return self.deploy(launch, test)
        test.launches.append(launch)
        test.use(earlier)
        return earlier

    def expect_the_fault(self) -> None:
        """For a search, to which a launch that does not fit is a result: the last boot's end is not held against it."""
        for deployment in self._alive:
            stop(deployment)
            deployment.fault = self.hosts.alarm.breach = None

    @property
    def _alive(self) -> list[Deployment]:
        return [*self.beside, self.live] if self.live else []

    def look_after_live(self, test: TestContext) -> None:
        """What has happened to the live launch unnoticed becomes this test's to report, whether it used it or not."""
        for deployment in (each for each in self._alive if not each.stopped):
            self.hosts.sample()
            try:
                watch.sync(deployment)
            except RigFault:
                test.use(deployment)

    def stop_live(self, test: TestContext | None = None) -> None:
        try:
            if test:
                self.look_after_live(test)
        finally:
            ended, self.live, self.beside = self._alive, None, []
            side_by_side(functools.partial(stop, politely=True), [each for each in ended if not each.stopped])
            self.hosts.forget_breach()
        for deployment in ended:
            self.hooks.stopped(deployment.launch)

    def release(self) -> None:
        """Safe to call twice. If it is cut short, the agents finish the job."""
        with contextlib.closing(self.hosts):
            try:
                self.stop_live()
            except Exception:  # a hook's
                self.lease.release()
                raise
            self.lease.release()
