"""The room on each device, and how much of it a boot took."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.devices import Device
from pytest_rig.hosts.link import Link
from pytest_rig.llama.placement import HOST, Buffers
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment


class HostUse(NamedTuple):
    """The MiB that our processes use on one host."""

    held: float = 0.0
    """The most that they have held since the boot, without files."""
    mapped: float = 0.0
    """The weights that they map from files."""


class MemoryMeter:
    """Measures a launch's memory. Everything is in MiB, by device."""

    def __init__(self, hosts: Hosts, launch: Launch, headroom: float) -> None:
        self._hosts = hosts
        self._launch = launch
        self.headroom = headroom
        self.floors = {name: floor / MIB for name, floor in hosts.devices.floors(launch).items()}
        self.idle = self.settle()
        """What was free before the first boot."""
        self.room = {name: self.idle[name] - floor - headroom for name, floor in self.floors.items()}
        """What a launch may take."""
        self._given_by_drivers: set[str] = set()
        """The devices whose memory a driver gives out. That shows in no process's own count."""
        hosts.sample()
        for process in launch.owned:
            if hosts.devices.gpus_of(process.config):
                self._note_gpu_process(process)

    def _note_gpu_process(self, process: ProcessPlan) -> None:
        """Adjusts the room of a process's devices to its managed memory or its ceiling."""
        for device in self._hosts.devices.of(process.config):
            name = device.name
            self._given_by_drivers.add(name)
            if device.gpu and process.has_managed_memory:  # it spills to the host, whose room then counts
                self.room.pop(name, None)
            elif process.config.ceiling and name in self.room:
                used_when_idle = self._hosts.telemetry.latest[name]["total"] / MIB - self.idle[name]
                under_ceiling = process.config.ceiling / MIB - used_when_idle - self.headroom
                self.room[name] = min(self.room[name], under_ceiling)

    def settle(self) -> dict[str, float]:
        """Waits until free memory has stopped coming back, and returns it."""
        devices = self._hosts.devices
        floors = devices.floors(self._launch)

        def drain(link: Link) -> dict[str, int]:
            seconds = self._launch.rig.timeouts.drain
            return link.agent.drain(floors=devices.floors_on(link.host, floors), seconds=seconds)

        free: dict[str, float] = {}
        for of_one_host in side_by_side(drain, self._hosts.reachable):
            free |= {name: size / MIB for name, size in of_one_host.items()}
        return free

    def room_now(self) -> dict[str, float]:
        """The room, less what other programs have taken since the search began. Nothing of ours may be loaded."""
        free = self.settle()
        return {name: room - max(0.0, self.idle[name] - free[name]) for name, room in self.room.items()}

    def use_of_hosts(self, deployment: Deployment, peaks_at_boot: Mapping[str, float]) -> dict[str, HostUse]:
        """What a live deployment uses of each host. `peaks_at_boot` has each process's peak, in bytes, once ready."""
        window = self._hosts.telemetry.open()
        self._hosts.sample()
        self._hosts.telemetry.close(window)
        watch.sync(deployment)
        weights_on_host = deployment.readings[SERVER].placement.get(HOST, Buffers()).model_mib

        found: dict[str, HostUse] = {}
        for plan in deployment.launch.owned:
            usage = deployment.processes[plan.name].usage()
            held = usage["private"] / MIB
            resident = window.metrics().get(f"rss_mib[{plan.name}]")
            of_files = max(0.0, resident.value - held) if resident else 0.0
            # A peak at boot is that of the model's file, which is mapped whole for a moment. Only a later one counts.
            if usage["peak"] > peaks_at_boot[plan.name]:
                held = max(held, usage["peak"] / MIB - of_files)
            mapped = min(of_files, weights_on_host) if plan.name == SERVER else 0.0

            host = Device(plan.host).name
            so_far = found.get(host, HostUse())
            found[host] = HostUse(so_far.held + held, so_far.mapped + mapped)
        return found

    def taken(
        self,
        free_before: Mapping[str, float],
        least_free: Mapping[str, float],
        free_at_end: Mapping[str, float],
        host_use: Mapping[str, HostUse],
    ) -> dict[str, float]:
        """What a boot took of each device. Call it as soon as the boot is stopped.

        On a card that is the deepest fall of its free memory. Other programs move a host's free memory, so there it is
        our processes' own count, or what comes back in the moment of their end if that is more.
        """
        free_after = self.settle()
        takes = {}
        for name, floor in self.floors.items():
            held, mapped = host_use.get(name, HostUse())
            if name in self._given_by_drivers:
                held = free_before[name] - least_free[name]
            came_back = min(free_before[name], free_after[name]) - free_at_end[name]
            held = max(held, came_back)
            # Mapped weights count as free, but must stay in memory to be of use, unless they never could.
            if mapped < self.idle[name]:
                held += max(0.0, mapped - floor)
            takes[name] = round(held, 1)
        return takes
