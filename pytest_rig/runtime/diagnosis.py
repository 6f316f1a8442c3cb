"""From who died, who froze and what they logged, to a cause and the process at fault."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Mapping, Sequence

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.hosts.processes import Process
from pytest_rig.hosts.statuses import status_of
from pytest_rig.llama.reading import Reading, Sign
from pytest_rig.llama.signs import LAST_WORDS

_WHAT_HAPPENED = {
    Cause.OUT_OF_MEMORY: "ran out of memory",
    Cause.BAD_ARGUMENT: "refused an argument",
    Cause.BAD_MODEL: "could not load the model",
    Cause.UNSUPPORTED: "does not support this launch",
    Cause.PORT_IN_USE: "found its port taken",
    Cause.WRONG_BUILD: "cannot run on this host",
    Cause.RPC_VERSION_MISMATCH: "met another RPC version",
}


def reading_of(process: Process) -> Reading:
    assert process.log is not None
    return process.log.reading


def _sign(process: Process) -> Sign | None:
    return next((sign for sign in reading_of(process).signs if sign.kind.role != "survived"), None)


def has_trouble(process: Process) -> bool:
    return process.exited.is_set() or process.frozen or any(sign.fatal for sign in reading_of(process).signs)


def lost_its_last_words(server: Process | None) -> bool:
    """It gave up by itself, and its log ends before it says why."""
    if server is None or server.exit_code != 1 or _sign(server):
        return False
    return not any(re.search(LAST_WORDS, line) for line in reading_of(server).tail)


def _own_fault(process: Process, died: Cause) -> Finding:
    sign = _sign(process)
    cause = sign.cause if sign and sign.cause not in (Cause.SERVER_DIED, Cause.WORKER_DIED) else died
    status = status_of(process.exit_code)
    cause = Cause.OUT_OF_MEMORY if process.oom_killed else (status and status.cause) or cause
    told = [_WHAT_HAPPENED[cause]] if cause in _WHAT_HAPPENED else []
    told += [process.ending] if process.exited.is_set() else []
    lines = sign.lines if sign else ()
    if not sign or sign.kind.role == "end":
        lines = (*tuple(reading_of(process).tail)[-3:], *lines)
    is_vague = cause in (died, Cause.UNSUPPORTED, Cause.WRONG_BUILD)
    why = f": {sign.kind.means}" if sign and is_vague and sign.kind.rank >= 0 and sign.kind.role == "cause" else ""
    lines = tuple(dict.fromkeys(filter(None, [*lines, reading_of(process).crash_line])))
    return Finding(
        cause,
        f"{process.name} {' and '.join(told) or 'logged a fatal line'}{why}",
        process.name,
        lines,
        crashed=_crashed(process),
    )


def _crashed(process: Process) -> bool | None:
    """A shell gives a child's signal as 128 and more, and says so. A server's refusal never exits with 0."""
    code = process.exit_code
    if reading_of(process).crash_line or (code is not None and not 0 <= code <= 128):
        return True
    return None if code == 0 and process.name == SERVER else False


def diagnose(server: Process | None, workers: Sequence[Process], endpoints: Mapping[str, str]) -> Finding | None:
    """A dead worker takes its server with it, so the workers are asked first. SIGPIPE is the one reverse case."""
    for worker in sorted(workers, key=lambda worker: worker.exited_at):
        orphaned = worker.exit_code in (-signal.SIGPIPE, 128 + signal.SIGPIPE) and server and server.exited.is_set()
        if worker.exited.is_set() and not orphaned:
            return _own_fault(worker, Cause.WORKER_DIED)
    for process in (*workers, *([server] if server else [])):
        if process.frozen:
            return Finding(Cause.STALLED, f"{process.name} is frozen: a signal has stopped it", process.name)
    for worker in workers:
        if _sign(worker) and (has_trouble(worker) or (server and has_trouble(server))):
            return _own_fault(worker, Cause.WORKER_DIED)
    if server is None or not has_trouble(server):
        return None

    finding, sign, reading = _own_fault(server, Cause.SERVER_DIED), _sign(server), reading_of(server)
    named = [
        name for name, endpoint in endpoints.items() if re.search(rf"{re.escape(endpoint)}\b", "\n".join(finding.lines))
    ]
    attached = [name for name in endpoints if name not in {worker.name for worker in workers}]
    if finding.cause is Cause.OUT_OF_MEMORY and named:
        return Finding(finding.cause, f"{named[0]} ran out of memory", named[0], finding.lines, crashed=finding.crashed)
    if finding.cause is Cause.RPC_VERSION_MISMATCH or reading.lost_first_exchange:
        # The server may say which version it refused. Else it stopped at the last worker that it reached.
        refused = re.search(r"version mismatch: ([\d.]+)", "\n".join(finding.lines))
        met = [worker for worker in workers if reading_of(worker).had_client]
        met = [worker for worker in met if reading_of(worker).rpc_version == refused[1]][:1] if refused else met
        name = met[-1].name if met else next(iter(attached), None)
        version = f", which speaks RPC v{reading_of(met[-1]).rpc_version}" if met else ""
        message = f"the server could not agree with {name or 'a worker'}{version}; build both from one commit"
        return Finding(Cause.RPC_VERSION_MISMATCH, message, name, finding.lines)
    if sign and sign.cause is Cause.WORKER_DIED and (suspects := named or attached or list(endpoints)):
        name = suspects[0] if len(suspects) == 1 else None
        message = f"the server lost {' or '.join(suspects)}" + ("" if name in attached else ", which is still running")
        return Finding(Cause.WORKER_DIED, message, name, finding.lines, blameless=not reading.began_loading)
    return finding


def blame_for_stall(server: Process | None, workers: Mapping[Process, int], seconds: float) -> Finding:
    """`workers` gives each one's port. A worker that leaves requests unread is the one that the server waits for."""
    culprit = server
    for worker, port in workers.items():
        with contextlib.suppress(RigFault):
            if worker.link.agent.unread(port=port):
                culprit = worker
                break
    detail = f"; {culprit.name} leaves the server's requests unread" if culprit and culprit is not server else ""
    lines = tuple(reading_of(server).tail)[-3:] if server else ()
    message = f"no token or prefill step within timeouts.stall ({seconds:g} s){detail}"
    return Finding(Cause.STALLED, message, culprit.name if culprit else "server", lines)
