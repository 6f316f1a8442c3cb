"""Finds the cause of a failure and the process at fault, from which processes died or froze and what they logged.

A broken link between the server and a worker reads as `stalled` or `worker-died`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
import signal
from collections.abc import Mapping, Sequence

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.hosts.processes import Process
from pytest_rig.hosts.statuses import status_of
from pytest_rig.llama.fault_keys import key_in_log
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.signs import LAST_WORDS, Sign

_WHAT_HAPPENED = {
    Cause.OUT_OF_MEMORY: "ran out of memory",
    Cause.BAD_ARGUMENT: "refused an argument",
    Cause.BAD_MODEL: "could not load the model",
    Cause.UNSUPPORTED: "does not support this launch",
    Cause.PORT_IN_USE: "found its port taken",
    Cause.WRONG_BUILD: "cannot run on this host",
    Cause.RPC_VERSION_MISMATCH: "met another RPC version",
}

_SHELL_SIGNAL_OFFSET = 128
"""A shell whose child was ended by a signal exits with this plus the signal's number."""

_REQUESTS_THAT_HALVE_THE_SIZE = 10


def reading_of(process: Process) -> Reading:
    """Return what has been read from the log of a process."""
    assert process.log is not None
    return process.log.reading


def last_lines(process: Process) -> tuple[str, ...]:
    """Return the last three lines that a process has logged."""
    return tuple(reading_of(process).tail)[-3:]


def has_trouble(process: Process) -> bool:
    """Return whether a process has exited, is frozen, or has logged a line that ends the launch."""
    return process.exited.is_set() or process.frozen or any(sign.fatal for sign in reading_of(process).signs)


def lost_its_last_words(server: Process | None) -> bool:
    """Return whether the server gave up by itself, with a log that ends before it says why."""
    if server is None or server.exit_code != 1 or _best_sign(reading_of(server)):
        return False
    return not any(re.search(LAST_WORDS, line) for line in reading_of(server).tail)


def size_of_an_end(server: Process | None) -> float:
    """Return how bad it is that a launch has ended now: 1 before the first request, and less with each one served.

    The size falls slowly at first, because a crash can lose the log's last lines and so miscount by one or two.
    """
    served = server.log.full_reading().requests_served if server and server.log is not None else 0
    return _REQUESTS_THAT_HALVE_THE_SIZE / (_REQUESTS_THAT_HALVE_THE_SIZE + served)


def diagnose(server: Process | None, workers: Sequence[Process], endpoints: Mapping[str, str]) -> Finding | None:
    """Return what has ended the launch, or None if all its processes are well.

    `workers` are those that we started. `endpoints` has the address of every worker by name, attached ones too.
    """
    finding = _first_fault(server, workers, endpoints)
    if finding is None:
        return None
    return dataclasses.replace(finding, size=size_of_an_end(server))


def blame_for_stall(server: Process | None, workers: Mapping[Process, int], seconds: float) -> Finding:
    """Return the finding for a request that has made no progress for `seconds`. `workers` gives each one's port.

    A worker that leaves requests unread is the one that the server waits for. Otherwise the server is blamed.
    """
    message = f"no token or prefill step within timeouts.stall ({seconds:g} s)"
    culprit = SERVER
    if worker := _worker_with_unread_requests(workers):
        message += f"; {worker.name} leaves the server's requests unread"
        culprit = worker.name
    lines = last_lines(server) if server else ()
    return Finding(Cause.STALLED, message, culprit, lines, key="no-progress", size=size_of_an_end(server))


def _worker_with_unread_requests(ports: Mapping[Process, int]) -> Process | None:
    for worker, port in ports.items():
        with contextlib.suppress(RigFault):  # a lost host is reported by the alarm
            if worker.link.agent.unread(port=port):
                return worker
    return None


def _first_fault(server: Process | None, workers: Sequence[Process], endpoints: Mapping[str, str]) -> Finding | None:
    """Return the fault that came first. A dead worker takes its server with it, so the workers are asked first."""
    for worker in sorted(workers, key=lambda worker: worker.exited_at):
        if worker.exited.is_set() and not _died_of_its_server(worker, server):
            return _own_fault(worker, Cause.WORKER_DIED)

    for process in (*workers, server):
        if process and process.frozen:
            message = f"{process.name} is frozen: a signal has stopped it"
            return Finding(Cause.STALLED, message, process.name, key="frozen")

    server_has_trouble = server is not None and has_trouble(server)
    for worker in workers:
        if _best_sign(reading_of(worker)) and (has_trouble(worker) or server_has_trouble):
            return _own_fault(worker, Cause.WORKER_DIED)

    if server is None or not server_has_trouble:
        return None
    return _fault_in_server_log(server, workers, endpoints)


def _died_of_its_server(worker: Process, server: Process | None) -> bool:
    """Return whether a worker was ended by SIGPIPE, for answering a server that had already died."""
    server_is_gone = server is not None and server.exited.is_set()
    return server_is_gone and _signal_number(worker) == signal.SIGPIPE


