"""Asks llama-fit-params what a launch will take, because a watcher can only react."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.devices import Device
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.llama.overrides import PLACING
from pytest_rig.llama.programs import Estimate, estimates_in
from pytest_rig.plan.commands import Command, at_home, environment, model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.inputs import path_of

_TOOL = ("llama-fit-params",)
_NOT_PASSED_ON = ("--fit", "-lv", "-v", "--log-file", "--log-disable", "--log-jsonl")
_DEFAULT_SLOTS = 4
_OF_THE_DRAFT = {
    "-m": "-md",
    "-c": "-cd",
    "-ngl": "-ngld",
    "-dev": "-devd",
    "-ctk": "-ctkd",
    "-ctv": "-ctvd",
    "-ot": "-otd",
}
"""The server's flag for a draft model, by the flag that says the same of a main one."""


@dataclass
class Prediction:
    certain: collections.Counter[str] = field(default_factory=collections.Counter)
    """Bytes of weights and KV cache, by device."""
    compute: collections.Counter[str] = field(default_factory=collections.Counter)
    """The tool overestimates these, so they only ever warn."""
    doubt: str | None = None
    """Why the figures may be too high."""
    left_out: list[str] = field(default_factory=list)
    """Why they may be too low."""

    def against(self, free: Mapping[str, int], floors: Mapping[str, int]) -> tuple[list[Finding], list[str]]:
        """Refusals and warnings. A floor of 0 is a device that is oversubscribed on purpose."""
        refusals, warnings = [], []
        for name, floor in floors.items():
            need, most = self.certain[name], self.certain[name] + self.compute[name]
            if floor and most and free[name] - most < floor:
                sure = free[name] - need < floor and not self.doubt
                text = f"{show_size(need if sure else most)} of {name}, which has {show_size(free[name])} free"
                text = f"the launch is predicted to take {text} and a floor of {show_size(floor)}"
                if sure:
                    refusals.append(Finding(Cause.FLOOR_BREACHED, f"{text}; it was not loaded", blameless=True))
                else:
                    warnings.append(f"{text}; not refused, since {self.doubt or 'compute buffers are overestimated'}")
        return refusals, warnings


def _doubt(hosts: Hosts, launch: Launch) -> str | None:
    server, flags = launch.server, launch.server.settings
    if any(process.has_managed_memory for process in launch.owned):
        return "managed memory can spill to the host"
    if own := [flag.spelling for flag in flags if flag.spelling not in stock_flags()]:
        return f"llama-fit-params knows nothing of {own[0]}"
    can_offload = launch.workers or hosts.devices.gpus_of(server.config)
    fits = flags.value("--fit") != "off" and ("--fit" in flags or hosts.programs.abilities(server).fits_unasked)
    if fits and any(flag == "-c" or can_offload for flag in server.left_to_fit) and not _pool(flags):
        return "--fit may shrink it"
    return None


def _pool(flags: Flags) -> int | None:
    """The context that `--kv-unified-per-slot` sets, where `-c` does not."""
    each = flags.number("--kv-unified-per-slot")
    return each * _slots(flags) if each and flags.number("-c") is None else None


def _slots(flags: Flags) -> int:
    return max(flags.number("-np") or 0, 0) or _DEFAULT_SLOTS


def _as_the_server(flags: Flags) -> Flags:
    """The server has defaults of its own, of which the tool knows nothing."""
    words = ["-np", str(_slots(flags)), *(["-c", str(_pool(flags))] if _pool(flags) else [])]
    return flags.without(_NOT_PASSED_ON).then(Flags.parse(words))


def _as_the_draft(flags: Flags) -> Flags:
    own = [(flag, value) for flag, name in _OF_THE_DRAFT.items() if (value := flags.value(name)) is not None]
    kept = flags.without([*_OF_THE_DRAFT.keys() - {"-m", "-c", "-dev"}, *PLACING, "--lora", "--lora-scaled"])
    return kept.then(Flags.parse([word for pair in own for word in pair]))


