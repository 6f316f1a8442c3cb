"""Which GPU a rig means, and which memory each floor guards.

ROCm's order of cards is assumed to be that of sysfs. CUDA_DEVICE_ORDER is ignored if only a variant sets it. With `gpu
= "all"`, an integrated GPU that is used beside a card has only the host's floor.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig, ServerProcess, WorkerProcess
from pytest_rig.core.outcomes import Cause, unfit
from pytest_rig.plan.cards import ALL
from pytest_rig.plan.launch import Launch, ProcessPlan

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?")
_BACKEND_NAME = re.compile(r"(CUDA|ROCm)([0-9]{1,2})", re.IGNORECASE)
_NO_NVIDIA_DRIVER = re.compile("Not Found|Not Loaded|No module")
"""What NVML answers on a host that has no NVIDIA card in use."""


def parse_pci_address(text: str) -> tuple[int, str, str] | None:
    """Return the domain, "bus:slot" and function of a PCI address, however it is spelt. None if it is not one."""
    match = _PCI.fullmatch(text.lower())
    if match is None:
        return None
    domain, bus_and_slot, function = match.groups(default="0")
    return int(domain, 16), bus_and_slot, function


def find_gpu(wanted: str, gpus: Sequence[Json]) -> Json:
    """Return the GPU with this UUID, PCI address, index or part of its name. Raises LookupError unless there is one.

    For a name such as CUDA1, `gpus` must be in CUDA's order.
    """
    wanted = re.sub(r"^(CUDA|ROCm)(?=GPU-)", "", wanted)  # from CUDA${CARD}, where the variable holds a UUID
    amd_cards = [gpu for gpu in gpus if gpu.get("vendor") == "amd"]
    # Each vendor counts from 0. A number means NVIDIA's where there are any, and HIP obeys CUDA's variables too.
    counted = [gpu for gpu in gpus if gpu not in amd_cards] or amd_cards
    if backend_name := _BACKEND_NAME.fullmatch(wanted):
        cards = counted if backend_name[1].upper() == "CUDA" else amd_cards
        found = cards[int(backend_name[2]) :][:1]
    elif wanted.upper().startswith(("GPU-", "AMD-")):
        found = [gpu for gpu in gpus if gpu["uuid"].upper().startswith(wanted.upper())]
    elif parse_pci_address(wanted):
        found = [gpu for gpu in gpus if parse_pci_address(gpu["pci"]) == parse_pci_address(wanted)]
    elif re.fullmatch(r"[0-9]{1,2}", wanted):
        found = [gpu for gpu in (*counted, *amd_cards) if gpu["index"] == int(wanted)][:1]
    else:
        found = [gpu for gpu in gpus if wanted.lower() in gpu["name"].lower()]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{gpu['index']}: {gpu['name']} ({gpu['uuid']})" for gpu in found or gpus)
    if found:
        raise LookupError(f"{wanted!r} fits {len(found)} GPUs; name one by its UUID: {listed}")
    raise LookupError(f"no GPU is {wanted!r}; the host has {listed or 'none'}")


def follows_cuda(process: ServerProcess | WorkerProcess) -> bool:
    """Tell whether CUDA's numbering decides which cards a process gets, or their order."""
    return process.gpu_order == "cuda" or any(name == ALL or name.upper().startswith("CUDA") for name in process.gpu)


