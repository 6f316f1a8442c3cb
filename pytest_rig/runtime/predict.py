"""Asks llama-fit-params what a launch will take, because a floor can only react once the memory is gone."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.config.fields import split_arguments
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.devices import Device
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.llama.overrides import PLACING
from pytest_rig.llama.programs import Estimate, estimates_in
from pytest_rig.plan.commands import Command, environment, model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.inputs import path_of

_TOOL = ("llama-fit-params",)
_NOT_PASSED_ON = ("--fit", "-lv", "-v", "--log-file", "--log-disable", "--log-jsonl")
_DEFAULT_SLOTS = 4
_DRAFT_FLAGS = {
    "-m": "-md",
    "-c": "-cd",
    "-ngl": "-ngld",
    "-dev": "-devd",
    "-ctk": "-ctkd",
    "-ctv": "-ctvd",
    "-ot": "-otd",
}
"""The server's flag for a draft model, by the flag that says the same of a main one."""
_NOT_INHERITED_BY_A_DRAFT = ("-ngl", "-ctk", "-ctv", *PLACING, "--lora", "--lora-scaled")


@dataclass
class Prediction:
    """The memory that a launch will take, by device name."""

    certain: collections.Counter[str] = field(default_factory=collections.Counter)
    """Bytes of weights and KV cache."""
    compute: collections.Counter[str] = field(default_factory=collections.Counter)
    """Bytes of compute buffers. The tool overestimates these, so they only ever warn."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a device's figure may be too high."""
    left_out: list[str] = field(default_factory=list)
    """What could not be counted, and so may make the figures too low."""

    def against(self, free: Mapping[str, int], floors: Mapping[str, int]) -> tuple[list[Finding], list[str]]:
        """Compare with each device's free bytes and floor. Returns refusals for sure overruns, and warnings."""
        refusals = []
        warnings = []
        for name, floor in floors.items():
            room = free[name] - floor
            least = self.certain[name]
            most = least + self.compute[name]
            # A floor of 0 is a device that is oversubscribed on purpose.
            if not floor or not most or most <= room:
                continue
            limits = f"of {name}, which has {show_size(free[name])} free and a floor of {show_size(floor)}"
            if least > room and name not in self.doubts:
                message = f"the launch is predicted to take {show_size(least)} {limits}; it was not loaded"
                refusals.append(Finding(Cause.FLOOR_BREACHED, message, blameless=True))
            else:
                doubt = self.doubts.get(name, "compute buffers are overestimated")
                message = f"the launch is predicted to take {show_size(most)} {limits}; not refused, since {doubt}"
                warnings.append(message)
        return refusals, warnings


class _DeviceNames:
    """Translates llama.cpp's names for the devices of a launch into ours. None stands for an attached worker's."""

    def __init__(self, hosts: Hosts, launch: Launch) -> None:
        self._host = Device(launch.server.host)
        self._of_server = hosts.devices.of(launch.server.config)
        self._gpu_count = len(hosts.devices.gpus_of(launch.server.config))
        self._of_workers: list[Device | None] = []
        """RPC0, RPC1... in order."""
        for worker in launch.workers:
            self._of_workers += [None] if worker.attached else hosts.devices.of(worker.config)

    def named(self, name: str) -> Device | None:
        """The device called Host, RPC1, CUDA0 or the like. Raises LookupError for one that the rig does not have."""
        match = re.fullmatch(r"([A-Za-z]+?)(\d*)", name)
        if not match:
            raise LookupError(name)
        backend, number = match.groups()
        if backend == "Host":
            return self._host
        if backend == "RPC":
            return self._of_workers[int(number or 0)]
        if not number:
            raise LookupError(name)
        # All the GPUs of a process with unified memory are one device to us.
        return self._of_server[min(int(number), len(self._of_server) - 1)]

    def in_split(self, flags: Flags) -> list[str]:
        """The names of the devices over which the model is split, in the order of `-ts`."""
        if chosen := flags.value("-dev"):
            return [name for name in chosen.split(",") if name not in ("", "none")]
        remote = [f"RPC{number}" for number in range(len(self._of_workers))]
        local = [f"GPU{number}" for number in range(self._gpu_count)]
        return remote + local

    def shares(self, name: str, flags: Flags) -> list[tuple[Device | None, float]]:
        """The devices behind one of the tool's rows, each with its share of that row."""
        if not name.startswith("Meta"):
            return [(self.named(name), 1.0)]
        # Under `-sm tensor` the tool gives one sum for all devices, which `-ts` divides.
        names = self.in_split(flags)
        given = [float(share) for share in re.findall(r"[\d.]+", flags.value("-ts") or "")]
        weights = given[: len(names)]
        if not any(weights):
            weights = [1.0] * len(names)
        return [(self.named(each), weight / sum(weights)) for each, weight in zip(names, weights, strict=False)]

    def of_the_projector(self, flags: Flags) -> Device | None:
        """Where a multimodal projector goes: by default, to the server's first GPU, or else to the first worker."""
        chosen = flags.value("-mmdev")
        if flags.switch("--mmproj-offload") is False or chosen in ("none", "CPU"):
            return self._host
        if chosen:
            return self.named(chosen)
        if self._of_workers and not self._gpu_count:
            return self._of_workers[0]
        return self._of_server[0]


