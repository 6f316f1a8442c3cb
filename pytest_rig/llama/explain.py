"""Finds what went wrong from saved logs alone, where no exit status says which process died."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.placement import Buffers
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.router_log import ChildLog, RouterLog
from pytest_rig.llama.signs import KINDS, Kind, Sign

_AFTER_ALL_KINDS = len(KINDS)
"""The rank of a sign that tells less than any in signs.toml."""


@dataclass(frozen=True)
class Source:
    """The lines of one process: a whole log, or the part of a router's log that one child wrote."""

    log: str
    reading: Reading
    child: ChildLog | None = None

    def __str__(self) -> str:
        return f"{self.log}, {self.child.title}" if self.child else self.log


def sources(logs: Mapping[str, Reading | RouterLog]) -> Iterator[Source]:
    """Yield each process that has lines in these logs, which are given by name."""
    for name, log in logs.items():
        if isinstance(log, Reading):
            yield Source(name, log)
            continue
        yield Source(name, log.own)
        for child in log.children:
            yield Source(name, child.reading, child)


def explain(logs: Mapping[str, Reading | RouterLog]) -> Finding | None:
    """Return the most telling finding in the logs of one launch, or None if they show no trouble."""
    found = findings(logs)
    return found[0] if found else None


def findings(logs: Mapping[str, Reading | RouterLog]) -> list[Finding]:
    """Return one finding for each process in trouble.

    What can explain a death comes first. Then a worker comes before a server, which only echoes its worker's trouble.
    """
    processes = list(sources(logs))
    rpc_versions = {source.log: source.reading.rpc_version for source in processes if source.reading.rpc_version}
    ranked = []
    for source in processes:
        signs = [*_logged_signs(source.reading), *_silent_exit(source), *_unused_workers(source.reading)]
        if not signs:
            continue
        sign = min(signs, key=lambda sign: (_was_survived(sign), sign.kind.rank))
        finding = _finding(source, sign, rpc_versions)
        if source.child:
            finding = dataclasses.replace(finding, message=f"{source.child.title}: {finding.message}")
        order = (_was_survived(sign), not source.reading.is_worker, sign.kind.rank)
        ranked.append((order, finding))
    ranked.sort(key=lambda entry: entry[0])
    return [finding for _, finding in ranked]


def _was_survived(sign: Sign) -> bool:
    """Return whether a sign explains no death. A rig's own pattern is always taken to explain one."""
    return sign.kind.role == "survived" and not sign.kind.is_from_rig


def _logged_signs(reading: Reading) -> Iterator[Sign]:
    """Yield a log's signs, leaving out that one backend found no GPU where another backend uses one."""
    for sign in reading.signs:
        is_about_an_idle_backend = sign.cause is Cause.CPU_FALLBACK and not sign.kind.is_from_rig and reading.uses_gpu
        if not is_about_an_idle_backend:
            yield sign


def _silent_exit(source: Source) -> Iterator[Sign]:
    """Yield a sign for a router's child that has ended unasked, as its own lines may not say so."""
    if source.child and source.child.has_crashed:
        means = f"it ended with status {source.child.exit_code}, and its log does not say why"
        kind = Kind(Cause.SERVER_DIED, (), means, role="end", rank=_AFTER_ALL_KINDS)
        yield Sign(kind.cause, False, tuple(source.reading.tail)[-3:], kind)


def _unused_workers(reading: Reading) -> Iterator[Sign]:
    """Yield a sign for each worker that a server lists as a device and has put no weights on."""
    placement = reading.placement
    if not placement:
        return
    # Where `--fit` has shrunk the launch, that may be why, and so it tells more.
    rank = _AFTER_ALL_KINDS if reading.fitted else KINDS["no-gpu"].rank
    for device in reading.devices.values():
        if device.name.startswith("RPC") and not placement.get(device.place, Buffers()).model_mib:
            means = f"the worker at {device.place} holds no weights"
            kind = Kind(Cause.WORKER_UNUSED, (), means, role="survived", rank=rank)
            yield Sign(kind.cause, False, (), kind)


def _finding(source: Source, sign: Sign, rpc_versions: Mapping[str, str]) -> Finding:
    """Return the finding for a process's best sign. `rpc_versions` has each worker's version by its log's name."""
    if sign.cause is Cause.WORKER_DIED and source.reading.lost_first_exchange:
        message = "likely, not certain: the server lost its first exchange with a worker"
        if len(rpc_versions) != 1:
            return Finding(Cause.RPC_VERSION_MISMATCH, message, source.log, sign.lines)
        ((worker, version),) = rpc_versions.items()
        return Finding(Cause.RPC_VERSION_MISMATCH, f"{message}, which speaks v{version}", worker, sign.lines)

    cause = sign.cause
    if cause is Cause.SERVER_DIED and source.reading.is_worker:
        cause = Cause.WORKER_DIED
    return Finding(cause, sign.kind.means, source.log, sign.lines)
