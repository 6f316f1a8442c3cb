"""Reads the memory, open files and threads of a launch's processes between bursts of traffic.

Memory that is never written to does not show. GPU memory is read by card, so another program on that card leaves its
growth undecided.
"""

from __future__ import annotations

import contextlib
import math
import time

from pytest_rig.checks.api.sessions import busy_slot
from pytest_rig.checks.soak.leaks import COUNTED, Resource, Usage
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable
from pytest_rig.hosts.devices import Device
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.slots import erase_slots

_ROUTER = f"{SERVER} router"
_DEFAULT_CACHE_MIB = 8192
"""llama-server's own `--cache-ram`."""


class UsageMeter:
    """Gathers a soak's readings in `usage`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._hosts = server.deployment.hosts
        self._start = time.monotonic()
        self.usage = Usage(allowed_mib=server.launch.rig.soak.growth * 1000 / MIB)

    def read(self, requests: int) -> dict[str, float]:
        """Takes a reading, and returns it as a row of a table. The server must be idle, with empty slots."""
        usage = self.usage
        self._hosts.sample()
        self._server.log.catch_up()
        log = self._server.log.reading
        cache = log.host_cache_mib or 0.0

        values = self._read_processes(log.host_cache_peak_mib)
        values |= self._read_cards(already_read={resource.device for resource in values})
        for resource, value in values.items():
            usage.values.setdefault(resource, []).append(value)
        usage.requests.append(requests)
        usage.seconds.append(time.monotonic() - self._start)
        usage.cache_mib.append(cache)
        usage.cache_freed_mib.append(log.host_cache_peak_mib - cache)
        usage.unlogged_cache_mib = self._cache_limit() if log.host_cache_mib is None else None
        for device, reading in list(self._hosts.telemetry.latest.items()):
            usage.room_mib[device] = (reading["free"] - reading["floor"]) / MIB

        row = {str(resource): round(value, 2) for resource, value in values.items()}
        row["host cache"] = round(cache, 2)
        return row

    def _read_processes(self, cache_peak_mib: float) -> dict[Resource, float]:
        """Each process's own memory, files and threads. The server's prompt cache is no leak, so it is taken off."""
        launch = self._server.launch
        plans = {plan.name: plan for plan in launch.owned}
        if launch.router:
            plans[_ROUTER] = plans[SERVER]
        values = {}
        for name, plan in plans.items():
            used = self._server.deployment.processes[plan.name].usage(of_router=name == _ROUTER)
            memory = used["private"] / MIB
            if name == SERVER:
                memory -= cache_peak_mib
            values[Resource("memory", name, Device(plan.host).name)] = memory
            for kind in COUNTED:
                if kind in used:
                    values[Resource(kind, name)] = used[kind]
                else:
                    self.usage.not_counted.add(str(Resource(kind, name)))
        return values

    def _read_cards(self, already_read: set[str]) -> dict[Resource, float]:
        """The memory in use on each of the launch's devices, but for those named. A card is read as a whole."""
        values = {}
        for card in self._hosts.devices.floors(self._server.launch):
            if card in already_read:
                continue
            reading = self._hosts.telemetry.latest[card]
            users = " or ".join(self._processes_on(card))
            values[Resource(card, users, card)] = (reading["total"] - reading["free"]) / MIB
            if reading.get("foreign"):
                self.usage.shared_cards.add(card)
        return values

    def _processes_on(self, card: str) -> list[str]:
        names = []
        for plan in self._server.launch.owned:
            if any(device.name == card for device in self._hosts.devices.of(plan.config)):
                names.append(plan.name)
        return names

    def _cache_limit(self) -> float | None:
        """The MiB that the server's prompt cache in host memory may take, or None if it has no such cache."""
        limit = self._server.flags.number("--cache-ram")
        if limit == 0 or not self._server.abilities.knows("--cache-ram"):
            return None
        if limit is None:
            return _DEFAULT_CACHE_MIB
        return math.inf if limit < 0 else limit


def empty_slots(server: Server) -> None:
    """Waits for what clients that hung up have left running, and then empties the slots."""
    end = time.monotonic() + server.launch.rig.timeouts.stall
    with contextlib.suppress(NotApplicable):  # the server does not show its slots
        while busy_slot(server):
            if time.monotonic() > end:
                message = "a slot stays taken, with no client left"
                raise server.launch.fault(Finding(Cause.STALLED, message, SERVER, key="slot-stays-taken"))
            time.sleep(0.02)
    if erase_slots(server.deployment):
        return
    # This server cannot erase a slot, so one token overwrites each. In a unified cache, attention runs up to the last
    # cell in use. A slot's token may first land behind the others' cells, and the second round moves it to the front.
    for _ in range(2):
        for slot in range(server.slots):
            server.complete("A", 1, id_slot=slot, cache_prompt=False)
