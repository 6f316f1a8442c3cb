"""Whether the sides of a speed comparison can be alive at once, so that a machine's drift cancels between them.

Side by side they take turns at each request. If they turn out to crowd each other, the comparison must do with one side
alive at a time.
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
from pytest_rig.plan.threads import computes_on_many_cores
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.session import RigSession

_MARGIN_IF_MEASURED = 1.25
"""A side needs this many times the memory that it was seen to take."""
_MARGIN_IF_UNKNOWN = 2.0
"""A side that has not been booted yet needs this many times what the first side took."""
_IDLE_SECONDS = 0.3
_IDLE_SHARE = 0.2
"""The share of a core that a side may use while nothing is asked of it."""
_IDLE_LOOKS = 2
"""A side counts as busy only if it is at every look."""
_PROMPT = "The tide was out."
_CAUSES_OF_CROWDING = (Cause.FLOOR_BREACHED, Cause.OUT_OF_MEMORY, Cause.PORT_IN_USE)


class Crowded(Exception):
    """The sides got in each other's way, so what they gave side by side does not count."""


def why_apart(session: RigSession, launches: Sequence[Launch]) -> str | None:
    """Why these launches cannot be alive at once, as far as that is known before any boots. None if they may be."""
    for launch in launches:
        if any(worker.attached for worker in launch.workers):
            return "an attached worker serves one server at a time"
        if any(fixed_port(process) for process in launch.owned):
            return "the launch has a fixed port"
    if len({launch.model for launch in launches}) > 1:
        return "two models could push each other out of the file cache"

    floors = [session.hosts.devices.floors(launch) for launch in launches]
    if not all(floors[0].values()) or any(each != floors[0] for each in floors):
        return "a floor is 0, or not the same for all"

    barred: set[str] = set()
    for launch in launches:
        barred.update(kind_of(name) for name in session.config.bars_of(launch.cell))
    if any(process.ceiling for process in session.config.processes) or barred & TELEMETRY_UNITS.keys():
        return "the rig's ceilings and its bars on memory or power are meant for one launch"
    return None


class Neighbours:
    """Learns whether launches fit in memory together, and whether they leave each other alone."""

    def __init__(self, session: RigSession) -> None:
        self._session = session
        self._hosts = session.hosts
        self._bytes_taken: dict[str, dict[str, int]] = {}
        """The most that each launch was seen to take, by its key and then by device."""
        self._bytes_spare: dict[str, int] = {}
        """What each device has above its floor while none of them is alive."""
        self._was_short_of_memory = False
        self.is_proven = False
        """The sides have been alive together without disturbing each other."""

    def measure(self, alone: Deployment) -> None:
        """Notes what a deployment takes while no other is alive."""
        self._hosts.sample()
        telemetry = self._hosts.telemetry
        taken = self._bytes_taken.setdefault(alone.launch.key, {})
        for device, floor in self._hosts.devices.floors(alone.launch).items():
            free = telemetry.latest[device]["free"]
            free_when_idle = max(telemetry.idle_free.get(device, 0), alone.free_at_start[device])
            taken[device] = max(taken.get(device, 0), free_when_idle - free)
            self._bytes_spare[device] = free_when_idle - floor
        self._was_short_of_memory |= _was_short_of_memory(alone)

    def has_room(self, first: Deployment, others: Sequence[Launch]) -> bool:
        """Whether the other launches would fit above every floor beside `first`, which must be alive alone."""
        self.measure(first)
        for device, floor in self._hosts.devices.floors(first.launch).items():
            spare = self._hosts.telemetry.latest[device]["free"] - floor
            if sum(self._bytes_needed(launch, device, first.launch) for launch in others) >= spare:
                return False
        return not _was_short_of_memory(first)

    def fit_together(self, launches: Sequence[Launch]) -> bool:
        """Whether each of the launches has been measured, and all would fit above every floor if nothing else ran."""
        if self._was_short_of_memory or any(launch.key not in self._bytes_taken for launch in launches):
            return False
        for device, spare in self._bytes_spare.items():
            taken = sum(self._bytes_taken[launch.key][device] for launch in launches)
            if _MARGIN_IF_MEASURED * taken >= spare:
                return False
        return True

    def boot_all(self, launches: Sequence[Launch], test: TestContext) -> list[Server]:
        """Stops what runs, and boots the launches: at the same time, as far as their threads allow."""
        session = self._session
        if any(computes_on_many_cores(launch) for launch in launches):
            session.stop_live(test)
            deployments = [session.deploy(launch, test, fresh=True, beside=True) for launch in launches]
        else:
            deployments = session.deploy_together(launches, test)
        return [Server(each, launch, test, session.issued) for each, launch in zip(deployments, launches, strict=True)]

    def _bytes_needed(self, launch: Launch, device: str, first: Launch) -> float:
        taken = self._bytes_taken.get(launch.key)
        if taken:
            return _MARGIN_IF_MEASURED * taken[device]
        return _MARGIN_IF_UNKNOWN * self._bytes_taken[first.key][device]

    def require_no_interference(self, servers: Sequence[Server]) -> None:
        """Raises Crowded if a side booted smaller for lack of memory, or spins after a request.

        One that spins would slow the other side too, and so hide what it costs.
        """
        for server in servers:
            if _was_short_of_memory(server.deployment):
                raise Crowded(f"{server.launch} boots smaller beside another")
        if self.is_proven:
            return
        for server in servers:
            if all(_is_busy_after_a_request(server) for _ in range(_IDLE_LOOKS)):
                raise Crowded(f"{server.launch} keeps a core busy while idle")
        self.is_proven = True

    @contextlib.contextmanager
    def together(self, test: TestContext) -> Iterator[None]:
        """A block in which several deployments are alive. It turns a lack of room into Crowded, and stops them all."""
        try:
            yield
        except RigFault as fault:
            if fault.finding.cause not in _CAUSES_OF_CROWDING:
                raise
            self._session.expect_the_fault()
            raise Crowded(f"side by side they ended in {fault.finding.cause}") from None
        finally:
            self._session.stop_live(test)


def _was_short_of_memory(deployment: Deployment) -> bool:
    """Whether `--fit` shrank the launch, or the server gave up pipeline parallelism."""
    return any(reading.fitted or reading.lost_pipeline for reading in deployment.readings.values())


def _is_busy_after_a_request(server: Server) -> bool:
    """Whether it goes on using the CPU once it has answered. LLVM's OpenMP keeps its threads spinning for 0.2 s."""
    server.complete(_PROMPT, 2, id_slot=0, ignore_eos=True, cache_prompt=False)
    start = time.monotonic()
    before = _cpu_seconds(server.deployment)
    time.sleep(_IDLE_SECONDS)
    return _cpu_seconds(server.deployment) - before > _IDLE_SHARE * (time.monotonic() - start)


def _cpu_seconds(deployment: Deployment) -> float:
    return sum(process.usage()["cpu"] for process in deployment.processes.values())
