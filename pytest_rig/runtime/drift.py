"""Whether a server that booted is the one that was asked for."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import HOST
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.signs import KINDS
from pytest_rig.plan.launch import Launch, ProcessPlan


def drift(
    launch: Launch, readings: Mapping[str, Reading], slots: int, slot_context: int, unified: Container[str] = ()
) -> list[Finding]:
    """`unified` names the processes that have a GPU through `memory` alone."""
    findings = [
        finding
        for process in launch.owned
        for finding in _devices(process, readings[process.name], bool(process.config.gpu) or process.name in unified)
    ]
    if not launch.server.attached:
        reading = readings[launch.server.name]
        changes = list(_changes(launch.server.flags, reading, slots, slot_context))
        lines = reading.lines_for(Cause.CONFIG_DRIFT)
        changes = changes or list(_unasked(launch.server.flags, reading))
        findings += [Finding(Cause.CONFIG_DRIFT, change, launch.server.name, lines) for change in changes]
    return findings


def _unasked(flags: Flags, reading: Reading) -> Iterator[str]:
    """`--fit` changes only what the launch leaves to it, and a server that does not chat needs no template."""
    signs = [sign for sign in reading.signs if sign.cause is Cause.CONFIG_DRIFT]
    signs = [sign for sign in signs if set(sign.lines) - set(reading.fitted)]
    if any(sign.kind is not KINDS["template-replaced"] for sign in signs):
        yield KINDS["config-file"].means
    elif signs and "--embedding" not in flags and "--rerank" not in flags:
        yield f"{signs[0].kind.means}; give one that works with --chat-template"


def _devices(process: ProcessPlan, reading: Reading, has_gpu: bool) -> Iterator[Finding]:
    declared = bool(process.config.gpu or process.config.memory)
    if process.flags.worker:
        known, gpus = bool(reading.offered), [name for name in reading.offered if name not in ("CPU", "BLAS")]
    else:
        devices = reading.devices | reading.tensor_split_over
        gpus = [name for name in devices if not name.startswith(("RPC", "Meta", "CPU"))]
        known = HOST in reading.placement and "-dev" not in process.flags and process.flags.value("-sm") != "none"
    # A build with several backends may find no device for one of them. Without CUDA or ROCm, the GPU may be another.
    moot = (KINDS["no-gpu"], KINDS["software-gpu"]) if reading.uses_gpu else ()
    signs = [sign for sign in reading.signs if sign.cause is Cause.CPU_FALLBACK and sign.kind not in moot]
    lines = tuple(line for sign in signs for line in sign.lines)
    if has_gpu and (lines or (known and not gpus and not reading.uses_gpu)):
        message = f"{process.name} was given a GPU but runs on the CPU; is this a build for that GPU?"
        yield Finding(Cause.CPU_FALLBACK, message, process.name, lines)
    elif gpus and not declared:
        message = f"{process.name} uses {gpus[0]}, which no floor guards; declare it as `gpu`, or set `memory`"
        yield Finding(Cause.FLOOR_UNMEASURABLE, message, process.name)


def _changes(flags: Flags, reading: Reading, slots: int, slot_context: int) -> Iterator[str]:
    settings = reading.settings
    asked_slots, context = flags.number("-np") or 0, flags.number("-c") or 0
    if asked_slots > 0 and slots != asked_slots:
        yield f"-np {asked_slots} was asked for, but the server has {slots} slots"
    usable = min(slot_context * (slots if asked_slots > 0 else 1), int(settings.get("n_ctx", context)))
    if usable <= context - slots and "--kv-unified-per-slot" not in flags:
        yield f"-c {context} was asked for, but {usable} tokens can be used ({slots} slots of {slot_context})"

    if "offloaded" in settings and "-ngl" in flags and (reading.devices or reading.tensor_split_over):
        got, most = int(settings["offloaded"]), int(settings["offloadable"])
        asked = most if flags.value("-ngl") == "all" else flags.number("-ngl") or 0
        if got < min(asked, most):
            yield f"-ngl {flags.value('-ngl')} was asked for, but {got} of {most} layers are offloaded"
    for flag, key in (("-ctk", "type_k"), ("-ctv", "type_v")):
        if flag in flags and settings.get(key, flags.value(flag)) != flags.value(flag):
            yield f"{flag} {flags.value(flag)} was asked for, but the cache is {settings[key]}"
    if flags.value("-fa") in ("on", "") and settings.get("flash_attn") in ("disabled", "0"):
        yield "flash attention was asked for, but is off"
    if reading.placement and len(reading.devices) + len(reading.tensor_split_over) > 1:
        shown = {"row": reading.tally.has_split_buffers, "tensor": bool(reading.tensor_split_over)}
        if not shown.get(flags.value("-sm") or "", True):
            yield f"-sm {flags.value('-sm')} was asked for, but the model is split by layer"
