"""A launch from the rig's `modes`: it boots as it says, or is refused for the reason that it gives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from pytest_rig.checks.common.scenario import scenario
from pytest_rig.checks.quality.scoring import perplexity_of
from pytest_rig.config.checks import REFUSALS, Effective, Mode
from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.llama.placement import HOST
from pytest_rig.plan.launch import Launch, Request
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

_SAME_PERPLEXITY = 1e-3
_ON = {"enabled": True, "1": True, "disabled": False, "0": False}


def launch_mode(rig: Rig, name: str) -> Result:
    """A crash is never a refusal, and a launch that runs as something else is never a boot."""
    mode, launch = _plan(rig, name)
    try:
        server = rig.serve(launch, fresh=True)
    except RigFault as fault:
        if not mode.refused or fault.finding.cause not in REFUSALS:
            raise
        result = _refusal(rig, name, mode, launch, fault)
    else:
        result = _boot(server, name, mode)
    _check_warnings(result, mode, _logs(rig, launch))
    if mode.same_perplexity_as and not result.findings:
        _check_perplexity(rig, result, launch, mode.same_perplexity_as)
    return result


def _plan(rig: Rig, name: str) -> tuple[Mode, Launch]:
    modes = rig.config.modes
    if name not in modes:
        raise InputError(f"{rig.config.where('modes')}: there is no mode {name!r}; {suggest(name, modes, 'modes')}")
    return modes[name], rig.resolve(Request.of(cell=modes[name].cell or rig.cell, switches=[modes[name]]))


def _logs(rig: Rig, launch: Launch) -> dict[str, list[str]]:
    """By process, of the launch's last boot."""
    boots = [deployment for deployment in rig.test.deployments if deployment.launch.key == launch.key]
    return {name: list(log.lines()) for name, log in (boots[-1].logs if boots else {}).items()}


def _first_line(pattern: str, logs: Mapping[str, list[str]]) -> tuple[str, str] | None:
    return next(((name, line) for name, lines in logs.items() for line in lines if re.search(pattern, line)), None)


def _refusal(rig: Rig, name: str, mode: Mode, launch: Launch, fault: RigFault) -> Result:
    result, finding, logs = Result(f"Mode {name}", launch=launch), fault.finding, _logs(rig, launch)
    if not logs and finding.blameless:  # the rig's own checks declined it, so the build never had its say
        raise fault
    rig.test.add(result)
    # A launch that was refused earlier in the run is not tried again, and has only its finding to show.
    said = _first_line(str(mode.refused), logs or {SERVER: list(finding.lines)})
    if finding.crashed:
        cause = Cause.SERVER_DIED if finding.process == SERVER else Cause.WORKER_DIED
        result.find(cause, f"a refusal was expected, but it crashed: {finding.message}", finding.process, finding.lines)
    elif not said or mode.cause not in (None, finding.cause):
        wanted = f"{mode.cause or 'a refusal'} with {mode.refused!r}"
        result.find(Cause.UNSUPPORTED, f"expected {wanted}, and got {finding.cause}", finding.process, finding.lines)
    elif finding.crashed is None:
        result.find(None, "a wrapper script hides whether the server refused or crashed; let it `exec` the server")
    else:
        result.texts[f"refusal ({finding.cause})"] = said[1]
    return result


def effective(server: Server) -> Effective:
    """None for what the log does not say."""
    reading = server.log.reading
    settings = reading.settings
    holding = [place for place, buffers in reading.placement.items() if place != HOST and buffers.model_mib]
    # A worker may serve several devices, which the placement counts as one place.
    devices = len(reading.tensor_split_over) or sum(device.place in holding for device in reading.devices.values())
    split = "row" if reading.tally.has_split_buffers else "layer" if devices > 1 else "none"
    found = {
        "split": ("tensor" if reading.tensor_split_over else split) if reading.placement else None,
        "devices": devices if reading.placement else None,
        "flash_attn": _flash_attention(server),
        "context": server.context,
        "slots": server.slots,
        "offloaded": int(settings["offloaded"]) if "offloaded" in settings else None,
        **{key: settings.get(key) for key in ("type_k", "type_v")},
    }
    return Effective.model_validate(found)


def _flash_attention(server: Server) -> bool | None:
    """`auto` is settled after the settings are logged."""
    if line := server.log.search(r"Flash Attention (?:was auto, set to |not supported, set to )?(?:en|dis)abled"):
        return "disabled" not in line
    return _ON.get(server.log.reading.settings.get("flash_attn", ""))


@scenario
def _boot(server: Server, name: str, mode: Mode) -> Result:
    result, found = Result(f"Mode {name}"), effective(server).model_dump()
    if mode.refused:
        result.find(Cause.CONFIG_DRIFT, f"the launch was to be refused with {mode.refused!r}, but it booted")
    expected = mode.boots.model_dump(exclude_none=True)
    for key, value in expected.items():
        if found[key] is None:
            result.find(Cause.NOT_MEASURED, f"the log does not show the launch's {key}; leave -lv at 4 or above")
        elif found[key] != value:
            result.find(Cause.CONFIG_DRIFT, f"{key} was to be {value}, but is {found[key]}")
    result.tables["effective configuration"] = [
        {"setting": key, "expected": expected.get(key), "found": value} for key, value in found.items()
    ]
    reply = server.complete("The capital of France is", 24, ignore_eos=True, cache_prompt=False)
    result.texts["completion"] = reply.text
    if not reply.text:
        result.find(Cause.DEGENERATE_OUTPUT, "the launch boots, but its reply is empty")
    return result


def _check_warnings(result: Result, mode: Mode, logs: Mapping[str, list[str]]) -> None:
    for pattern in mode.warns:
        if not _first_line(pattern, logs):
            result.find(Cause.CONFIG_DRIFT, f"no log has the expected warning {pattern!r}")
    for pattern in mode.never_warns:
        if said := _first_line(pattern, logs):
            result.find(Cause.CONFIG_DRIFT, f"the log must not have {pattern!r}, and does", said[0], [said[1]])


def _check_perplexity(rig: Rig, result: Result, launch: Launch, other: str) -> None:
    ours, theirs = (perplexity_of(rig, each, result) for each in (launch, _plan(rig, other)[1]))
    result.measure("perplexity", ours)
    result.measure("reference_perplexity", theirs)
    if not (math.isfinite(ours) and math.isclose(ours, theirs, rel_tol=_SAME_PERPLEXITY)):
        result.find(Cause.PARITY_BROKEN, f"the perplexity is {ours:.6g}, and {theirs:.6g} in mode {other}")