def split_devices(hosts: Hosts, launch: Launch) -> list[Device | None]:
    """The launch's devices in the order of `-ts`. Raises LookupError if `-dev` names one that the rig does not have."""
    devices = _DeviceNames(hosts, launch)
    return [devices.named(name) for name in devices.in_split(launch.server.settings)]


def predict(hosts: Hosts, launch: Launch, endpoints: Mapping[str, str]) -> Prediction | None:
    """What the launch will take. None where the build has no such tool, or the tool has no answer.

    The workers at `endpoints` must be up and idle.
    """
    server = launch.server
    if not hosts.programs.has(server, _TOOL) or not hosts.programs.abilities(server, _TOOL).knows("-fitp"):
        return None
    given = model_flags(launch, endpoints).with_variables(server.env)
    flags = _with_server_defaults(given)
    if _unified_devices(hosts, launch) and _fit_may_shrink(hosts, launch):
        flags = flags.then(_choices_of_fit(hosts, launch, given))
    estimates = _estimate(hosts, launch, flags)
    if not estimates:
        return None

    prediction = Prediction(doubts=_doubts(hosts, launch))
    devices = _DeviceNames(hosts, launch)
    _add_estimates(prediction, estimates, devices, flags)
    if "-md" in flags:
        draft_flags = _flags_of_the_draft(flags)
        draft_estimates = _estimate(hosts, launch, draft_flags)
        _add_estimates(prediction, draft_estimates, devices, draft_flags)
        if not draft_estimates:
            prediction.left_out.append("the draft model, for which llama-fit-params has no answer")
    elif "mtp" in (flags.value("--spec-type") or ""):
        prediction.left_out.append("the cache of the model's own draft layers")
    if projector := flags.value("--mmproj"):
        (facts,) = hosts.links[server.host].agent.inspect(paths=[path_of(hosts, server.host, projector)])
        with contextlib.suppress(LookupError):
            device = devices.of_the_projector(flags)
            if facts and device:
                prediction.certain[device.name] += facts["size"]
    return prediction


def _unified_devices(hosts: Hosts, launch: Launch) -> set[str]:
    """The names of the launch's devices whose memory a GPU shares with its host."""
    return {Device(process.host).name for process in launch.owned if hosts.devices.is_unified(process.config)}


def _doubts(hosts: Hosts, launch: Launch) -> dict[str, str]:
    """For each device on which the launch may take less than the tool says, the reason."""
    devices = list(hosts.devices.floors(launch))
    server = launch.server
    if _has_foreign_endpoints(launch):
        return dict.fromkeys(devices, "its RPC devices cannot be matched with the rig's")

    fork_flags = [flag.spelling for flag in server.settings if flag.spelling not in stock_flags()]
    if any(process.has_managed_memory for process in launch.owned):
        reason = "managed memory can spill to the host"
    elif fork_flags:
        reason = f"llama-fit-params knows nothing of {fork_flags[0]}"
    elif _fit_may_shrink(hosts, launch):
        reason = "--fit may shrink it"
    else:
        return {}
    # Unified memory gets no benefit of the doubt: nothing can spill from it, what --fit will choose is already counted,
    # and an overrun can freeze the machine before the floor reacts.
    unified = _unified_devices(hosts, launch)
    return {name: reason for name in devices if name not in unified}


def _has_foreign_endpoints(launch: Launch) -> bool:
    """Whether the launch has an `--rpc` of its own that is not simply the rig's workers in their order."""
    given = launch.server.flags.value("--rpc")
    return given is not None and given != ",".join(f"{{{worker.name}}}" for worker in launch.workers)


