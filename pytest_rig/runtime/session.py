"""A rig for the length of a run: taken on first need, booted launch after launch, and given back at the end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import OUT_OF_TIME, Cause, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.llama.abilities import Abilities
from pytest_rig.plan.commands import fixed_port
from pytest_rig.plan.launch import Launch, Request
from pytest_rig.runtime import boot, watch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.diagnosis import lost_its_last_words
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.predict import Prediction, predict
from pytest_rig.runtime.preflight import Preflight, preflight, resolve_with_model
from pytest_rig.runtime.provenance import Provenance
from pytest_rig.runtime.repeatable import BaselineRun, RepeatableTest
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.shared_results import SharedResults
from pytest_rig.runtime.slots import erase_slots
from pytest_rig.runtime.stop import stop

# After these, another boot of the same launch may go better: memory and ports come and go.
_TEMPORARY = (Cause.FLOOR_BREACHED, Cause.FLOOR_UNMEASURABLE, Cause.PORT_IN_USE, Cause.RIG_BUSY, Cause.HOST_LOST)
_SPARE_BOOTS = 2
_SECONDS_FOR_THE_AGENTS = 3

_Started = TypeVar("_Started")


class RigNeeded(BaseException):
    """Ends a test's trial run where it first asks for the rig. No `except Exception` in the test may swallow it."""


@dataclasses.dataclass
class Hooks:
    """What the session calls around each boot. The plugin connects them to pytest's hooks."""

    before_boot: Callable[[Launch], object] = lambda _: None
    booted: Callable[[Server], object] = lambda _: None
    stopped: Callable[[Launch], object] = lambda _: None


