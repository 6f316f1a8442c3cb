"""Holding a rig: all its locks, its production stopped, and both given back."""

from __future__ import annotations

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping

import tenacity

from pytest_rig.agent.threads import side_by_side
from pytest_rig.agent.wire import Json
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.link import Link
from pytest_rig.plan.launch import fingerprint
from pytest_rig.runtime.preflight import Preflight, port_checks, raise_problems

_WORTH_VERIFYING = 256 * MIB


def lock_keys(hosts: Hosts, host: str | None) -> list[str]:
    rig = hosts.rig
    here = rig.owned_on(host)
    keys = {gpu["uuid"] for process in here for gpu in hosts.devices.gpus_of(process)}
    keys |= {"unified-memory" for process in here if process.memory}
    keys = keys or {f"rig-{rig.name}"}
    if rig.production and rig.production.stop and rig.production.host == host:
        keys.add(f"production-{hosts.links[host].agent.production_place(url=rig.production.health)}")
        keys.add(f"production-{fingerprint(rig.production.health)}")  # by which release 0.1.0 knows it
    return sorted(keys)


def _order(link: Link) -> tuple[str, str]:
    return link.facts["about"]["hostname"], link.name


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, RigFault) and error.finding.cause is Cause.RIG_BUSY


class Lease:
    def __init__(self, hosts: Hosts, say: Callable[[str], None] = lambda _: None) -> None:
        self.before_stop: Callable[[], None] = lambda: None
        """Puts `production` on record. If it raises, nothing is stopped."""
        self.hosts, self._rig, self._say = hosts, hosts.rig, say
        self._holder = {
            "run": uuid.uuid4().hex,
            "rig": hosts.rig.name,
            "pid": os.getpid(),
            "machine": socket.gethostname(),
        }
        self._locked = self._stopped = self._must_stay_healthy = self._restore_failed = False
        self.has_restored = False
        self.notes: list[str] = []
        self.problems: list[Finding] = []
        self.production: Json = {}
        """Its health, and free MiB by device, at each step."""

    def take(self, passed: Preflight, wait: float = 0, deadline: float | None = None) -> None:
        """Locks the rig and clears it of production. At the `deadline` the agents give it back by themselves."""
        self.lock(wait)
        raise_problems(port_checks(self.hosts, passed.launches))
        if deadline is not None:
            side_by_side(lambda link: link.agent.set_deadline(deadline - time.monotonic()), self.hosts.reachable)
        self.clear(self.hosts.devices.floors(passed.launches[0]) if passed.launches else {})

    def lock(self, wait: float = 0, *, forget: bool = False) -> None:
        """All locks or none, so that two runs cannot each hold what the other waits for."""

        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                self._say(f"waiting for the rig: {state.outcome.exception()}")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_busy),
            stop=tenacity.stop_after_delay(wait),
            wait=tenacity.wait_random(0.1, 0.5),
            before_sleep=announce,
            reraise=True,
        )
        retrying(self._lock_all, forget)
        self._locked = True

    def _lock_all(self, forget: bool) -> None:
        taken = []
        try:
            for link in sorted(self.hosts.links.values(), key=_order):
                keys, production = lock_keys(self.hosts, link.host), self._rig.production
                spec = self._spec() if production and production.start and production.host == link.host else None
                self.notes += link.agent.lock(keys=keys, holder=self._holder, forget=forget, spec=spec)
                taken.append(link)
        except RigFault:
            for link in taken:
                link.agent.unlock()
            raise

    def watch(self) -> dict[str, int]:
        return self._on_every_host(lambda link: link.agent.watch(devices=self.hosts.devices.watch_list(link.host)))

    def _on_every_host(self, ask: Callable[[Link], dict[str, int]]) -> dict[str, int]:
        return {name: free for answer in side_by_side(ask, self.hosts.reachable) for name, free in answer.items()}

    def _drain(self, floors: Mapping[str, int]) -> dict[str, int]:
        seconds = self._rig.timeouts.drain
        return self._on_every_host(
            lambda link: link.agent.drain(floors=self.hosts.devices.floors_on(link.host, floors), seconds=seconds)
        )

    def _spec(self) -> Json:
        assert self._rig.production
        timeouts = {"timeout": self._rig.timeouts.restore, "drain": self._rig.timeouts.drain}
        commands = self._rig.production.model_dump(include={"health", "stop", "start"})
        return {**commands, **timeouts, "cwd": str(self._rig.file.parent)}

    def _note_memory(self, step: str, readings: Mapping[str, int]) -> None:
        self.production[step] = {name: free // MIB for name, free in readings.items()}

    def clear(self, floors: Mapping[str, int]) -> None:
        """Takes production out of the way, if it is there and the rig says how."""
        if self.has_restored:
            self.restore()  # which finds out whether it has stayed up
        self.has_restored = False
        free = self.watch()
        if production := self._rig.production:
            link = self.hosts.links[production.host]
            is_up, seen = link.agent.production_health(spec=self._spec())
            self.production.pop("is_up", None)
            self.production["was_up"] = self._must_stay_healthy = is_up
            self._note_memory("before", free)
            if not is_up:
                self.notes.append(f"production was down before the run ({seen}), and is left down")
            elif production.stop:
                self.before_stop()
                self._say("stopping production")
                self._stopped = True
                link.agent.stop_production(spec=self._spec())
                free = self._drain(floors)
                self._note_memory("drained", free)
        self.hosts.telemetry.idle_free.update(free)

    def restore(self) -> None:
        """Call it with our processes gone. Raises unless production is as it was found."""
        production, stopped, check = self._rig.production, self._stopped, self._must_stay_healthy
        if not production or not check:
            return
        link = self.hosts.links[production.host]
        if stopped:
            self._say("restoring production")
            if len(self.hosts.reachable) < len(self.hosts.links):
                time.sleep(2)  # a host that we lost gives us up at about the same time; let it clean up
            try:
                self.notes += link.agent.restore_production()
            except RigFault:
                if not link.lost:
                    self._stopped = self._must_stay_healthy = self.production["is_up"] = False
                    self._restore_failed = True
                raise
        is_up, seen = link.agent.production_health(spec=self._spec())
        self._stopped = False
        self.production["is_up"] = self.has_restored = self._must_stay_healthy = is_up
        if not is_up:
            cause = Cause.RESTORE_FAILED if stopped else Cause.PRODUCTION_UNHEALTHY
            raise RigFault.of(cause, f"PRODUCTION IS DOWN: it was healthy before the run, and now is not ({seen})")
        self._verify_memory()

    def _verify_memory(self) -> None:
        """A service that came back without its GPU memory is running on the CPU, or without its model."""
        assert self._rig.production
        devices = [device for link in self.hosts.reachable for device in self.hosts.devices.watch_list(link.host)]
        # Plain host memory goes up and down with caches and other programs, so a shortfall there is only noted.
        strict = {d["name"] for d in devices if (d["gpu"] or d["unified"]) and self._rig.production.holds_memory}
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda shortfalls: bool(strict & shortfalls.keys())),
            stop=tenacity.stop_after_delay(self._rig.timeouts.drain),
            wait=tenacity.wait_fixed(0.5),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            shortfalls = retrying(self._shortfalls)
        except RigFault as fault:
            self.notes.append(f"production is healthy, but its memory was not verified: {fault.finding.message}")
            return
        for name in strict & shortfalls.keys():
            raise RigFault.of(Cause.RESTORE_FAILED, shortfalls[name])
        self.notes += shortfalls.values()

    def _shortfalls(self) -> dict[str, str]:
        """The devices of which production holds less than half of what it did."""
        self._note_memory("after", self._on_every_host(lambda link: link.agent.readings()))
        steps, found = self.production, {}
        for name in steps["after"].keys() & steps.get("drained", {}).keys():
            before, now = ((steps["drained"][name] - steps[step][name]) * MIB for step in ("before", "after"))
            if before >= _WORTH_VERIFYING and now < before / 2:
                found[name] = f"production is healthy but holds {show_size(now)} of {name}, not {show_size(before)}"
        return found

    def release(self) -> None:
        """What went wrong is left in `problems`."""
        if not self._locked:
            return
        production = self._rig.production
        if self.hosts.alarm.past_deadline and production:
            self._close(self.hosts.links[production.host])  # its agent has begun the restore already
        try:
            self._follow_up_on_lost_agents()
            self._restore_even_if_the_agent_dies()
        except RigFault as fault:
            finding = fault.finding
            if finding.cause not in (Cause.RESTORE_FAILED, Cause.PRODUCTION_UNHEALTHY):
                cause = Cause.RESTORE_FAILED if self._stopped else Cause.PRODUCTION_UNHEALTHY
                finding = Finding(cause, f"production's state is unknown: {finding.message}", None, finding.lines)
            self.problems.append(finding)
        side_by_side(self._close, self.hosts.reachable)
        self._locked = False

    def _restore_even_if_the_agent_dies(self) -> None:
        try:
            self.restore()
        except RigFault as fault:
            if fault.finding.cause is not Cause.HOST_LOST:
                raise
            self._follow_up_on_lost_agents()
            self.restore()

    def _follow_up_on_lost_agents(self) -> None:
        """A new agent gets the lock only once the old one, or its guardian, has cleaned up."""
        production = self._rig.production
        for host, old in list(self.hosts.links.items()):
            owes = bool(production and production.host == host and self._must_stay_healthy)
            if old.lost and (owes or host is None):
                link = self.hosts.connect(host)
                keys = lock_keys(self.hosts, host)
                for attempt in tenacity.Retrying(
                    retry=tenacity.retry_if_exception(_is_busy),
                    stop=tenacity.stop_after_delay(self._rig.timeouts.clean_up),
                    wait=tenacity.wait_fixed(0.1),
                    reraise=True,
                ):
                    with attempt:
                        self.notes += link.agent.lock(keys=keys, holder=self._holder | {"run": uuid.uuid4().hex})
                link.agent.watch(devices=self.hosts.devices.watch_list(host))

    def _close(self, link: Link) -> None:
        production = self._rig.production
        retry = not (self._restore_failed and production and production.host == link.host)
        with contextlib.suppress(RigFault):
            problem = link.agent.close(restore=retry)["problem"]
            if problem and not self.problems:
                self.problems.append(Finding(Cause.RESTORE_FAILED, f"{link.name}: {problem}"))
