"""Whether attention runs directly on a pair of KV types, or quietly converts them to F16 at every step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_rig.config.protocol import AttentionMode, KvPair
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server, Worker

_MODE_NAMES = {"direct": "DIRECT", "f16": "F16 fallback", "unsupported": "unsupported", "unknown": "unknown"}
_LOCAL_GPU = re.compile(r"[A-Za-z]+\d+")
_GPU_LIBRARIES = ("libggml-cuda", "libggml-hip", "ggml-cuda.dll", "ggml-hip.dll")


class _Observed(NamedTuple):
    """The mode of one process, and what shows it."""

    mode: AttentionMode
    evidence: str


@dataclass
class AttentionModes(Result):
    modes: dict[str, AttentionMode] = field(default_factory=dict)
    """By process; one that holds no KV cache is left out."""


def attention_modes(rig: Rig, pair: KvPair) -> AttentionModes:
    """Boots with the pair of KV types, and compares each process's mode with what the rig expects.

    An attached worker has no log, so the test is skipped if one holds KV, unless another process fails it.
    """
    key_flag, value_flag = ("-ctkd", "-ctvd") if pair.draft else ("-ctk", "-ctv")
    abilities = rig.session.abilities(rig.plan())
    launch = rig.plan(args=[key_flag, pair.k, value_flag, pair.v, *abilities.flash_attention_on])
    result = AttentionModes(f"Attention mode of {pair}", launch=launch)
    rig.test.add(result)
    try:
        server = rig.serve(launch)
    except RigFault as fault:
        finding = fault.finding
        if not _is_refusal(finding):
            raise
        observed = {finding.process or SERVER: _Observed("unsupported", " ".join(finding.lines))}
    else:
        observed = {process.name: _observe(server, process, pair) for process in _processes_with_kv(server)}
        _check_pair_is_in_use(result, server, pair)
    _describe(result, pair, observed)

    attached = {worker.name for worker in launch.workers if worker.attached}
    unseen = []
    for name, (mode, evidence) in observed.items():
        expected = pair.expect.get(name, "direct") if isinstance(pair.expect, dict) else pair.expect
        if mode == expected or (expected == "unknown" and mode == "direct"):
            continue
        if name in attached and mode == "unknown":
            unseen.append(name)
            continue
        message = f"{pair} is {_MODE_NAMES[mode]} in {name}; the rig expects {_MODE_NAMES[expected]}"
        result.find(_cause_of(mode, expected), message, name, [evidence], key=f"attention-mode-{mode}[{name}]")
    if unseen and not result.findings:
        raise NotApplicable(f"the mode cannot be seen in {', '.join(unseen)}: an attached worker has no log")
    return result


def _is_refusal(finding: Finding) -> bool:
    """Whether a failed boot means that the pair is unsupported. Older CUDA builds abort in attention instead."""
    return finding.cause is Cause.UNSUPPORTED or any("fattn" in line for line in finding.lines)


def _cause_of(mode: AttentionMode, expected: AttentionMode) -> Cause | None:
    """The cause of an unexpected mode. None, which is inconclusive, if the log simply does not show the mode."""
    if mode == "unsupported":
        return Cause.UNSUPPORTED
    if mode == "unknown" and expected != "unsupported":
        return None
    return Cause.CONFIG_DRIFT


def _describe(result: AttentionModes, pair: KvPair, observed: Mapping[str, _Observed]) -> None:
    """Records each process's mode in the result, as a note and as a table."""
    phrases = []
    rows = []
    for name, (mode, evidence) in observed.items():
        result.modes[name] = mode
        phrases.append(f"{_MODE_NAMES[mode]} in {name}")
        rows.append({"process": name, "mode": mode, "evidence": evidence})
    result.notes.append(f"{pair}: {', '.join(phrases)}")
    result.tables["attention modes"] = rows


def _check_pair_is_in_use(result: Result, server: Server, pair: KvPair) -> None:
    """Adds a finding unless the log shows a cache with these types: the draft model's, if the pair is for that."""
    reading = server.log.reading
    types = f"cache of types {pair.k} and {pair.v}"
    if pair.draft:
        if (pair.k, pair.v) not in reading.draft_caches:
            result.find(Cause.NOT_MEASURED, f"the log shows no draft's {types}; is there a draft model?")
    elif (pair.k, pair.v) != (reading.settings.get("type_k"), reading.settings.get("type_v")):
        result.find(Cause.NOT_MEASURED, f"the log shows no {types}")


def _processes_with_kv(server: Server) -> list[Server | Worker]:
    """The processes that hold KV cache. All of them, if the log does not say which."""
    places = {place for place, buffers in server.placement.items() if buffers.kv_mib}
    if not places or "Meta()" in places:
        return [server, *server.workers]
    workers = [worker for worker in server.workers if worker.endpoint in places]
    local_places = places - {worker.endpoint for worker in workers}
    return [server, *workers] if local_places else [*workers]


def _observe(server: Server, process: Server | Worker, pair: KvPair) -> _Observed:
    """The mode in which one process runs the pair. A missing warning alone does not show that it is direct."""
    if process.attached:
        return _Observed("unknown", "it is attached, so there is no log")
    pair_name = f"{pair.k}-{pair.v}"
    if warning := process.log.reading.f16_fallbacks.get(pair_name):
        return _Observed("f16", warning)
    if fork_pattern := server.launch.rig.logs.direct_attention:
        pattern = fork_pattern.replace("{k}", re.escape(pair.k)).replace("{v}", re.escape(pair.v))
        if line := process.log.search(pattern):
            return _Observed("direct", line)
    compiled = server.log.reading.compiled_kv_pairs
    if (pair_name in compiled or "all" in compiled) and _runs_the_servers_gpu_kernels(server, process):
        return _Observed("direct", f"the build lists {pair_name} among its compiled pairs")
    return _Observed("unknown", "the log has neither a warning nor a line that shows a kernel for the pair")


def _runs_the_servers_gpu_kernels(server: Server, process: Server | Worker) -> bool:
    """Whether the list of compiled pairs, which only the server logs, applies to this process.

    It does for the server if its KV is on a GPU, and for a GPU worker that has loaded the same GPU library.
    """
    if process is server:
        return any(buffers.kv_mib and _LOCAL_GPU.fullmatch(place) for place, buffers in server.placement.items())
    of_server = server.deployment.identity(SERVER).libraries
    of_worker = server.deployment.identity(process.name).libraries
    has_same_library = any(of_server.get(name) and of_server[name] == of_worker.get(name) for name in _GPU_LIBRARIES)
    return has_same_library and "CPU" not in process.log.reading.offered
