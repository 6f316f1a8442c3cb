"""Which GPU a rig means, and which memory each floor guards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig, ServerProcess, WorkerProcess
from pytest_rig.core.outcomes import Cause, unfit
from pytest_rig.plan.launch import Launch

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?")


def _pci(text: str) -> tuple[int, str, str] | None:
    match = _PCI.fullmatch(text.lower())
    return (int(match[1] or "0", 16), match[2], match[3] or "0") if match else None


def find_gpu(wanted: str, gpus: Sequence[Json]) -> Json:
    """By UUID, PCI address, index or a unique part of the name. Raises LookupError with the reason."""
    if wanted.upper().startswith(("GPU-", "AMD-")):
        found = [gpu for gpu in gpus if gpu["uuid"].upper().startswith(wanted.upper())]
    elif _pci(wanted):
        found = [gpu for gpu in gpus if _pci(gpu["pci"]) == _pci(wanted)]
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


def visibility(gpus: Sequence[Json]) -> dict[str, str]:
    """By UUID, because NVML's index is not CUDA's."""
    nvidia = [gpu["uuid"] for gpu in gpus if gpu["vendor"] == "nvidia"]
    amd = [
        gpu["uuid"] if gpu["uuid"].startswith("GPU-") else str(gpu["index"]) for gpu in gpus if gpu["vendor"] == "amd"
    ]
    return {"CUDA_VISIBLE_DEVICES": ",".join(nvidia)} if nvidia else {"ROCR_VISIBLE_DEVICES": ",".join(amd)}


@dataclass(frozen=True)
class Device:
    """Memory under a floor: a GPU's own, or a host's."""

    host: str | None
    gpu: Json | None = None

    @property
    def name(self) -> str:
        if self.gpu is None:
            kind = "host"
        else:
            kind = f"{'gpu' if self.gpu['vendor'] == 'nvidia' else 'amd'}{self.gpu['index']}"
        return f"{kind}@{self.host}" if self.host else kind


class Devices:
    def __init__(self, rig: RigConfig) -> None:
        self.gpus: dict[str | None, list[Json]] = {}
        """By host."""
        self._rig = rig
        self._nvml_trouble: dict[str | None, str | None] = {}

    def learn(self, host: str | None, found: Json) -> None:
        self.gpus[host], self._nvml_trouble[host] = found["gpus"], found["nvml"]

    def gpus_of(self, process: ServerProcess | WorkerProcess) -> list[Json]:
        gpus = self.gpus[process.host]
        try:
            return [find_gpu(wanted, gpus) for wanted in process.gpu] or (gpus if process.memory else [])
        except LookupError as error:
            problem = f"{self._rig.where(f'{self._rig.key_of(process)}.gpu')}: {error}"
            problem += "" if gpus else f" (NVML: {self._nvml_trouble[process.host]})"
            fix = None if gpus else "run this rig on its own machine"
            raise unfit(Cause.FLOOR_UNMEASURABLE, problem, process.name, fix=fix) from None

    def is_unified(self, process: ServerProcess | WorkerProcess) -> bool:
        return process.memory == "unified" or any(gpu["unified"] for gpu in self.gpus_of(process))

    def of(self, process: ServerProcess | WorkerProcess) -> list[Device]:
        own = [] if self.is_unified(process) else [Device(process.host, gpu) for gpu in self.gpus_of(process)]
        return own or [Device(process.host)]

    def user_of(self, host: str | None, device: str) -> str | None:
        here = self._rig.owned_on(host)
        users = [process for process in here if device in (each.name for each in self.of(process))]
        return next((process.name for process in users or here), None)

    def watch_list(self, host: str | None) -> list[Json]:
        here = self._rig.owned_on(host)
        unified = [process for process in here if self.is_unified(process)]
        shared = {gpu["uuid"]: gpu for process in unified for gpu in self.gpus_of(process)}
        devices = {device.name: device for process in here for device in self.of(process) if device.gpu}
        return [
            {"name": Device(host).name, "gpu": None, "unified": bool(unified), "unified_gpus": list(shared.values())},
            *({"name": name, "gpu": d.gpu, "unified": False, "unified_gpus": []} for name, d in devices.items()),
        ]

    def floors(self, launch: Launch) -> dict[str, int]:
        """By device. Of processes that share one, the highest floor counts.

        Managed memory fills a card and then pages to the host, so it is the host's memory that can run out.
        """
        floors: dict[str, int] = {}
        for process in launch.owned:
            for device in self.of(process.config):
                floor = 0 if device.gpu and process.has_managed_memory else process.floor
                floors[device.name] = max(floors.get(device.name, 0), floor)
                if device.gpu:
                    memory = Device(process.host).name
                    floors[memory] = max(floors.get(memory, 0), launch.host_floor)
        return floors

    def floors_on(self, host: str | None, floors: Mapping[str, int]) -> dict[str, int]:
        return {device["name"]: floors.get(device["name"], 0) for device in self.watch_list(host)}

    def with_foreign(self, readings: Mapping[str, Json], running: Sequence[str]) -> dict[str, Json]:
        """NVML's pids mean nothing in a container, so others' processes are told from ours by number alone."""
        on_gpus = [p for p in self._rig.processes if p.gpu or p.memory for name in running if name == p.name]
        ours = [device.name for process in on_gpus for device in self.of(process)]
        return {
            name: reading | ({"foreign": max(0, reading["clients"] - ours.count(name))} if "clients" in reading else {})
            for name, reading in readings.items()
        }
