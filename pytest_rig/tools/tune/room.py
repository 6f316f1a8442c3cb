"""The room on each device, and how much of it a boot took."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.devices import Device
from pytest_rig.llama.placement import HOST, Buffers
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment


class Scale:
    """All in MiB, by device."""

    def __init__(self, hosts: Hosts, launch: Launch, headroom: float) -> None:
        self._hosts, self._launch, self.headroom = hosts, launch, headroom
        devices = hosts.devices
        self.floors = {name: floor / MIB for name, floor in devices.floors(launch).items()}
        self.idle = self.settle()
        self.room = {name: self.idle[name] - floor - headroom for name, floor in self.floors.items()}
        """What a launch may take."""
        self._of_drivers: set[str] = set()
        """What a driver gives out shows in no process's own count."""
        hosts.sample()
        for process in (process for process in launch.owned if devices.gpus_of(process.config)):
            for device in devices.of(process.config):
                self._of_drivers.add(device.name)
                if device.gpu and process.has_managed_memory:  # it spills to the host, whose room then counts
                    self.room.pop(device.name, None)
                elif process.config.ceiling and device.name in self.room:
                    used = hosts.telemetry.latest[device.name]["total"] / MIB - self.idle[device.name]
                    self.room[device.name] = min(self.room[device.name], process.config.ceiling / MIB - used - headroom)

    def settle(self) -> dict[str, float]:
        """Free memory, once it has stopped coming back."""
        hosts, floors = self._hosts, self._hosts.devices.floors(self._launch)
        seconds = self._launch.rig.timeouts.drain
        answers = side_by_side(
            lambda link: link.agent.drain(floors=hosts.devices.floors_on(link.host, floors), seconds=seconds),
            hosts.reachable,
        )
        return {name: free / MIB for answer in answers for name, free in answer.items()}

    def holdings(self, deployment: Deployment, peaks_at_boot: Mapping[str, float]) -> dict[str, tuple[float, float]]:
        """By host: the most that our processes have held since the boot, and the weights that they map from files."""
        hosts, found = self._hosts, dict[str, tuple[float, float]]()
        window = hosts.telemetry.open()
        hosts.sample()
        hosts.telemetry.close(window)
        watch.sync(deployment)
        weights = deployment.readings[SERVER].placement.get(HOST, Buffers()).model_mib
        for plan in deployment.launch.owned:
            usage, name = deployment.processes[plan.name].usage(), Device(plan.host).name
            resident = window.metrics().get(f"rss_mib[{plan.name}]")
            files = max(0.0, resident.value - usage["private"] / MIB) if resident else 0.0
            # A peak at boot is that of the model's file, which is mapped whole for a moment.
            passed = usage["peak"] / MIB - files if usage["peak"] > peaks_at_boot[plan.name] else 0.0
            held, mapped = found.get(name, (0.0, 0.0))
            mapped += min(files, weights) * (plan.name == SERVER)
            found[name] = held + max(usage["private"] / MIB, passed), mapped
        return found

    def taken(
        self,
        before: Mapping[str, float],
        least: Mapping[str, float],
        at_the_end: Mapping[str, float],
        holdings: Mapping[str, tuple[float, float]],
    ) -> dict[str, float]:
        """Call it as soon as the boot is stopped.

        Other programs move a host's free memory, so there it is our processes' own count, or what comes back in the
        moment of their end if that is more. Mapped weights count as free, but must stay in memory to be of use.
        """
        after, takes = self.settle(), {}
        for name, floor in self.floors.items():
            held, mapped = holdings.get(name, (0.0, 0.0))
            if name in self._of_drivers:
                held = before[name] - least[name]
            held = max(held, min(before[name], after[name]) - at_the_end[name])
            takes[name] = round(held + (max(0.0, mapped - floor) if mapped < self.idle[name] else 0), 1)
        return takes