class RigSession:
    """Owns a rig's connections, its lease and the launch that is running. Tests reach it through `Rig`."""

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
        self.config = rig
        self.hooks = Hooks()
        self.hosts = Hosts(rig, folder, origin)
        self.lease = Lease(self.hosts, say)
        self.live: Deployment | None = None
        """The launch that was booted last, until it is stopped on purpose."""
        self.beside: list[Deployment] = []
        """Those that a speed comparison keeps alive with the live one. They end with it."""
        self.boots: list[Deployment] = []
        self.issued: set[str] = set()
        """The marker words that checks have used so far, so that none is used twice."""
        self.shared_results = SharedResults()
        self.left_for_baseline: list[RepeatableTest] = []
        """Tests that the candidate has passed or skipped, and that the baseline is to be given later."""
        self.run_ahead: dict[str, BaselineRun] = {}
        """By name: tests that the baseline has been given before they asked, as it was up anyway."""
        self.is_planning = False
        self.broken: RigFault | None = None
        """Why no test can run on this rig any more."""
        self._expected = [resolve_with_model(rig, request) for request in expected]
        self.provenance = Provenance(self.hosts, self._expected)
        self._wait = wait
        self._deadline = deadline
        self._compares_builds = compares_builds
        self._preflight: Preflight | None = None
        self._is_held = False
        self._is_taken = False
        # The rest goes by each launch's key.
        self._checked = {launch.key for launch in self._expected}
        self._booted: dict[str, Deployment] = {}
        self._unbootable: dict[str, RigFault] = {}
        self._predictions: dict[str, Prediction | None] = {}

    @property
    def is_serving(self) -> bool:
        return self.live is not None and not self.live.stopped

    def is_running(self, launch: Launch) -> bool:
        """Whether this launch is the live one, and has not been stopped."""
        return self.live is not None and not self.live.stopped and self.live.launch.key == launch.key

    @property
    def time_left(self) -> float:
        """Seconds until the deadline, less the grace that the agents get."""
        if self._deadline is None:
            return math.inf
        return max(0.0, self._deadline - time.monotonic() - _SECONDS_FOR_THE_AGENTS)

    @contextlib.contextmanager
    def or_broken(self) -> Iterator[None]:
        """Around a step that the whole run needs. Its fault is the rig's, and is raised again for each later test."""
        if self.broken:
            raise self.broken
        try:
            yield
        except RigFault as fault:
            self.broken = RigFault(*(dataclasses.replace(finding, blameless=True) for finding in fault.findings))
            raise self.broken from None

    def inspect(self) -> Preflight:
        """Runs the preflight, which changes nothing on any host, if it has not run yet."""
        with self.or_broken():
            if self._preflight is None:
                self._preflight = preflight(self.hosts, self._expected, compares_builds=self._compares_builds).passed()
            return self._preflight

    def _preflight_launch(self, launch: Launch) -> None:
        """Runs the preflight for this launch, unless it has passed. Its fault does not mark the rig as broken."""
        self.inspect()
        if launch.key not in self._checked:
            preflight(self.hosts, [launch]).passed()
            self._checked.add(launch.key)

    def abilities(self, launch: Launch) -> Abilities:
        """The flags that the launch's server takes. Nothing is known of an attached one."""
        if launch.server.attached:
            return Abilities("")
        self._preflight_launch(launch)
        return self.hosts.programs.abilities(launch.server)

    @contextlib.contextmanager
    def only_planning(self) -> Iterator[None]:
        """In this block, whatever asks for the rig raises RigNeeded."""
        self.is_planning = True
        try:
            yield
        finally:
            self.is_planning = False

    def lock(self) -> None:
        """Locks the rig, if that is not done yet, and leaves production up. The preflight must pass first."""
        if self.is_planning:
            raise RigNeeded
        passed = self.inspect()
        alarm = self.hosts.alarm.finding
        with self.or_broken():
            if alarm and alarm.cause is Cause.HOST_LOST:
                raise RigFault(alarm)
            if not self._is_held:
                self.lease.hold(passed, self._wait, self._deadline)
                self._is_held = True

    def take(self) -> None:
        """Locks the rig and stops production, if that is not done yet."""
        self.lock()
        if not self._is_taken:
            with self.or_broken():
                self.lease.clear(self.hosts.devices.floors(self._expected[0]) if self._expected else {})
            self._is_taken = True

    def _take_for(self, launch: Launch) -> None:
        if launch.rehearsal:
            self.lock()
        elif self.hosts.alarm.is_out_of_time:
            raise RigFault(OUT_OF_TIME)
        else:
            self.take()

    def give_back(self, test: TestContext) -> None:
        """Stops our processes and restores production. The rig stays locked, and a later boot clears it again."""
        self.stop_live(test)
        self.lease.restore_early()

    def deploy(self, launch: Launch, test: TestContext, *, fresh: bool = False, beside: bool = False) -> Deployment:
        """A ready deployment of this launch: the live one with its slots erased if that will do, or else a new one.

        `fresh` always boots. With `beside`, the live launch is left running next to the new one.
        """
        self._take_for(launch)
        test.launches.append(launch)
        live = self.live
        if live and not fresh and not live.stopped and live.launch.key == launch.key:
            test.use(live)
            watch.sync(live)
            if launch.server.attached or erase_slots(live):
                return live
        try:
            return self._on_free_ports(lambda: self._boot(launch, test, fresh=fresh, beside=beside))
        except RigFault as fault:
            if self.live is live:  # nothing was started
                raise
            raise self._with_its_cause(fault, launch, test) from None

    def _on_free_ports(self, start: Callable[[], _Started]) -> _Started:
        """Calls `start`, and once more if another program took a port between our choosing and binding it."""
        earlier = len(self.boots)
        try:
            return start()
        except RigFault as fault:
            tried = self.boots[earlier:]
            has_fixed_ports = any(fixed_port(process) for each in tried for process in each.launch.owned)
            if fault.finding.cause is not Cause.PORT_IN_USE or has_fixed_ports or not tried:
                raise
            for deployment in tried:
                if deployment.fault and deployment.fault.finding.cause is Cause.PORT_IN_USE:
                    deployment.fault = None
        return start()

    def deploy_together(self, launches: Sequence[Launch], test: TestContext) -> list[Deployment]:
        """Boots them at the same time. They must have been seen to fit side by side."""
        return self._on_free_ports(lambda: self._boot_together(launches, test))

    def _boot_together(self, launches: Sequence[Launch], test: TestContext) -> list[Deployment]:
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
        """Clears the rig for a boot, and makes the new deployment the live one. No process is started yet."""
        self._take_for(launch)
        if launch.key in self._unbootable:
            raise self._unbootable[launch.key]
        if not beside:
            self.stop_live(test)
        test.say(f"booting {launch}")
        self._preflight_launch(launch)
        if not launch.rehearsal and not self.lease.is_cleared:  # production is back, and must stop again
            self.lease.clear(self.hosts.devices.floors(launch))
        self.hooks.before_boot(launch)
        if not test.deployments:  # production's memory and the last test's launch are none of this test's
            self.hosts.sample()
            self.hosts.telemetry.forget()
        if self.live:
            self.beside.append(self.live)
        deployment = self.live = boot.prepare(self.lease, launch, len(self.boots) + 1, fresh=fresh)
        self.boots.append(deployment)
        test.use(deployment)
        return deployment

    def _start_workers(self, deployment: Deployment, *, loads_model: bool = True) -> Deployment:
        launch = deployment.launch
        with self._booting(deployment):
            self.provenance.before_boot(deployment)
            boot.start_workers(deployment)
            if loads_model and launch.rig.predict and not launch.server.attached:
                self._refuse_if_too_large(deployment)
        return deployment

    def _start_server(self, deployment: Deployment) -> Deployment:
        with self._booting(deployment):
            boot.start_server(deployment)
            self.provenance.note(deployment)
            if not deployment.launch.server.attached:
                # The request that proved the server ready has left its prompt in a slot.
                erase_slots(deployment, first=deployment.slots - 1)
        return deployment

    def _announce(self, deployment: Deployment, test: TestContext) -> Deployment:
        with self._booting(deployment):
            self.hooks.booted(Server(deployment, deployment.launch, test, self.issued))
        self._booted[deployment.launch.key] = deployment
        return deployment

    @contextlib.contextmanager
    def _booting(self, deployment: Deployment) -> Iterator[None]:
        """Times one step of a boot. If it fails, stops the deployment and keeps the fault for later tests."""
        start = time.monotonic()
        try:
            yield
        except BaseException as error:
            stop(deployment)
            if isinstance(error, RigFault) and not self._is_temporary(error):
                self._unbootable[deployment.launch.key] = error
                deployment.fault = None  # a test may expect a refusal; it may not swallow a breach
            raise
        finally:
            deployment.seconds += time.monotonic() - start

    def _is_temporary(self, fault: RigFault) -> bool:
        is_crowded_out = bool(self.beside) and fault.finding.cause is Cause.OUT_OF_MEMORY
        return is_crowded_out or fault.finding.cause in _TEMPORARY

    def _refuse_if_too_large(self, deployment: Deployment) -> None:
        """Raises RigFault if the launch is predicted to breach a floor. Its workers must be up, and its server not."""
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
            deployment.notes += [f"predicted memory leaves out {what}" for what in prediction.left_out]
            deployment.notes += warnings
            if refusals:
                raise RigFault(*refusals)

    def _with_its_cause(self, fault: RigFault, launch: Launch, test: TestContext) -> RigFault:
        """The fault of a failed boot. If the server's log broke off before the cause, it boots again to learn that.

        Newer builds exit without waiting for their logger. A launch that boots at the second try has still failed.
        """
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
        """A boot of this launch whose logs and files can be read. It may have been stopped, so send it nothing."""
        earlier = self._booted.get(launch.key)
        if earlier is None or earlier.fault or not earlier.stopped:
            return self.deploy(launch, test)
        test.launches.append(launch)
        test.use(earlier)
        return earlier

    def expect_the_fault(self) -> None:
        """Stops the live launch and forgets how it failed. To a search, a launch that does not fit is a result."""
        for deployment in self._alive:
            stop(deployment)
            deployment.fault = None
            self.hosts.alarm.breach = None
            self._unbootable.pop(deployment.launch.key, None)  # the search may try it again

    @property
    def _alive(self) -> list[Deployment]:
        return [*self.beside, self.live] if self.live else []

    def look_after_live(self, test: TestContext) -> None:
        """Checks the live launch. If it has failed unnoticed, this test reports that, whether it used it or not."""
        for deployment in self._alive:
            if deployment.stopped:
                continue
            self.hosts.sample()
            try:
                watch.sync(deployment)
            except RigFault:
                test.use(deployment)

    def stop_live(self, test: TestContext | None = None) -> None:
        """Stops whatever runs. If `test` is given, it reports a failure that had gone unnoticed."""
        try:
            if test:
                self.look_after_live(test)
        finally:
            ended = self._alive
            self.live = None
            self.beside = []
            side_by_side(functools.partial(stop, politely=True), [each for each in ended if not each.stopped])
            self.hosts.forget_breach()
        for deployment in ended:
            self.hooks.stopped(deployment.launch)

    def release(self) -> None:
        """Gives the rig back. It is safe to call twice, and if it is cut short, the agents finish the job."""
        with contextlib.closing(self.hosts):
            try:
                self.stop_live()
                self.lease.problems += self.provenance.look_again()
            except Exception:  # a hook's
                self.lease.release()
                raise
            self.lease.release()
