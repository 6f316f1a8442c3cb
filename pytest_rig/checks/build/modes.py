"""A launch from the rig's `modes` must boot as its entry says, or be refused for the reason that it gives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from pytest_rig.checks.common.scenario import scenario
from pytest_rig.checks.quality.scoring import perplexity_of
from pytest_rig.config.checks import REFUSALS, Effective, Mode
from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.llama.placement import HOST
from pytest_rig.llama.reading import Reading
from pytest_rig.plan.launch import Launch, Request
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

_SAME_PERPLEXITY = 1e-3
"""The relative difference up to which two perplexities count as equal."""
_LOGGED_SWITCH = {"enabled": True, "1": True, "disabled": False, "0": False}

_Logs = Mapping[str, list[str]]
"""Log lines by process."""


class _LogLine(NamedTuple):
    process: str
    text: str


def launch_mode(rig: Rig, name: str) -> Result:
    """Boots the mode of this name, and checks its configuration or its refusal, and its warnings.

    A crash never counts as a refusal, and a launch that runs with other settings never counts as a boot.
    """
    launch = _plan_mode(rig, name)
    mode = rig.config.modes[name]
    try:
        server = rig.serve(launch, fresh=True)
    except RigFault as fault:
        if not mode.refused or fault.finding.cause not in REFUSALS:
            raise
        result = _check_refusal(rig, name, mode, launch, fault)
        _check_warnings(result, mode, _logs_of_last_boot(rig, launch))
        return result
    result = _check_boot(server, name, mode)
    _check_warnings(result, mode, _logs_of_last_boot(rig, launch))
    if mode.same_perplexity_as:
        _check_perplexity(rig, result, launch, mode.same_perplexity_as)
    return result


def _plan_mode(rig: Rig, name: str) -> Launch:
    """The launch of the mode of this name. Raises if the rig has no such mode."""
    modes = rig.config.modes
    if name not in modes:
        raise InputError(f"{rig.config.where('modes')}: there is no mode {name!r}; {suggest(name, modes, 'modes')}")
    mode = modes[name]
    return rig.resolve(Request.of(cell=mode.cell or rig.cell, switches=[mode]))


def _logs_of_last_boot(rig: Rig, launch: Launch) -> _Logs:
    """The logs of this test's last boot of the launch. Empty if the test has not booted it."""
    boots = [deployment for deployment in rig.test.deployments if deployment.launch.key == launch.key]
    if not boots:
        return {}
    return {name: list(log.lines()) for name, log in boots[-1].logs.items()}


def _search(pattern: str, logs: _Logs) -> _LogLine | None:
    """The first line in any of the logs that matches the pattern."""
    for process, lines in logs.items():
        for line in lines:
            if re.search(pattern, line):
                return _LogLine(process, line)
    return None


def _check_refusal(rig: Rig, name: str, mode: Mode, launch: Launch, fault: RigFault) -> Result:
    """Checks that the `fault` with which the boot ended is the refusal that the mode expects."""
    finding = fault.finding
    logs = _logs_of_last_boot(rig, launch)
    if not logs and finding.blameless:
        raise fault  # the rig's own checks stopped the launch, so the build was never asked
    result = Result(f"Mode {name}", launch=launch)
    rig.test.add(result)
    # A launch that was refused earlier in the run is not tried again, so only its finding's lines are left.
    reason = _search(str(mode.refused), logs or {SERVER: list(finding.lines)})
    has_expected_cause = mode.cause is None or mode.cause == finding.cause

    if finding.crashed:
        cause = Cause.SERVER_DIED if finding.process == SERVER else Cause.WORKER_DIED
        message = f"a refusal was expected, but it crashed: {finding.message}"
        result.find(cause, message, finding.process, finding.lines, key=finding.key, size=finding.size)
    elif reason is None or not has_expected_cause:
        message = f"expected {mode.cause or 'a refusal'} with {mode.refused!r}, and got {finding.cause}"
        key = f"other-refusal[{finding.key or finding.cause}]"
        result.find(Cause.UNSUPPORTED, message, finding.process, finding.lines, key=key)
    elif finding.crashed is None:
        message = "a wrapper script hides whether the server refused or crashed; let it `exec` the server"
        result.find(None, message, key="wrapper-hides-the-exit")
    else:
        result.texts[f"refusal ({finding.cause})"] = reason.text
    return result


