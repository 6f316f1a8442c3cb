"""Gate T: whether attention runs directly on a pair of KV types, or quietly converts them to F16 at every step."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_rig.config.protocol import AttentionMode, KvPair
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server, Worker

_WORDS = {"direct": "DIRECT", "f16": "F16 fallback", "unsupported": "unsupported", "unknown": "unknown"}
Classed = tuple[AttentionMode, str]


@dataclass
class AttentionModes(Result):
    modes: dict[str, AttentionMode] = field(default_factory=dict)
    """By process; one that holds no KV cache is left out."""


def _refusal(fault: RigFault) -> Classed | None:
    """Older CUDA builds do not refuse a pair; they abort in the attention kernel."""
    finding = fault.finding
    if finding.cause is Cause.UNSUPPORTED or any("fattn" in line for line in finding.lines):
        return "unsupported", " ".join(finding.lines)
    return None


def _mode(server: Server, view: Server | Worker, pair: KvPair) -> Classed:
    if view.attached:
        return "unknown", "it is attached, so there is no log"
    name, own_line = f"{pair.k}-{pair.v}", server.launch.rig.logs.direct_attention
    if warning := view.log.reading.f16_fallbacks.get(name):
        return "f16", warning
    if own_line and (
        line := view.log.search(own_line.replace("{k}", re.escape(pair.k)).replace("{v}", re.escape(pair.v)))
    ):
        return "direct", line
    if {name, "all"} & server.log.reading.compiled_kv_pairs and _runs_the_servers_kernels(server, view):
        return "direct", f"the build lists {name} among its compiled pairs"
    return "unknown", "the log has neither a warning nor a line that shows a kernel for the pair"


def _runs_the_servers_kernels(server: Server, view: Server | Worker) -> bool:
    """Only the server logs the compiled pairs. They hold for a GPU worker that has loaded the same library."""
    if view is server:
        return any(
            buffers.kv_mib and re.fullmatch(r"[A-Za-z]+\d+", place) for place, buffers in server.placement.items()
        )
    ours, theirs = (server.deployment.identity(name).libraries for name in (SERVER, view.name))
    same = any(ours.get(name) and ours[name] == theirs.get(name) for name in ("libggml-cuda", "libggml-hip"))
    return same and "CPU" not in view.log.reading.offered


def _holders(server: Server) -> list[Server | Worker]:
    places = {place for place, buffers in server.placement.items() if buffers.kv_mib}
    if not places or "Meta()" in places:
        return [server, *server.workers]
    workers = [worker for worker in server.workers if worker.endpoint in places]
    return [*([server] if places - {worker.endpoint for worker in workers} else []), *workers]


def attention_modes(rig: Rig, pair: KvPair) -> AttentionModes:
    """Boots with the pair, and holds each process's mode against what the rig expects."""
    flags = ("-ctkd", "-ctvd") if pair.draft else ("-ctk", "-ctv")
    abilities = rig.session.abilities(rig.plan())
    launch = rig.plan(args=[flags[0], pair.k, flags[1], pair.v, *abilities.flash_attention_on])
    result = AttentionModes(f"Attention mode of {pair}", launch=launch)
    rig.test.add(result)
    try:
        server = rig.serve(launch)
    except RigFault as fault:
        if not (refusal := _refusal(fault)):
            raise
        found = {fault.finding.process or SERVER: refusal}
    else:
        found = {view.name: _mode(server, view, pair) for view in _holders(server)}
        reading = server.log.reading
        main = {(reading.settings.get("type_k"), reading.settings.get("type_v"))}
        if (pair.k, pair.v) not in (reading.draft_caches if pair.draft else main):
            whose, hint = ("draft's ", "; is there a draft model?") if pair.draft else ("", "")
            result.find(Cause.NOT_MEASURED, f"the log shows no {whose}cache of types {pair.k} and {pair.v}{hint}")

    result.modes = {name: mode for name, (mode, _) in found.items()}
    result.notes.append(f"{pair}: " + ", ".join(f"{_WORDS[mode]} in {name}" for name, mode in result.modes.items()))
    result.tables["attention modes"] = [{"process": n, "mode": m, "evidence": e} for n, (m, e) in found.items()]
    expected = pair.expect if isinstance(pair.expect, dict) else dict.fromkeys(found, pair.expect)
    for name, (mode, evidence) in found.items():
        wanted = expected.get(name, "direct")
        if mode != wanted and not (wanted == "unknown" and mode == "direct"):
            cause = {"unknown": None, "unsupported": Cause.UNSUPPORTED}.get(mode, Cause.CONFIG_DRIFT)
            cause = Cause.CONFIG_DRIFT if wanted == "unsupported" else cause
            result.find(
                cause, f"{pair} is {_WORDS[mode]} in {name}; the rig expects {_WORDS[wanted]}", name, [evidence]
            )
    return result