def _fit_may_shrink(hosts: Hosts, launch: Launch) -> bool:
    """Whether `--fit` is on, and the launch leaves it a context or an offload to choose."""
    server = launch.server
    flags = server.settings
    if flags.value("--fit") == "off" or _context_of_all_slots(flags):
        return False
    if "--fit" not in flags and not hosts.programs.abilities(server).fits_unasked:
        return False
    can_offload = bool(launch.workers or hosts.devices.gpus_of(server.config))
    return "-c" in server.left_to_fit or ("-ngl" in server.left_to_fit and can_offload)


def _choices_of_fit(hosts: Hosts, launch: Launch, flags: Flags) -> Flags:
    """The `-c`, `-ngl`, `-ts` and `-ot` that `--fit` will choose for these flags; none if it finds no fit."""
    # The tool gives each slot a cache of its own. Where the server's slots share one, it is asked about one slot.
    shares_one_cache = (flags.number("-np") or 0) <= 0 or flags.switch("--kv-unified")
    asked = flags.without(_NOT_PASSED_ON)
    if shares_one_cache:
        asked = asked.then(Flags.parse(["-np", "1"]))
    match = re.search(r"^-c \d+ -ngl .*", _run_tool(hosts, launch, asked), re.M)
    return Flags.parse(split_arguments(match[0])) if match else Flags()


def _slot_count(flags: Flags) -> int:
    asked = flags.number("-np") or 0
    return asked if asked > 0 else _DEFAULT_SLOTS


def _context_of_all_slots(flags: Flags) -> int | None:
    """The context that `--kv-unified-per-slot` sets, where `-c` does not."""
    per_slot = flags.number("--kv-unified-per-slot")
    if per_slot and flags.number("-c") is None:
        return per_slot * _slot_count(flags)
    return None


def _with_server_defaults(flags: Flags) -> Flags:
    """The flags for the tool, with the slots and the context that only the server would work out by itself."""
    words = ["-np", str(_slot_count(flags))]
    if context := _context_of_all_slots(flags):
        words += ["-c", str(context)]
    return flags.without(_NOT_PASSED_ON).then(Flags.parse(words))


def _flags_of_the_draft(flags: Flags) -> Flags:
    """The flags that describe the draft model to the tool as if it were the main one."""
    words = []
    for main_flag, draft_flag in _DRAFT_FLAGS.items():
        value = flags.value(draft_flag)
        if value is not None:
            words += [main_flag, value]
    return flags.without(_NOT_INHERITED_BY_A_DRAFT).then(Flags.parse(words))


def _run_tool(hosts: Hosts, launch: Launch, flags: Flags, more: Sequence[str] = ()) -> str:
    """Run llama-fit-params in the server's place with those of the flags that it knows. Returns its output."""
    server = launch.server
    abilities = hosts.programs.abilities(server, _TOOL)
    binding = hosts.programs.binding(server, _TOOL)
    known = Flags(tuple(flag for flag in flags if abilities.knows(flag.spelling)))
    argv = [*binding.argv(known.argv), *more]
    command = Command("llama-fit-params", server.host, argv, environment(server, binding))
    return hosts.programs.run(server, command, launch.rig.timeouts.stall).output


def _estimate(hosts: Hosts, launch: Launch, flags: Flags) -> dict[str, Estimate]:
    """The tool's figures for these flags, by llama.cpp's name of each device."""
    return estimates_in(_run_tool(hosts, launch, flags, ["-fitp", "on"]))


def _add_estimates(
    prediction: Prediction, estimates: Mapping[str, Estimate], devices: _DeviceNames, flags: Flags
) -> None:
    """Add the tool's figures for one model to our devices' totals."""
    for name, estimate in estimates.items():
        try:
            shares = devices.shares(name, flags)
        except LookupError:
            prediction.left_out.append(f"{name}, which is none of the rig's devices")
            continue
        # A file that is mapped into host memory counts as free memory.
        weights_mib = 0 if name == "Host" and _maps_the_model(flags) else estimate.model_mib
        for device, share in shares:
            if device:
                prediction.certain[device.name] += round(share * (weights_mib + estimate.context_mib) * MIB)
                prediction.compute[device.name] += estimate.compute_mib * MIB


def _maps_the_model(flags: Flags) -> bool:
    """Whether weights in host memory stay a mapping of their file, which the kernel can drop."""
    if flags.switch("--mmap") is False or "--mlock" in flags:
        return False
    return flags.value("--load-mode") in (None, "auto", "mmap")
