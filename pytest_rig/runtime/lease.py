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
from pytest_rig.runtime.ports import port_checks
from pytest_rig.runtime.preflight import Preflight, raise_problems

_OF_PRODUCTION = (Cause.RESTORE_FAILED, Cause.PRODUCTION_UNHEALTHY)
_WORTH_VERIFYING = 256 * MIB
"""If production holds less of a device than this, it is not required to hold it again after a restore."""


def lock_keys(hosts: Hosts, host: str | None) -> list[str]:
    """The names of the locks that the rig needs on a host: its GPUs or else the rig itself, and its production."""
    rig = hosts.rig
    keys: set[str] = set()
    for process in rig.owned_on(host):
        keys.update(gpu["uuid"] for gpu in hosts.devices.gpus_of(process))
        if process.memory:
            keys.add("unified-memory")
    if not keys:
        keys.add(f"rig-{rig.name}")
    if rig.production and rig.production.stop and rig.production.host == host:
        keys.add(f"production-{hosts.links[host].agent.production_place(url=rig.production.health)}")
    return sorted(keys)


def _locking_order(link: Link) -> tuple[str, str]:
    """Every run locks machines in the same order, whatever names its rig has for them."""
    return link.facts["about"]["hostname"], link.name


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, RigFault) and error.finding.cause is Cause.RIG_BUSY


