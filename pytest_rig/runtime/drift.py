"""Whether a server that booted is the one that was asked for."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import HOST
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.signs import KINDS
from pytest_rig.plan.cards import ALL
from pytest_rig.plan.launch import Launch, ProcessPlan


def drift(
    launch: Launch, readings: Mapping[str, Reading], slots: int, slot_context: int, with_gpu: Container[str] = ()
) -> list[Finding]:
    """Every way in which the running processes differ from the launch, going by their logs.

    `slots` and `slot_context` are what the server reports. `with_gpu` names the processes that must use a GPU
    though they name none.
    """
    findings: list[Finding] = []
    for process in launch.owned:
        has_gpu = process.config.gpu not in ((), (ALL,)) or process.name in with_gpu
        findings += device_findings(process, readings[process.name], has_gpu)
    if not launch.server.attached:
        flags = launch.server.flags
        changed = list(changed_settings(flags, readings[SERVER], slots, slot_context))
        findings += changed or unasked_changes(flags, readings[SERVER])
    return findings


def device_findings(process: ProcessPlan, reading: Reading, has_gpu: bool) -> Iterator[Finding]:
    """Yield a finding if a process with a GPU runs on the CPU, or one without uses a GPU that no floor guards."""
    if process.flags.worker:
        gpus = [name for name in reading.offered if name not in ("CPU", "BLAS")]
        log_shows_devices = bool(reading.offered)
    else:
        devices = reading.devices | reading.tensor_split_over
        gpus = [name for name in devices if not name.startswith(("RPC", "Meta", "CPU"))]
        may_skip_its_gpu = "-dev" in process.flags or process.flags.value("-sm") == "none"
        log_shows_devices = HOST in reading.placement and not may_skip_its_gpu

    # A build with several backends may find no device for one of them. That is harmless if another has a GPU.
    harmless = (KINDS["no-gpu"], KINDS["software-gpu"]) if reading.uses_gpu else ()
    fallback_lines: list[str] = []
    for sign in reading.signs:
        if sign.cause is Cause.CPU_FALLBACK and sign.kind not in harmless:
            fallback_lines += sign.lines

    shows_no_gpu = log_shows_devices and not gpus and not reading.uses_gpu
    if has_gpu and (fallback_lines or shows_no_gpu):
        message = f"{process.name} was given a GPU but runs on the CPU; is this a build for that GPU?"
        yield Finding(Cause.CPU_FALLBACK, message, process.name, tuple(fallback_lines), key="runs-on-the-cpu")
    elif gpus and not (process.config.gpu or process.config.memory):
        message = f"{process.name} uses {gpus[0]}, which no floor guards; declare it as `gpu`, or set `memory`"
        yield Finding(Cause.FLOOR_UNMEASURABLE, message, process.name)


def _drifted(reading: Reading, key: str, message: str, size: float = 1.0) -> Finding:
    return Finding(Cause.CONFIG_DRIFT, message, SERVER, reading.lines_for(Cause.CONFIG_DRIFT), key=key, size=size)


def changed_settings(flags: Flags, reading: Reading, slots: int, slot_context: int) -> Iterator[Finding]:
    """Yield a finding for each setting that the flags ask for and the server does not have."""
    yield from _changed_context(flags, reading, slots, slot_context)
    yield from _changed_placement(flags, reading)
    for flag, setting in (("-ctk", "type_k"), ("-ctv", "type_v")):
        asked = flags.value(flag)
        actual = reading.settings.get(setting, asked)
        if asked is not None and actual != asked:
            yield _drifted(reading, f"cache-type[{flag}]", f"{flag} {asked} was asked for, but the cache is {actual}")
    if flags.value("-fa") in ("on", "") and reading.settings.get("flash_attn") in ("disabled", "0"):
        yield _drifted(reading, "flash-attention-off", "flash attention was asked for, but is off")


def _changed_context(flags: Flags, reading: Reading, slots: int, slot_context: int) -> Iterator[Finding]:
    """Compare the number of slots and the context with `-np` and `-c`."""
    asked_slots = flags.number("-np") or 0
    if asked_slots > 0 and slots != asked_slots:
        message = f"-np {asked_slots} was asked for, but the server has {slots} slots"
        yield _drifted(reading, "slot-count", message, size=abs(slots - asked_slots))

    asked = flags.number("-c") or 0
    # Without -np, the slots share one cache, and each can use all of it.
    in_slots = slot_context * slots if asked_slots > 0 else slot_context
    usable = min(in_slots, int(reading.settings.get("n_ctx", asked)))
    # Dividing the context among the slots may lose less than one token for each.
    if usable <= asked - slots and "--kv-unified-per-slot" not in flags:
        message = f"-c {asked} was asked for, but {usable} tokens can be used ({slots} slots of {slot_context})"
        yield _drifted(reading, "context-shrunk", message, size=asked - usable)


def _changed_placement(flags: Flags, reading: Reading) -> Iterator[Finding]:
    """Compare the offloaded layers and the kind of split with `-ngl` and `-sm`."""
    device_count = len(reading.devices) + len(reading.tensor_split_over)
    if "offloaded" in reading.settings and "-ngl" in flags and device_count:
        offloaded = int(reading.settings["offloaded"])
        most = int(reading.settings["offloadable"])
        asked = most if flags.value("-ngl") == "all" else min(most, flags.number("-ngl") or 0)
        if offloaded < asked:
            message = f"-ngl {flags.value('-ngl')} was asked for, but {offloaded} of {most} layers are offloaded"
            yield _drifted(reading, "layers-not-offloaded", message, size=asked - offloaded)

    mode = flags.value("-sm")
    rows_not_split = mode == "row" and not reading.tally.has_split_buffers
    tensors_not_split = mode == "tensor" and not reading.tensor_split_over
    if reading.placement and device_count > 1 and (rows_not_split or tensors_not_split):
        yield _drifted(reading, "split-by-layer", f"-sm {mode} was asked for, but the model is split by layer")


def unasked_changes(flags: Flags, reading: Reading) -> Iterator[Finding]:
    """Yield a finding if the log shows settings from a config file, or a chat template that was replaced."""
    # What `--fit` logs does not count: it changes only what the launch leaves to it.
    signs = [
        sign for sign in reading.signs if sign.cause is Cause.CONFIG_DRIFT and set(sign.lines) - set(reading.fitted)
    ]
    needs_a_template = "--embedding" not in flags and "--rerank" not in flags
    if any(sign.kind is not KINDS["template-replaced"] for sign in signs):
        yield _drifted(reading, "config-file", KINDS["config-file"].means)
    elif signs and needs_a_template:
        message = f"{signs[0].kind.means}; give one that works with --chat-template"
        yield _drifted(reading, "template-replaced", message)


def asks_for_speculation(server: ProcessPlan) -> bool:
    """Whether the launch names a draft model or a kind of speculation, and does not turn it off again."""
    flags = server.settings
    if flags.number("--spec-draft-n-max") == 0 or flags.number("--draft-max") == 0:
        return False
    if "--spec-type" in flags:
        return flags.value("--spec-type") != "none"
    return "--spec-type" not in server.unset and ("-md" in flags or "-hfd" in flags)


def dropped_speculation(server: ProcessPlan, reading: Reading, slots_speculate: bool | None) -> list[Finding]:
    """A finding if a server that was asked to speculate runs without it, as llama.cpp does after a mere log line.

    `slots_speculate` is what `/slots` says; None if it does not tell.
    """
    lines = tuple(reading.speculation_refused)
    if slots_speculate or (slots_speculate is None and not lines):
        return []
    flags = server.settings
    if "-md" in flags or "-hfd" in flags:
        message = "the draft model is not used: the server runs without speculation"
    else:
        message = f"--spec-type {flags.value('--spec-type')} was asked for, but the server runs without speculation"
    if not lines and "--spec-type" not in flags:
        message += "; this build may need --spec-type draft-simple beside it"
    return [Finding(Cause.FEATURE_INACTIVE, message, SERVER, lines, key="draft-dropped")]