def _is_integrated(gpu: Json) -> bool:
    return bool(gpu["unified"] or gpu.get("has_memory_set_aside"))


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
        self.cuda_orders: dict[str, list[str] | str] = {}
        """For each process that `follows_cuda`, by name: the UUIDs in CUDA's order, or why that is unknown."""
        self._rig = rig
        self._nvml_errors: dict[str | None, str | None] = {}

    def learn(self, host: str | None, found: Json) -> None:
        """Keep an agent's answer to `gpus`."""
        self.gpus[host] = found["gpus"]
        self._nvml_errors[host] = found["nvml"]

    def shown_to(self, process: ServerProcess | WorkerProcess) -> list[Json]:
        """Return the GPUs that a process's `gpu` names, in its order, or all of its host's if it has only `memory`.

        Raises RigFault if a name fits no GPU, or several, or if the order cannot be known.
        """
        if not process.gpu:
            return self.gpus[process.host] if process.memory else []
        try:
            return self._named_gpus(process)
        except LookupError as error:
            key = f"{self._rig.key_of(process)}.gpu"
            problem = f"{self._rig.where(key)}: {error}"
            fix = None
            if not self.gpus[process.host]:
                problem += f" (NVML: {self._nvml_errors[process.host]})"
                fix = "run this rig on its own machine"
            raise unfit(Cause.FLOOR_UNMEASURABLE, problem, process.name, fix=fix) from None

    def _named_gpus(self, process: ServerProcess | WorkerProcess) -> list[Json]:
        order = self.cuda_orders.get(process.name, [])
        if isinstance(order, str):
            raise LookupError(f"CUDA does not say how it numbers the cards ({order}); list them by UUID or name")
        places = {uuid: place for place, uuid in enumerate(order)}
        host_gpus = sorted(self.gpus[process.host], key=lambda gpu: places.get(gpu["uuid"], len(places)))
        if process.gpu == (ALL,):
            nvml_error = self._nvml_errors[process.host]
            if nvml_error and not _NO_NVIDIA_DRIVER.search(nvml_error):
                raise LookupError(f"the host's NVIDIA cards cannot be listed: {nvml_error}")
            return host_gpus
        named = [find_gpu(wanted, host_gpus) for wanted in process.gpu]
        return sorted(named, key=host_gpus.index) if process.gpu_order == "cuda" else named

    def gpus_of(self, process: ServerProcess | WorkerProcess) -> list[Json]:
        """Return the GPUs that a process uses. Of all, llama.cpp takes an integrated one only for lack of others."""
        shown = self.shown_to(process)
        if process.gpu == (ALL,):
            return [gpu for gpu in shown if not _is_integrated(gpu)] or shown
        return shown

    def least_in_use(self, plan: ProcessPlan) -> int:
        """Return how many GPUs must hold a process's weights, if it is to be the launch that the rig describes."""
        gpus = self.gpus_of(plan.config)
        settings = plan.settings
        if plan.config.gpu == (ALL,):
            if re.fullmatch(r"RPC\d+(,RPC\d+)*", settings.value("--device") or ""):
                return 0
            # Many a CPU comes with graphics that nobody means to use.
            only_graphics = all(_is_integrated(gpu) and gpu["vendor"] == "amd" for gpu in gpus)
            if settings.value("-ngl") == "0" or (only_graphics and "-ngl" not in settings):
                return 0
        if not plan.config.gpu or plan.config.gpu == (ALL,) or settings.value("-sm") == "none":
            return min(1, len(gpus))
        # A card may be shown only so that the number of a later one holds.
        chosen = _BACKEND_NAME.findall(settings.value("--device") or "")
        return len(chosen or gpus)

    def _has_own_floor(self, process: ServerProcess | WorkerProcess, gpu: Json) -> bool:
        """Tell whether one of a process's GPUs has memory apart from the host's.

        `memory = "unified"` overrules a card's sensor, unless there is an integrated GPU that it can mean.
        """
        if gpu["unified"]:
            return False
        return process.memory != "unified" or any(map(_is_integrated, self.gpus_of(process)))

    def is_unified(self, process: ServerProcess | WorkerProcess) -> bool:
        """Tell whether a process has a GPU with no memory but the host's."""
        gpus = self.gpus_of(process)
        if not gpus:
            return process.memory == "unified"
        return not all(self._has_own_floor(process, gpu) for gpu in gpus)

    def of(self, process: ServerProcess | WorkerProcess) -> list[Device]:
        """Return the devices that a process's `floor` guards: its cards that have memory, or else its host."""
        devices = [Device(process.host, gpu) for gpu in self.gpus_of(process) if self._has_own_floor(process, gpu)]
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
                if self._has_own_floor(process, gpu):
                    cards[Device(host, gpu).name] = gpu
                    is_unified = is_unified or _is_integrated(gpu)  # it takes the host's memory too, and as quickly
                else:
                    unified_gpus[gpu["uuid"]] = gpu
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