class _Devices:
    """llama.cpp's names for the devices of a launch."""

    def __init__(self, hosts: Hosts, launch: Launch) -> None:
        self.host, self._own = Device(launch.server.host), hosts.devices.of(launch.server.config)
        self._gpus = len(hosts.devices.gpus_of(launch.server.config))
        self._remote: list[Device | None] = []
        """RPC0, RPC1... in order; None for one that is not ours."""
        for worker in launch.workers:
            self._remote += [None] if worker.attached else hosts.devices.of(worker.config)

    def named(self, name: str) -> Device | None:
        """Raises LookupError for one that the rig does not have."""
        match = re.fullmatch(r"([A-Za-z]+?)(\d*)", name)
        if match and match[1] == "Host":
            return self.host
        if match and match[1] == "RPC":
            return self._remote[int(match[2] or 0)]
        if match and match[2]:
            return self._own[min(int(match[2]), len(self._own) - 1)]
        raise LookupError(name)

    def in_split(self, flags: Flags) -> list[str]:
        usual = [*(f"RPC{n}" for n in range(len(self._remote))), *(f"GPU{n}" for n in range(self._gpus))]
        return [name for name in (flags.value("-dev") or ",".join(usual)).split(",") if name not in ("", "none")]

    def shares(self, name: str, flags: Flags) -> list[tuple[Device | None, float]]:
        """Under `-sm tensor` the tool gives one sum for all devices, which `-ts` divides."""
        if not name.startswith("Meta"):
            return [(self.named(name), 1.0)]
        names = self.in_split(flags)
        given = [float(share) for share in re.findall(r"[\d.]+", flags.value("-ts") or "")][: len(names)]
        weights = given if any(given) else [1.0] * len(names)
        return [(self.named(each), weight / sum(weights)) for each, weight in zip(names, weights, strict=False)]

    def of_the_projector(self, flags: Flags) -> Device | None:
        """The first GPU that llama.cpp knows: one of the server's own, else a worker's."""
        if flags.switch("--mmproj-offload") is False or flags.value("-mmdev") in ("none", "CPU"):
            return self.host
        if chosen := flags.value("-mmdev"):
            return self.named(chosen)
        return self._own[0] if self._gpus or not self._remote else self._remote[0]


def split_devices(hosts: Hosts, launch: Launch) -> list[Device | None]:
    """In the order of `-ts`. Raises LookupError if `-dev` names one that the rig does not have."""
    devices = _Devices(hosts, launch)
    return [devices.named(name) for name in devices.in_split(launch.server.settings)]


def _estimates(hosts: Hosts, launch: Launch, flags: Flags) -> dict[str, Estimate]:
    server = launch.server
    abilities, binding = hosts.programs.abilities(server, _TOOL), hosts.programs.binding(server, _TOOL)
    known = Flags(tuple(flag for flag in flags if abilities.knows(flag.spelling)))
    argv = [binding.program, *(at_home(word, binding.home) for word in known.argv), "-fitp", "on"]
    command = Command("llama-fit-params", server.host, argv, environment(server, binding))
    return estimates_in(hosts.programs.run(server, command, launch.rig.timeouts.stall).output)


def _add(prediction: Prediction, estimates: Mapping[str, Estimate], devices: _Devices, flags: Flags) -> None:
    mapped = (
        flags.switch("--mmap") is not False and flags.value("-lm") in (None, "auto", "mmap") and "--mlock" not in flags
    )
    for name, estimate in estimates.items():
        try:
            shares = devices.shares(name, flags)
        except LookupError:
            prediction.left_out.append(f"{name}, which is none of the rig's devices")
            continue
        weights = 0 if name == "Host" and mapped else estimate.model_mib  # a mapped file counts as free memory
        for device, share in shares:
            if device:
                prediction.certain[device.name] += round(share * (weights + estimate.context_mib) * MIB)
                prediction.compute[device.name] += estimate.compute_mib * MIB


def predict(hosts: Hosts, launch: Launch, endpoints: Mapping[str, str]) -> Prediction | None:
    """The workers must be up and idle. None where the build has no such tool, or the tool has no answer."""
    server = launch.server
    if not hosts.programs.launcher(server).find(_TOOL) or not hosts.programs.abilities(server, _TOOL).knows("-fitp"):
        return None
    flags = _as_the_server(model_flags(launch, endpoints).with_variables(server.env))
    if not (estimates := _estimates(hosts, launch, flags)):
        return None
    prediction, devices = Prediction(doubt=_doubt(hosts, launch)), _Devices(hosts, launch)
    if "--rpc" in server.flags:
        prediction.doubt = "its RPC devices cannot be matched with the rig's"
    _add(prediction, estimates, devices, flags)

    if "-md" in flags:
        draft = _as_the_draft(flags)
        estimates = _estimates(hosts, launch, draft)
        _add(prediction, estimates, devices, draft)
        prediction.left_out += [] if estimates else ["the draft model, for which llama-fit-params has no answer"]
    elif "mtp" in (flags.value("--spec-type") or ""):
        prediction.left_out.append("the cache of the model's own draft layers")
    if projector := flags.value("--mmproj"):
        (facts,) = hosts.links[server.host].agent.inspect(paths=[path_of(hosts, server.host, projector)])
        with contextlib.suppress(LookupError):
            if facts and (device := devices.of_the_projector(flags)):
                prediction.certain[device.name] += facts["size"]
    return prediction