@scenario
def _check_boot(server: Server, name: str, mode: Mode) -> Result:
    """Checks that a launch which booted was meant to, has the settings that the mode expects, and answers."""
    result = Result(f"Mode {name}")
    if mode.refused:
        message = f"the launch should have been refused with {mode.refused!r}, but it booted"
        result.find(Cause.CONFIG_DRIFT, message, key="not-refused")

    found = effective(server).model_dump()
    expected = mode.boots.model_dump(exclude_none=True)
    for setting, value in expected.items():
        if found[setting] is None:
            result.find(Cause.NOT_MEASURED, f"the log does not show the launch's {setting}; leave -lv at 4 or above")
        elif found[setting] != value:
            message = f"{setting} should be {value}, but is {found[setting]}"
            if type(value) is int:  # a count, unlike a bool or a name, can be more or less wrong
                size = abs(found[setting] - value)
                result.find(Cause.CONFIG_DRIFT, message, key=f"setting[{setting}]", size=size)
            else:
                result.find(Cause.CONFIG_DRIFT, message, key=f"setting[{setting}]={found[setting]}")
    result.tables["effective configuration"] = [
        {"setting": setting, "expected": expected.get(setting), "found": value} for setting, value in found.items()
    ]

    reply = server.complete("The capital of France is", 24, ignore_eos=True, cache_prompt=False)
    result.texts["completion"] = reply.text
    if not reply.text:
        result.find(Cause.DEGENERATE_OUTPUT, "the launch boots, but its reply is empty", key="empty-replies")
    return result


def effective(server: Server) -> Effective:
    """The settings that the server really runs with. Those that its log does not show are None."""
    reading = server.log.reading
    offloaded = reading.settings.get("offloaded")
    found = {
        "split": _split_mode(reading) if reading.placement else None,
        "devices": _devices_in_use(reading) if reading.placement else None,
        "flash_attn": _flash_attention(server),
        "context": server.context,
        "slots": server.slots,
        "offloaded": None if offloaded is None else int(offloaded),
        "type_k": reading.settings.get("type_k"),
        "type_v": reading.settings.get("type_v"),
    }
    return Effective.model_validate(found)


def _devices_in_use(reading: Reading) -> int:
    """How many devices, besides the host, hold weights."""
    if reading.tensor_split_over:
        return len(reading.tensor_split_over)
    holding = [place for place, buffers in reading.placement.items() if place != HOST and buffers.model_mib]
    # A worker may serve several devices, which the placement counts as one place.
    return sum(device.place in holding for device in reading.devices.values())


def _split_mode(reading: Reading) -> str:
    """The value of `-sm` that describes how the weights really lie."""
    if reading.tensor_split_over:
        return "tensor"
    if reading.tally.has_split_buffers:
        return "row"
    return "layer" if _devices_in_use(reading) > 1 else "none"


def _flash_attention(server: Server) -> bool | None:
    """Whether flash attention is on, or None if the log does not say."""
    # `auto` is decided after the settings are logged, and gets a line of its own.
    if line := server.log.search(r"Flash Attention (?:was auto, set to |not supported, set to )?(?:en|dis)abled"):
        return "disabled" not in line
    return _LOGGED_SWITCH.get(server.log.reading.settings.get("flash_attn", ""))


def _check_warnings(result: Result, mode: Mode, logs: _Logs) -> None:
    """Adds a finding for each of the mode's `warns` that no log has, and each of its `never_warns` that one has."""
    for pattern in mode.warns:
        if not _search(pattern, logs):
            message = f"no log has the expected warning {pattern!r}"
            result.find(Cause.CONFIG_DRIFT, message, key=f"warning-missing[{pattern}]")
    for pattern in mode.never_warns:
        if line := _search(pattern, logs):
            message = f"the log must not have {pattern!r}, and does"
            result.find(Cause.CONFIG_DRIFT, message, line.process, [line.text], key=f"warning-logged[{pattern}]")


def _check_perplexity(rig: Rig, result: Result, launch: Launch, other_mode: str) -> None:
    """Adds a finding unless the launch has the same perplexity as the other mode."""
    found = perplexity_of(rig, launch, result)
    expected = perplexity_of(rig, _plan_mode(rig, other_mode), result)
    result.measure("perplexity", found)
    result.measure("reference_perplexity", expected)
    message = f"the perplexity is {found:.6g}, and {expected:.6g} in mode {other_mode}"
    if not (math.isfinite(found) and math.isfinite(expected)):
        result.find(Cause.PARITY_BROKEN, message, key="perplexity-not-finite")
    elif not math.isclose(found, expected, rel_tol=_SAME_PERPLEXITY):
        result.find(Cause.PARITY_BROKEN, message, key="perplexity-differs", size=abs(found - expected) / expected)
