"""Whether the sides of a speed comparison can be alive at once, so that a machine's drift cancels between them.

Side by side they take turns at each request. If they turn out to crowd each other, the comparison starts again with one
side alive at a time.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.bars import kind_of
from pytest_rig.judge.results import TELEMETRY_UNITS
from pytest_rig.plan.commands import fixed_port
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

_MARGIN_IF_MEASURED = 1.25
"""A side needs this many times the memory that it was seen to take."""
_MARGIN_IF_UNKNOWN = 2.0
"""A side that has not been booted yet needs this many times what the first side took."""
_IDLE_SECONDS = 0.3
_IDLE_SHARE = 0.2
"""The share of a core that a side may use while nothing is asked of it."""
_IDLE_LOOKS = 2
"""A side counts as busy only if it is at every look. At the first it may still be finishing its warm-up."""
_CAUSES_OF_CROWDING = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY, Cause.PORT_IN_USE)


class Crowded(Exception):
    """The sides got in each other's way, so what they gave side by side does not count."""


def why_apart(rig: Rig, launches: Sequence[Launch]) -> str | None:
    """Why these launches cannot be alive at once, as far as that is known before any boots. None if they may be."""
    for launch in launches:
        if any(worker.attached for worker in launch.workers):
            return "an attached worker serves one server at a time"
        if any(fixed_port(process) for process in launch.owned):
            return "the launch has a fixed port"
    if len({launch.model for launch in launches}) > 1:
        return "two models could push each other out of the file cache"

    floors = [rig.session.hosts.devices.floors(launch) for launch in launches]
    if not all(floors[0].values()) or any(each != floors[0] for each in floors):
        return "a floor is 0, or not the same for all"

    barred: set[str] = set()
    for launch in launches:
        barred.update(kind_of(name) for name in rig.config.bars_of(launch.cell))
    if any(process.ceiling for process in rig.config.processes) or barred & TELEMETRY_UNITS.keys():
        return "the rig's ceilings and its bars on memory or power are meant for one launch"
    return None


class Neighbours:
    """Learns whether launches fit in memory together, and whether they leave each other alone."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._hosts = rig.session.hosts
        self._bytes_taken: dict[str, dict[str, int]] = {}
        """The most that each launch was seen to take, by its key and then by device."""
        self.is_proven = False
        """The sides have been alive together without disturbing each other."""

    def measure(self, alone: Deployment) -> dict[str, int]:
        """Notes what a deployment takes while no other is alive. Returns the bytes that are left above each floor."""
        self._hosts.sample()
        telemetry = self._hosts.telemetry
        taken = self._bytes_taken.setdefault(alone.launch.key, {})
        spare = {}
        for device, floor in self._hosts.devices.floors(alone.launch).items():
            free = telemetry.latest[device]["free"]
            free_when_idle = max(telemetry.idle_free.get(device, 0), alone.free_at_start[device])
            taken[device] = max(taken.get(device, 0), free_when_idle - free)
            spare[device] = free - floor
        return spare

    def has_room(self, first: Deployment, others: Sequence[Launch]) -> bool:
        """Whether the other launches would fit above every floor beside `first`, which must be alive alone."""
        for device, spare in self.measure(first).items():
            if sum(self._bytes_needed(launch, device, first.launch) for launch in others) >= spare:
                return False
        return not _was_short_of_memory(first)

    def _bytes_needed(self, launch: Launch, device: str, first: Launch) -> float:
        taken = self._bytes_taken.get(launch.key)
        if taken:
            return _MARGIN_IF_MEASURED * taken[device]
        return _MARGIN_IF_UNKNOWN * self._bytes_taken[first.key][device]

    def require_no_interference(self, deployments: Sequence[Deployment]) -> None:
        """Raises Crowded if a side booted smaller for lack of memory, or spins while idle.

        One that spins would slow the other side too, and so hide what it costs.
        """
        for deployment in deployments:
            if _was_short_of_memory(deployment):
                raise Crowded(f"{deployment.launch} boots smaller beside another")
        if self.is_proven:
            return
        busy = list(deployments)
        for _ in range(_IDLE_LOOKS):
            busy = _busy_while_idle(busy)
            if not busy:
                self.is_proven = True
                return
        raise Crowded(f"{busy[0].launch} keeps a core busy while idle")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block in which several deployments are alive. It turns a lack of room into Crowded, and stops them all."""
        try:
            yield
        except RigFault as fault:
            if fault.finding.cause not in _CAUSES_OF_CROWDING:
                raise
            self._rig.session.expect_the_fault()
            raise Crowded(f"side by side they ended in {fault.finding.cause}") from None
        finally:
            self._rig.session.stop_live(self._rig.test)


def _was_short_of_memory(deployment: Deployment) -> bool:
    """Whether `--fit` shrank the launch, or the server gave up pipeline parallelism."""
    return any(reading.fitted or reading.lost_pipeline for reading in deployment.readings.values())


def _busy_while_idle(deployments: Sequence[Deployment]) -> list[Deployment]:
    """Waits for a moment, and returns those that used the CPU in it."""
    start = time.monotonic()
    before = {deployment: _cpu_seconds(deployment) for deployment in deployments}
    time.sleep(_IDLE_SECONDS)
    busy = []
    for deployment in deployments:
        if _cpu_seconds(deployment) - before[deployment] > _IDLE_SHARE * (time.monotonic() - start):
            busy.append(deployment)
    return busy


def _cpu_seconds(deployment: Deployment) -> float:
    return sum(process.usage()["cpu"] for process in deployment.processes.values())