class Lease:
    """A run's hold on a rig. `hold` locks it and `clear` stops production; `release` undoes both."""

    def __init__(self, hosts: Hosts, say: Callable[[str], None] = lambda _: None) -> None:
        self.hosts = hosts
        self.before_stop: Callable[[], None] = lambda: None
        """Called just before production is stopped, to put that on record. If it raises, nothing is stopped."""
        self.notes: list[str] = []
        self.problems: list[Finding] = []
        """What went wrong in giving the rig back."""
        self.production: Json = {}
        """Production's health, and the free MiB by device, at each step."""
        self._rig = hosts.rig
        self._say = say
        self._holder = {
            "run": uuid.uuid4().hex,
            "rig": hosts.rig.name,
            "pid": os.getpid(),
            "machine": socket.gethostname(),
        }
        self._locked = False
        self._stopped = False
        """Whether we have stopped production, and not yet started it again."""
        self._must_stay_healthy = False
        """Whether production was healthy when we came, and so must be when we leave."""
        self.has_interrupted_production = False
        """Whether `stop` has taken effect, in time or late."""
        self._restore_failed = False
        self._has_restored = False
        """Whether production was found healthy again."""
        self._cleared_at: float | None = None
        self._earlier_downtime = 0.0

    @property
    def is_cleared(self) -> bool:
        """Whether the rig's own launch may boot: `clear` has run, and `restore` has not since."""
        return self._cleared_at is not None

    @property
    def downtime(self) -> float:
        """Seconds for which the rig has been cleared so far, from before production's stop until after its start."""
        if self._cleared_at is None:
            return self._earlier_downtime
        return self._earlier_downtime + time.monotonic() - self._cleared_at

    @property
    def can_stop_production(self) -> bool:
        return bool(self._rig.production and self._rig.production.stop)

    def hold(self, passed: Preflight, wait: float = 0, deadline: float | None = None) -> None:
        """Lock the rig and watch its memory, with production up. At the `deadline` the agents give it back."""
        self.lock(wait)
        raise_problems(port_checks(self.hosts, passed.launches))
        if deadline is not None:
            side_by_side(lambda link: link.agent.set_deadline(deadline - time.monotonic()), self.hosts.reachable)
        self.watch()

    def lock(self, wait: float = 0, *, forget: bool = False) -> None:
        """Take every lock of the rig, and finish any clean-up that an earlier run left, which may start production.

        Raises RigFault if that fails, or if the rig is still busy after `wait` seconds. With `forget`, production
        that an earlier run stopped is left down.
        """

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
        """Take all locks or none, so that two runs cannot each hold what the other waits for."""
        production = self._rig.production
        taken = []
        try:
            for link in sorted(self.hosts.links.values(), key=_locking_order):
                keys = lock_keys(self.hosts, link.host)
                can_start_production = production and production.start and production.host == link.host
                spec = self.production_spec() if can_start_production else None
                self.notes += link.agent.lock(keys=keys, holder=self._holder, forget=forget, spec=spec)
                taken.append(link)
        except RigFault:
            for link in taken:
                link.agent.unlock()
            raise

    def watch(self) -> dict[str, int]:
        """Have every agent begin to watch its devices. Returns free bytes by device."""
        return self._on_every_host(lambda link: link.agent.watch(devices=self.hosts.devices.watch_list(link.host)))

    def _on_every_host(self, ask: Callable[[Link], dict[str, int]]) -> dict[str, int]:
        """Ask all hosts at once for figures by device, and merge their answers."""
        merged = {}
        for answer in side_by_side(ask, self.hosts.reachable):
            merged.update(answer)
        return merged

    def _drain(self, floors: Mapping[str, int]) -> dict[str, int]:
        """Wait for the memory of a stopped production to come back. Returns free bytes by device."""
        seconds = self._rig.timeouts.drain
        return self._on_every_host(
            lambda link: link.agent.drain(floors=self.hosts.devices.floors_on(link.host, floors), seconds=seconds)
        )

    def production_spec(self) -> Json:
        """All that an agent needs to stop, start and probe production."""
        assert self._rig.production
        timeouts = {"timeout": self._rig.timeouts.restore, "drain": self._rig.timeouts.drain}
        commands = self._rig.production.model_dump(include={"health", "stop", "start"})
        return {**commands, **timeouts, "cwd": str(self._rig.file.parent)}

    def _note_memory(self, step: str, readings: Mapping[str, int]) -> None:
        self.production[step] = {name: free // MIB for name, free in readings.items()}

    def clear(self, floors: Mapping[str, int]) -> None:
        """Take production out of the way, if it is up and the rig says how."""
        if self._has_restored:
            self.restore()  # which finds out whether it has stayed up
        self._has_restored = False
        free = self.watch()
        self._cleared_at = time.monotonic()
        production = self._rig.production
        if production:
            link = self.hosts.links[production.host]
            is_up, seen = link.agent.production_health(spec=self.production_spec())
            self.production.pop("is_up", None)
            self.production["was_up"] = is_up
            self._must_stay_healthy = is_up
            self._note_memory("before", free)
            if not is_up:
                self.notes.append(f"production was down before the run ({seen}), and is left down")
            elif production.stop:
                self.before_stop()
                self._say("stopping production")
                self._stopped = True
                link.agent.stop_production(spec=self.production_spec())
                self.has_interrupted_production = True
                free = self._drain(floors)
                self._note_memory("drained", free)
        self.hosts.telemetry.idle_free.update(free)

    def restore(self) -> None:
        """Start production if we stopped it, and raise unless it is as it was found. Our processes must be gone."""
        try:
            self._restore()
        finally:
            self._earlier_downtime = self.downtime
            self._cleared_at = None

    def restore_early(self) -> None:
        """Like `restore`, for a run that goes on. A failure is left in `problems`, and a lost host to `release`."""
        try:
            self.restore()
        except RigFault as fault:
            if fault.finding.cause in _OF_PRODUCTION:
                self.problems.append(fault.finding)
                self._must_stay_healthy = False

    def _restore(self) -> None:
        production = self._rig.production
        if not production or not self._must_stay_healthy:
            return
        link = self.hosts.links[production.host]
        was_stopped = self._stopped
        if was_stopped:
            self._start_production(link)
        is_up, seen = link.agent.production_health(spec=self.production_spec())
        self._stopped = False
        self.production["is_up"] = is_up
        self._has_restored = is_up
        self._must_stay_healthy = is_up
        if not is_up:
            cause = Cause.RESTORE_FAILED if was_stopped else Cause.PRODUCTION_UNHEALTHY
            raise RigFault.of(cause, f"PRODUCTION IS DOWN: it was healthy before the run, and now is not ({seen})")
        self._verify_memory()

    def _start_production(self, link: Link) -> None:
        """Have the agent run `start`. A failure is final, unless it was the link that failed."""
        self._say("restoring production")
        if len(self.hosts.reachable) < len(self.hosts.links):
            time.sleep(2)  # a host that we lost gives us up at about the same time; let it clean up
        try:
            self.notes += link.agent.restore_production()
            if not self.has_interrupted_production:
                self.has_interrupted_production = link.agent.has_started_production()
        except RigFault:
            if not link.lost:
                self._stopped = False
                self._must_stay_healthy = False
                self._restore_failed = True
                self.has_interrupted_production = True
                self.production["is_up"] = False
            raise

    def _verify_memory(self) -> None:
        """Raise if production came back without its GPU memory: it then runs on the CPU, or without its model."""
        required = self._devices_production_must_hold()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda shortfalls: bool(required & shortfalls.keys())),
            stop=tenacity.stop_after_delay(self._rig.timeouts.drain),
            wait=tenacity.wait_fixed(0.5),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),  # the last answer counts
        )
        try:
            shortfalls = retrying(self._shortfalls)
        except RigFault as fault:
            self.notes.append(f"production is healthy, but its memory was not verified: {fault.finding.message}")
            return
        for name, message in shortfalls.items():
            if name in required:
                raise RigFault.of(Cause.RESTORE_FAILED, message)
        self.notes += shortfalls.values()

    def _devices_production_must_hold(self) -> set[str]:
        """The GPUs and unified memories. Plain host memory goes up and down with caches and other programs."""
        assert self._rig.production
        if not self._rig.production.holds_memory:
            return set()
        names = set()
        for link in self.hosts.reachable:
            for device in self.hosts.devices.watch_list(link.host):
                if device["gpu"] or device["unified"]:
                    names.add(device["name"])
        return names

    def _shortfalls(self) -> dict[str, str]:
        """A message for each device of which production holds less than half of what it did."""
        self._note_memory("after", self._on_every_host(lambda link: link.agent.readings()))
        free_mib = self.production
        found = {}
        for name in free_mib["after"].keys() & free_mib.get("drained", {}).keys():
            before = (free_mib["drained"][name] - free_mib["before"][name]) * MIB
            now = (free_mib["drained"][name] - free_mib["after"][name]) * MIB
            if before >= _WORTH_VERIFYING and now < before / 2:
                found[name] = f"production is healthy but holds {show_size(now)} of {name}, not {show_size(before)}"
        return found

    def release(self) -> None:
        """Restore production and give up the locks. What goes wrong is left in `problems`, and not raised."""
        if not self._locked:
            return
        production = self._rig.production
        if self.hosts.alarm.past_deadline and production:
            self._close(self.hosts.links[production.host])  # its agent has begun the restore already
        try:
            self._replace_lost_agents()
            self._restore_even_if_the_agent_dies()
        except RigFault as fault:
            finding = fault.finding
            if finding.cause not in _OF_PRODUCTION:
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
            self._replace_lost_agents()
            self.restore()

    def _replace_lost_agents(self) -> None:
        """Start a new agent where one was lost: on this machine, and where production must be healthy at the end."""
        production = self._rig.production
        for host, link in list(self.hosts.links.items()):
            is_needed_for_production = production and production.host == host and self._must_stay_healthy
            if link.lost and (host is None or is_needed_for_production):
                self._replace_agent(host)

    def _replace_agent(self, host: str | None) -> None:
        """Connect anew and take the locks, which are free only once the old agent or its guardian has cleaned up."""
        link = self.hosts.connect(host)
        keys = lock_keys(self.hosts, host)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_busy),
            stop=tenacity.stop_after_delay(self._rig.timeouts.clean_up),
            wait=tenacity.wait_fixed(0.1),
            reraise=True,
        )
        self.notes += retrying(lambda: link.agent.lock(keys=keys, holder=self._holder | {"run": uuid.uuid4().hex}))
        link.agent.watch(devices=self.hosts.devices.watch_list(host))

    def _close(self, link: Link) -> None:
        """Have an agent clean up and unlock. It restores production too, unless that has just failed."""
        production = self._rig.production
        has_failed_here = self._restore_failed and production and production.host == link.host
        with contextlib.suppress(RigFault):
            problem = link.agent.close(restore=not has_failed_here)["problem"]
            if problem and not self.problems:
                self.problems.append(Finding(Cause.RESTORE_FAILED, f"{link.name}: {problem}"))
