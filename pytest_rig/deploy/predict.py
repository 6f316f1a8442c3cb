"""Asks llama-fit-params what a launch will take, because a watcher can only react."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_rig.config.units import MIB, show_size
from pytest_rig.deploy.commands import Command, at_home, environment, model_flags
from pytest_rig.deploy.devices import Device
from pytest_rig.deploy.launch import Launch, ProcessPlan
from pytest_rig.deploy.site import Site
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.llama.programs import estimates_in
from pytest_rig.outcomes import Cause, Finding

_TOOL = ("llama-fit-params",)
_NOT_PASSED_ON = ("--fit", "-lv", "-v", "--log-file", "--log-disable", "--log-jsonl")


@dataclass
class Prediction:
    certain: collections.Counter[str] = field(default_factory=collections.Counter)
    """Bytes of weights and KV cache, by device."""
    compute: collections.Counter[str] = field(default_factory=collections.Counter)
    """The tool overestimates these, so they only ever warn."""
    doubt: str | None = None
    """Why the figures may be too high."""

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


def _doubt(launch: Launch) -> str | None:
    flags = launch.server.flags
    if any("GGML_CUDA_ENABLE_UNIFIED_MEMORY" in process.env for process in launch.owned):
        return "managed memory can spill to the host"
    if own := [flag.spelling for flag in flags if flag.spelling not in stock_flags()]:
        return f"llama-fit-params knows nothing of {own[0]}"
    if flags.value("--fit") == "on" or "--fit" in launch.server.unset:
        return "--fit may shrink it"
    if flags.switch("-kvu") and flags.number("-c") is None:
        return "the size of a shared KV cache is left to the server"
    return None


def _owners(site: Site, launch: Launch) -> list[tuple[ProcessPlan, Device | None]]:
    """RPC0, RPC1... in order; None for a device that is not ours."""
    owners: list[tuple[ProcessPlan, Device | None]] = []
    for worker in launch.workers:
        owners += [(worker, None)] if worker.attached else [(worker, d) for d in site.devices_of(worker.config)]
    return owners


def predict(site: Site, launch: Launch, endpoints: Mapping[str, str]) -> Prediction | None:
    """The workers must be up and idle. None where the build has no such tool, or the tool has no answer."""
    server = launch.server
    if not site.find_program(server, _TOOL):
        return None
    usage, binding = site.usage(server, _TOOL), site.binding(server, _TOOL)
    if not usage.knows("-fitp"):
        return None
    flags = model_flags(launch, endpoints).without(_NOT_PASSED_ON)
    known = Flags(tuple(flag for flag in flags if usage.knows(flag.spelling)))
    argv = [binding.program, *(at_home(word, binding.home) for word in known.argv), "-fitp", "on"]
    command = Command("llama-fit-params", server.host, argv, environment(server, binding))
    estimates = estimates_in(site.run(command, launch.rig.timeouts.stall).output)
    if not estimates:
        return None

    prediction = Prediction(doubt=_doubt(launch))
    owners, own = _owners(site, launch), site.devices_of(server.config)
    if "--rpc" in server.flags or any(name.startswith("RPC") and int(name[3:]) >= len(owners) for name in estimates):
        prediction.doubt = "its RPC devices cannot be matched with the rig's"
    mapped = (
        flags.switch("--mmap") is not False and flags.value("-lm") in (None, "auto", "mmap") and "--mlock" not in flags
    )
    for name, estimate in estimates.items():
        number = int("".join(filter(str.isdigit, name)) or 0)
        if name == "Host":
            device: Device | None = Device(server.host)
        elif name.startswith("RPC"):
            device = owners[number][1] if number < len(owners) else None
        else:
            device = own[min(number, len(own) - 1)] if name[-1].isdigit() else None
        if device:
            weights = 0 if name == "Host" and mapped else estimate.model_mib  # a mapped file counts as free memory
            prediction.certain[device.name] += (weights + estimate.context_mib) * MIB
            prediction.compute[device.name] += estimate.compute_mib * MIB
    return prediction
