"""Shows a Vulkan build only the cards that a floor guards.

Vulkan ignores CUDA's and ROCm's variables, and ggml takes every card that it finds. Only GGML_VK_VISIBLE_DEVICES
limits that. It lists positions in the Vulkan loader's own order, so the loader on the host has to be asked.

A discrete card that has no sensor, such as Intel's, is therefore hidden. To use one, a rig names it in that variable
and sets `memory = "unified"`. Only the host's memory is then guarded.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Sequence

from pytest_rig.agent import vulkan as lister
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts.devices import Devices, parse_pci_address
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Processes
from pytest_rig.plan.cards import ALL
from pytest_rig.plan.commands import Command
from pytest_rig.plan.launch import ProcessPlan

VARIABLE = "GGML_VK_VISIBLE_DEVICES"
NO_DEVICES = ","
"""ggml reads this as an empty list. Windows would take an empty variable for an unset one, which shows every card."""

_DRIVER_RANKS = {3: 1, 2: 2, 1: 3, 4: 1, 24: 2, 23: 100}
"""A card with two drivers is listed twice, and ggml takes the one that ranks lowest. By VkDriverId: RADV, AMDVLK and
AMD's proprietary driver; NVIDIA's and NVK; and Dozen, which runs on Direct3D."""
_UNRANKED = 50


def is_same_card(device: Json, gpu: Json) -> bool:
    """Tell whether a Vulkan device is this GPU of NVML or sysfs, by its UUID or its PCI address."""
    if device["uuid"] == gpu["uuid"].removeprefix("GPU-").replace("-", "").lower():
        return True
    return parse_pci_address(device["pci"]) == parse_pci_address(gpu["pci"])


def positions_of(gpus: Sequence[Json], listed: Sequence[Json]) -> list[int]:
    """Return the position in `listed` of each of the `gpus`, in their order. One that Vulkan lacks is left out."""
    positions = []
    for gpu in gpus:
        matches = [position for position, device in enumerate(listed) if is_same_card(device, gpu)]
        if matches:
            positions.append(_with_best_driver(matches, listed))
    return positions


def positions_with_host_memory(gpus: Sequence[Json], listed: Sequence[Json]) -> list[int]:
    """Return the position in `listed` of each card that uses the host's memory. `gpus` are all of the host's."""
    by_card: dict[str, list[int]] = {}
    for position, device in enumerate(listed):
        if _uses_host_memory(device, gpus):
            by_card.setdefault(device["uuid"], []).append(position)
    return [_with_best_driver(positions, listed) for positions in by_card.values()]


def _uses_host_memory(device: Json, gpus: Sequence[Json]) -> bool:
    return device["kind"] == "integrated" or any(gpu["unified"] and is_same_card(device, gpu) for gpu in gpus)


def _with_best_driver(positions: Sequence[int], listed: Sequence[Json]) -> int:
    return min(positions, key=lambda position: _DRIVER_RANKS.get(listed[position]["driver"], _UNRANKED))


class Vulkan:
    """Chooses the value of GGML_VK_VISIBLE_DEVICES for each process of a rig."""

    def __init__(
        self, rig: RigConfig, links: Mapping[str | None, Link], devices: Devices, processes: Processes
    ) -> None:
        self._rig = rig
        self._links = links
        self._devices = devices
        self._processes = processes
        self._listings: dict[tuple[str | None, str], list[Json]] = {}

    def variables(self, plan: ProcessPlan, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variable that hides every unguarded card from a process whose environment is otherwise `env`.

        A value in the launch's own `env` stays in force. Raises RigFault if that shows an unguarded card.
        """
        config = plan.config
        has_gpu = bool(config.gpu or config.memory)
        if plan.image:
            # A container is given only its own cards, and numbers them by itself.
            return {} if has_gpu or VARIABLE in plan.env else {VARIABLE: NO_DEVICES}
        if VARIABLE in plan.unset:
            raise self._refusal(plan, f"without {VARIABLE}, a Vulkan build uses cards that no floor guards")
        if VARIABLE in plan.env:
            self._check_users_choice(plan, env)
            return {}
        positions = []
        if config.gpu:
            positions = positions_of(self._devices.shown_to(config), self._list(plan, env))
            if config.gpu == (ALL,):  # production, which names no card, has them in the loader's order
                positions.sort()
        elif config.memory:
            positions = positions_with_host_memory(self._devices.gpus[plan.host], self._list(plan, env))
        return {VARIABLE: ",".join(map(str, positions)) or NO_DEVICES}

    def _check_users_choice(self, plan: ProcessPlan, env: Mapping[str, str]) -> None:
        """Raise RigFault unless every device that the launch's own value names is guarded."""
        value = plan.env[VARIABLE]
        if not value and self._links[plan.host].facts["conventions"]["folds_case"]:
            raise self._refusal(plan, f"on Windows an empty {VARIABLE} shows every card")
        for position in map(int, re.findall(r"[0-9]+", value)):
            listed = self._list(plan, env)
            # Given a position that does not exist, ggml uses no Vulkan device at all. But an empty listing may also
            # mean that we could not ask, and then we cannot tell what it would use.
            if position >= len(listed):
                raise self._refusal(plan, f"{VARIABLE} names device {position}, but Vulkan lists {len(listed)}")
            if not self._is_guarded(plan, listed[position]):
                name = listed[position]["name"]
                raise self._refusal(plan, f"{VARIABLE} names device {position} ({name}), which no floor guards")

    def _is_guarded(self, plan: ProcessPlan, device: Json) -> bool:
        """Tell whether one of the process's floors watches the memory of this Vulkan device."""
        config = plan.config
        host_gpus = self._devices.gpus[plan.host]
        if device["kind"] == "cpu":
            return True
        if config.gpu:
            return any(is_same_card(device, gpu) for gpu in self._devices.shown_to(config))
        if not config.memory:
            return False
        # Of a card that no sensor knows, we believe a user who both names it and calls its memory unified.
        has_sensor = any(is_same_card(device, gpu) for gpu in host_gpus)
        return _uses_host_memory(device, host_gpus) or not has_sensor

    def _refusal(self, plan: ProcessPlan, problem: str) -> RigFault:
        where = self._rig.where(self._rig.key_of(plan.config))
        fix = f"name the cards in `gpu`, and leave {VARIABLE} to pytest-rig"
        return unfit(Cause.FLOOR_UNMEASURABLE, f"{where}: {problem}", plan.name, fix=fix)

    def _list(self, plan: ProcessPlan, env: Mapping[str, str]) -> list[Json]:
        """Return the Vulkan devices that a process with this environment finds. Each environment is asked once."""
        # llama.cpp's own variables mean nothing to the loader, and tests change them often.
        loader_env = {name: value for name, value in env.items() if not name.startswith(("GGML_", "LLAMA_"))}
        key = (plan.host, json.dumps(loader_env, sort_keys=True))
        if key not in self._listings:
            self._listings[key] = self._ask_loader(plan, loader_env)
        return self._listings[key]

    def _ask_loader(self, plan: ProcessPlan, env: dict[str, str]) -> list[Json]:
        """Run the lister on the process's host. If Vulkan is absent, crashes or hangs, there are no devices."""
        python = self._links[plan.host].facts["python"]
        command = Command(plan.name, plan.host, [python, "-I", "-S", "-c", inspect.getsource(lister)], env)
        try:
            output = self._processes.run(command, timeout=30).output
        except RigFault as fault:
            if fault.finding.cause is not Cause.STALLED:
                raise
            return []
        answer = re.search(r"^vulkan devices: (\[.*\])", output, re.MULTILINE)  # drivers print warnings around it
        if answer is None:
            return []
        listed: list[Json] = json.loads(answer[1])
        return listed
