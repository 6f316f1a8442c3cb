"""Whether the sides of a speed comparison can be alive at once, so that a machine's drift cancels between them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.bars import kind_of
from pytest_rig.judge.results import TELEMETRY_UNITS
from pytest_rig.plan.commands import wanted_port
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

_FOR_THE_KNOWN, _FOR_THE_UNKNOWN = 1.25, 2.0
"""Times the memory that a side was seen to take; and that another took, where it has not been booted yet."""
_PAUSE, _IDLE = 0.3, 0.2
"""Seconds in which nothing is asked, and the share of a core that a side may use in them."""
_OF_CROWDING = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY, Cause.PORT_IN_USE)


class Crowded(Exception):
    """The sides got in each other's way, so what they gave side by side does not count."""


def why_apart(rig: Rig, launches: Sequence[Launch]) -> str | None:
    """What rules it out before anything boots."""
    floors = [rig.session.hosts.devices.floors(launch) for launch in launches]
    if any(worker.attached for launch in launches for worker in launch.workers):
        return "an attached worker serves one server at a time"
    if any(wanted_port(process) for launch in launches for process in launch.owned):
        return "the launch has a fixed port"
    if len({launch.model for launch in launches}) > 1:
        return "two models could push each other out of the file cache"
    if not all(floors[0].values()) or any(each != floors[0] for each in floors):
        return "a floor is 0, or not the same for all"
    bars = {kind_of(name) for launch in launches for name in rig.config.bars_of(launch.cell)}
    if any(process.ceiling for process in rig.config.processes) or bars & TELEMETRY_UNITS.keys():
        return "the rig's ceilings and its bars on memory or power are meant for one launch"
    return None


class Company:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._hosts = rig, rig.session.hosts
        self._takes: dict[str, dict[str, int]] = {}
        """Bytes by launch and device."""
        self.is_proven = False
        """The sides have been alive together, and left each other in peace."""

    def weigh(self, alone: Deployment) -> dict[str, int]:
        """Notes what a deployment takes while no other is alive. Returns the bytes that are left above each floor."""
        telemetry, takes = self._hosts.telemetry, self._takes.setdefault(alone.launch.key, {})
        self._hosts.sample()
        spare = {}
        for device, floor in self._hosts.devices.floors(alone.launch).items():
            free = telemetry.latest[device]["free"]
            idle = max(telemetry.idle_free.get(device, 0), alone.free_at_start[device])
            takes[device], spare[device] = max(takes.get(device, 0), idle - free), free - floor
        return spare

    def has_room(self, first: Deployment, others: Sequence[Launch]) -> bool:
        spare = self.weigh(first)

        def need(launch: Launch, device: str) -> float:
            known = self._takes.get(launch.key)
            return _FOR_THE_KNOWN * known[device] if known else _FOR_THE_UNKNOWN * self._takes[first.launch.key][device]

        fits = all(sum(need(launch, device) for launch in others) < room for device, room in spare.items())
        return fits and not _is_cramped(first)

    def require_peace(self, deployments: Sequence[Deployment]) -> None:
        """A build that spins while idle would slow the other side too, and so hide what it costs."""
        for each in filter(_is_cramped, deployments):
            raise Crowded(f"{each.launch} boots smaller beside another")
        if not self.is_proven:
            start, before = time.monotonic(), list(map(_cpu, deployments))
            time.sleep(_PAUSE)
            for each, seconds in zip(deployments, before, strict=True):
                if _cpu(each) - seconds > _IDLE * (time.monotonic() - start):
                    raise Crowded(f"{each.launch} keeps a core busy while idle")
        self.is_proven = True

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends with all stopped."""
        try:
            yield
        except RigFault as fault:
            if fault.finding.cause not in _OF_CROWDING:
                raise
            self._rig.session.expect_the_fault()
            raise Crowded(f"side by side they ended in {fault.finding.cause}") from None
        finally:
            self._rig.session.stop_live(self._rig.test)


def _is_cramped(deployment: Deployment) -> bool:
    return any(reading.fitted or reading.lost_pipeline for reading in deployment.readings.values())


def _cpu(deployment: Deployment) -> float:
    return sum(process.usage()["cpu"] for process in deployment.processes.values())
