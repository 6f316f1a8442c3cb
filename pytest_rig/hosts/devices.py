"""Which GPU a rig means, and which memory each floor guards."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig, ServerProcess, WorkerProcess
from pytest_rig.core.outcomes import Cause, unfit
from pytest_rig.plan.launch import Launch

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?")


def parse_pci_address(text: str) -> tuple[int, str, str] | None:
    """Return the domain, "bus:slot" and function of a PCI address, however it is spelt. None if it is not one."""
    match = _PCI.fullmatch(text.lower())
    if match is None:
        return None
    domain, bus_and_slot, function = match.groups(default="0")
    return int(domain, 16), bus_and_slot, function


def find_gpu(wanted: str, gpus: Sequence[Json]) -> Json:
    """Return the GPU with this UUID, PCI address, index or part of its name. Raises LookupError unless there is one."""
    if wanted.upper().startswith(("GPU-", "AMD-")):
        found = [gpu for gpu in gpus if gpu["uuid"].upper().startswith(wanted.upper())]
    elif parse_pci_address(wanted):
        found = [gpu for gpu in gpus if parse_pci_address(gpu["pci"]) == parse_pci_address(wanted)]
    elif re.fullmatch(r"[0-9]{1,2}", wanted):
        found = [gpu for gpu in gpus if gpu["index"] == int(wanted)]
    else:
        found = [gpu for gpu in gpus if wanted.lower() in gpu["name"].lower()]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{gpu['index']}: {gpu['name']} ({gpu['uuid']})" for gpu in found or gpus)
    if found:
        raise LookupError(f"{wanted!r} fits {len(found)} GPUs; name one by its UUID: {listed}")
    raise LookupError(f"no GPU is {wanted!r}; the host has {listed or 'none'}")


def visibility(gpus: Sequence[Json], host_gpus: Sequence[Json] = (), *, in_container: bool = False) -> dict[str, str]:
    """Return the variables that show CUDA and ROCm these cards, and hide the rest of `host_gpus`.

    Cards are named by UUID, because NVML's index is not CUDA's. An AMD card that has none is named by its index.
    """
    nvidia = [gpu["uuid"] for gpu in gpus if gpu["vendor"] == "nvidia"]
    amd_cards = [gpu for gpu in gpus if gpu["vendor"] == "amd"]
    amd_indices = sorted(gpu["index"] for gpu in amd_cards)
    amd = []
    for gpu in amd_cards:
        index = amd_indices.index(gpu["index"]) if in_container else gpu["index"]  # a container has only its own
        amd.append(gpu["uuid"] if gpu["uuid"].startswith("GPU-") else str(index))

    vendors = {gpu["vendor"] for gpu in (*gpus, *host_gpus)}
    variables = {}
    if "nvidia" in vendors:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(nvidia)
    if "amd" in vendors:
        variables["ROCR_VISIBLE_DEVICES"] = ",".join(amd)
    if amd and "nvidia" in vendors:
        # HIP obeys CUDA's variable too, unless it has its own. That counts among the cards that ROCR's leaves.
        variables["HIP_VISIBLE_DEVICES"] = ",".join(str(position) for position in range(len(amd)))
    return variables


@dataclass(frozen=True)
class Device:
    """Memory under a floor: a GPU's own, or a host's."""

    host: str | None
    gpu: Json | None = None

    @property
    def name(self) -> str:
        """As in reports and metrics: "host", "gpu0" or "amd1", followed by "@HOST" unless it is on this machine."""
        if self.gpu is None:
            kind = "host"
        elif self.gpu["vendor"] == "nvidia":
            kind = f"gpu{self.gpu['index']}"
        else:
            kind = f"amd{self.gpu['index']}"
        return f"{kind}@{self.host}" if self.host else kind


class Devices:
    """Matches what rigs.toml says of each process's memory with the GPUs that the agents found."""

    def __init__(self, rig: RigConfig) -> None:
        self.gpus: dict[str | None, list[Json]] = {}
        """By host."""
        self._rig = rig
        self._nvml_errors: dict[str | None, str | None] = {}

    def learn(self, host: str | None, found: Json) -> None:
        """Keep an agent's answer to `gpus`."""
        self.gpus[host] = found["gpus"]
        self._nvml_errors[host] = found["nvml"]

    def gpus_of(self, process: ServerProcess | WorkerProcess) -> list[Json]:
        """Return the GPUs that a process's `gpu` names, or all of its host's if it has only `memory`.

        Raises RigFault if a name fits no GPU, or several.
        """
        host_gpus = self.gpus[process.host]
        if not process.gpu:
            return host_gpus if process.memory else []
        try:
            return [find_gpu(wanted, host_gpus) for wanted in process.gpu]
        except LookupError as error:
            key = f"{self._rig.key_of(process)}.gpu"
            problem = f"{self._rig.where(key)}: {error}"
            fix = None
            if not host_gpus:
                problem += f" (NVML: {self._nvml_errors[process.host]})"
                fix = "run this rig on its own machine"
            raise unfit(Cause.FLOOR_UNMEASURABLE, problem, process.name, fix=fix) from None

    def is_unified(self, process: ServerProcess | WorkerProcess) -> bool:
        """Tell whether a process's GPU uses the host's memory."""
        return process.memory == "unified" or any(gpu["unified"] for gpu in self.gpus_of(process))

    def of(self, process: ServerProcess | WorkerProcess) -> list[Device]:
        """Return the devices that a process's `floor` guards: its cards that have memory, or else its host."""
        devices = []
        if process.memory != "unified":
            devices = [Device(process.host, gpu) for gpu in self.gpus_of(process) if not gpu["unified"]]
        if not devices or self.is_unified(process):
            devices.append(Device(process.host))
        return devices

    def user_of(self, host: str | None, device: str) -> str | None:
        """Return the name of the first process that uses a device, or else that of the first on its host."""
        processes = self._rig.owned_on(host)
        for process in processes:
            if any(own.name == device for own in self.of(process)):
                return process.name
        return processes[0].name if processes else None

    def watch_list(self, host: str | None) -> list[Json]:
        """Return the devices that a host's agent must poll: the host's memory first, and then each card of ours."""
        is_unified = False
        unified_gpus = {}
        cards = {}
        for process in self._rig.owned_on(host):
            is_unified = is_unified or self.is_unified(process)
            for gpu in self.gpus_of(process):
                if process.memory == "unified" or gpu["unified"]:
                    unified_gpus[gpu["uuid"]] = gpu
                else:
                    cards[Device(host, gpu).name] = gpu
        watched: list[Json] = [
            {"name": Device(host).name, "gpu": None, "unified": is_unified, "unified_gpus": list(unified_gpus.values())}
        ]
        for name, gpu in cards.items():
            watched.append({"name": name, "gpu": gpu, "unified": False, "unified_gpus": []})
        return watched

    def floors(self, launch: Launch) -> dict[str, int]:
        """Return a launch's floors in bytes, by device. Of processes that share a device, the highest floor counts."""
        floors: dict[str, int] = {}

        def raise_floor(device: Device, floor: int) -> None:
            floors[device.name] = max(floors.get(device.name, 0), floor)

        for process in launch.owned:
            for device in self.of(process.config):
                if device.gpu is None:
                    raise_floor(device, process.floor)
                    continue
                # Managed memory fills a card and then pages to the host, so only the host's memory can run out.
                raise_floor(device, 0 if process.has_managed_memory else process.floor)
                raise_floor(Device(process.host), launch.host_floor)
        return floors

    def floors_on(self, host: str | None, floors: Mapping[str, int]) -> dict[str, int]:
        """Return the floor of each device that a host's agent polls, with 0 for one that `floors` lacks."""
        return {device["name"]: floors.get(device["name"], 0) for device in self.watch_list(host)}

    def with_foreign_counts(self, readings: Mapping[str, Json], running: Sequence[str]) -> dict[str, Json]:
        """Return the readings, with each card's number of `foreign` processes. `running` names ours.

        NVML's pids mean nothing in a container, so it is the card's number of clients less our own.
        """
        ours: collections.Counter[str] = collections.Counter()
        for process in self._rig.processes:
            if (process.gpu or process.memory) and process.name in running:
                for device in self.of(process):
                    ours[device.name] += running.count(process.name)
        completed = {}
        for name, reading in readings.items():
            completed[name] = dict(reading)
            if "clients" in reading:
                completed[name]["foreign"] = max(0, reading["clients"] - ours[name])
        return completed