def _fault_in_server_log(server: Process, workers: Sequence[Process], endpoints: Mapping[str, str]) -> Finding:
    """Return the fault of a server whose workers show none. The server's log may still put it on a worker."""
    finding = _own_fault(server, Cause.SERVER_DIED)
    reading = reading_of(server)
    evidence = "\n".join(finding.lines)
    named = [name for name, endpoint in endpoints.items() if re.search(rf"{re.escape(endpoint)}\b", evidence)]
    started_by_us = {worker.name for worker in workers}
    attached = [name for name in endpoints if name not in started_by_us]

    if finding.cause is Cause.OUT_OF_MEMORY and named:
        return dataclasses.replace(finding, message=f"{named[0]} ran out of memory", process=named[0])
    if finding.cause is Cause.RPC_VERSION_MISMATCH or reading.lost_first_exchange:
        return _version_mismatch(finding.lines, workers, attached)

    sign = _best_sign(reading)
    suspects = named or attached or list(endpoints)
    if sign and sign.cause is Cause.WORKER_DIED and suspects:
        culprit = suspects[0] if len(suspects) == 1 else None
        message = f"the server lost {' or '.join(suspects)}"
        if culprit not in attached:
            message += ", which is still running"
        blameless = not reading.began_loading
        return Finding(Cause.WORKER_DIED, message, culprit, finding.lines, blameless=blameless, key=finding.key)
    return finding


def _version_mismatch(lines: tuple[str, ...], workers: Sequence[Process], attached: Sequence[str]) -> Finding:
    """Return the finding for a server that could not agree on the RPC version, with the worker most likely meant."""
    reached = [worker for worker in workers if reading_of(worker).had_client]
    # The server may say which version it refused. Otherwise it stopped at the last worker that it reached.
    if refused := re.search(r"version mismatch: ([\d.]+)", "\n".join(lines)):
        suspects = [worker for worker in reached if reading_of(worker).rpc_version == refused[1]]
    else:
        suspects = reached[-1:]

    name: str | None = None
    other_side = "a worker"
    if suspects:
        name = suspects[0].name
        other_side = f"{name}, which speaks RPC v{reading_of(suspects[0]).rpc_version}"
    elif attached:
        name = other_side = attached[0]
    message = f"the server could not agree with {other_side}; build both from one commit"
    return Finding(Cause.RPC_VERSION_MISMATCH, message, name, lines, key="rpc-version")


def _best_sign(reading: Reading) -> Sign | None:
    """Return the most telling sign in a log that could explain the end of its process."""
    for sign in reading.signs:
        if sign.kind.role != "survived":
            return sign
    return None


def _own_fault(process: Process, died: Cause) -> Finding:
    """Return the fault of one process, by its own exit status and log. `died` is the cause if neither names one."""
    if fault := process.engine_fault:
        return fault.finding
    sign = _best_sign(reading_of(process))
    cause = _cause(process, sign, died)

    events = []
    if cause in _WHAT_HAPPENED:
        events.append(_WHAT_HAPPENED[cause])
    if process.exited.is_set():
        events.append(process.ending)
    message = f"{process.name} {' and '.join(events) or 'logged a fatal line'}"
    cause_is_vague = cause in (died, Cause.UNSUPPORTED, Cause.WRONG_BUILD)
    if cause_is_vague and sign and sign.kind.role == "cause" and not sign.kind.is_from_rig:
        message += f": {sign.kind.means}"

    lines = _evidence(process, sign)
    return Finding(cause, message, process.name, lines, crashed=_crashed(process), key=_key(process))


def _cause(process: Process, sign: Sign | None, died: Cause) -> Cause:
    """Return the cause of a process's end. What the operating system says counts for more than the log."""
    if process.oom_killed:
        return Cause.OUT_OF_MEMORY
    windows_status = status_of(process.exit_code)
    if windows_status and windows_status.cause:
        return windows_status.cause
    if sign and sign.cause not in (Cause.SERVER_DIED, Cause.WORKER_DIED):
        return sign.cause
    return died


def _evidence(process: Process, sign: Sign | None) -> tuple[str, ...]:
    """Return the log lines that show why a process ended, or its last lines if none does. No line comes twice."""
    lines: list[str] = []
    if sign is None or sign.kind.role == "end":
        lines += last_lines(process)
    if sign:
        lines += sign.lines
    if crash_line := reading_of(process).crash_line:
        lines.append(crash_line)
    return tuple(dict.fromkeys(lines))


def _key(process: Process) -> str:
    """Return which fault ended a process: the one that its log names, or else its signal or exit status."""
    if process.oom_killed:
        return "oom-killer"
    if key := _logged_key(process):
        return key
    if process.was_outlived or process.exit_code is None:
        return "ended-behind-wrapper"
    if status_of(process.exit_code):
        return f"status=0x{process.exit_code & 0xFFFFFFFF:08x}"
    number = _signal_number(process)
    if number is None:
        return f"status={process.exit_code}"
    if number in set(signal.Signals):
        return f"signal={signal.Signals(number).name.lower()}"
    return f"signal={number}"


def _logged_key(process: Process) -> str | None:
    """Return the key of the fault that a process's log names. Of a withheld log, return only a digest of that key."""
    assert process.log is not None
    reading = process.log.full_reading()
    key = key_in_log(reading, _best_sign(reading))
    is_withheld = reading is not process.log.reading
    if key and is_withheld:  # the line may be a private prompt's, which only looks like an abort
        return f"withheld[{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:8]}]"
    return key


def _signal_number(process: Process) -> int | None:
    """Return the signal that ended a process, be it directly or behind a shell, or None if no signal did."""
    code = process.exit_code
    if code is None or status_of(code):
        return None
    if code < 0:
        return -code
    if _SHELL_SIGNAL_OFFSET < code < _SHELL_SIGNAL_OFFSET + signal.NSIG:
        return code - _SHELL_SIGNAL_OFFSET
    return None


def _crashed(process: Process) -> bool | None:
    """Return whether a process crashed rather than chose to end, or None if a wrapper script hides that."""
    code = process.exit_code
    if reading_of(process).crash_line:
        return True
    if code is not None and not 0 <= code <= _SHELL_SIGNAL_OFFSET:
        return True
    if code == 0 and process.name == SERVER:
        return None  # a server that gives up never exits with 0, so this is a wrapper's status
    return False
