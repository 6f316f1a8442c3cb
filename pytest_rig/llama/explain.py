"""The reading of saved logs, where no exit status says who died."""

from __future__ import annotations

import dataclasses
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.config.protocol import Logs
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, Finding, InputError
from pytest_rig.llama.placement import Buffers
from pytest_rig.llama.reading import LONGEST_LINE, Reading, Sign, plain
from pytest_rig.llama.router_log import ChildLog, RouterLog
from pytest_rig.llama.signs import KINDS, Kind

_NO_LOGS = {
    **dict.fromkeys((b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "compressed; unpack it first"),
    **dict.fromkeys((b"GGUF\x02", b"GGUF\x03"), "a model, not a log"),
    b"\x7fELF": "a program, not a log",
}


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        head = file.peek(200)
        if kind := next((kind for magic, kind in _NO_LOGS.items() if head.startswith(magic)), None):
            raise InputError(f"{path}: is {kind}")
        is_sparse = head.startswith(bytes(4))  # a file that was truncated under its writer starts with zeros
        text = io.TextIOWrapper(file, "utf-8" if is_sparse else json.detect_encoding(head), errors="replace")
        continued = False
        while line := text.readline(LONGEST_LINE):
            if text_in_line := line.lstrip("\0"):
                if not continued:
                    yield text_in_line.replace("\u00a0", " ")  # as copied from a web page
                continued = not line.endswith("\n")


def read_log(path: Path, own: Logs | None = None, watched: Collection[Matches] = ()) -> RouterLog:
    """Each of `watched` is told of the lines that it matches."""
    log = RouterLog(own)
    try:
        for number, line in enumerate(_lines(path), 1):
            log.feed(line)
            for each in (each for each in watched if re.search(each.pattern, plain(line))):
                each.count, each.first = each.count + 1, each.first or f"{path}:{number}: {plain(line)}"
    except OSError as error:
        fix = "; name the logs in it" if isinstance(error, IsADirectoryError) else ""
        raise InputError(f"{path}: cannot be read: {error.strerror}{fix}") from None
    return log


@dataclass
class Matches:
    pattern: str
    count: int = 0
    first: str | None = None
    """With the name of its log and its line's number."""


def own_patterns(rig: RigConfig) -> dict[str, str]:
    """By their key in rigs.toml."""
    patterns = {"feature.evidence": rig.feature.evidence} if rig.feature else {}
    patterns |= {f"logs.events.{name}": pattern for name, pattern in rig.logs.events.items()}
    patterns |= {f"logs.patterns[{number}]": each.pattern for number, each in enumerate(rig.logs.patterns)}
    if direct := rig.logs.direct_attention:
        patterns["logs.direct_attention"] = direct.replace("{k}", r"\w+").replace("{v}", r"\w+")
    return patterns


@dataclass(frozen=True)
class Source:
    """The lines of one process."""

    log: str
    reading: Reading
    child: ChildLog | None = None

    def __str__(self) -> str:
        return f"{self.log}, {self.child.title}" if self.child else self.log


def sources(logs: Mapping[str, Reading | RouterLog]) -> Iterator[Source]:
    for name, log in logs.items():
        if isinstance(log, Reading):
            yield Source(name, log)
        else:
            yield Source(name, log.own)
            yield from (Source(name, child.reading, child) for child in log.children)


def explain(logs: Mapping[str, Reading | RouterLog]) -> Finding | None:
    """The first cause among the logs of one launch, by name."""
    return next(iter(findings(logs)), None)


def findings(logs: Mapping[str, Reading | RouterLog]) -> list[Finding]:
    """One for each process in trouble. A death comes first, and what a worker says before its server's echo."""
    processes, ranked = list(sources(logs)), []
    banners = {each.log: each.reading.rpc_version for each in processes if each.reading.rpc_version}
    for source in processes:
        if signs := _signs(source):
            sign = min(signs, key=_weight)
            finding = _finding(source, sign, banners)
            if source.child:
                finding = dataclasses.replace(finding, message=f"{source.child.title}: {finding.message}")
            survived, rank = _weight(sign)
            ranked.append(((survived, not source.reading.is_worker, rank), finding))
    return [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]


def _weight(sign: Sign) -> tuple[bool, int]:
    return sign.kind.role == "survived" and sign.kind.rank >= 0, sign.kind.rank


def _signs(source: Source) -> list[Sign]:
    """With those that no single line shows."""
    reading, child = source.reading, source.child
    signs = [
        sign
        for sign in reading.signs
        if not (sign.cause is Cause.CPU_FALLBACK and sign.kind.rank >= 0 and reading.uses_gpu)  # by another backend
    ]
    if child and child.exit_code and not child.stopped:
        means = f"it ended with status {child.exit_code}, and its log does not say why"
        kind = Kind(Cause.SERVER_DIED, (), means, "end", rank=len(KINDS))
        signs.append(Sign(kind.cause, False, tuple(reading.tail)[-3:], kind))
    for device in reading.devices.values():
        idle = reading.placement and not reading.placement.get(device.place, Buffers()).model_mib
        if idle and device.name.startswith("RPC"):
            means = f"the worker at {device.place} holds no weights"
            rank = len(KINDS) if reading.fitted else KINDS["no-gpu"].rank  # `--fit` may be why
            signs.append(
                Sign(Cause.WORKER_UNUSED, False, (), Kind(Cause.WORKER_UNUSED, (), means, "survived", rank=rank))
            )
    return signs


def _finding(source: Source, sign: Sign, banners: Mapping[str, str]) -> Finding:
    if sign.cause is Cause.WORKER_DIED and source.reading.lost_first_exchange:
        return _version_skew(banners, source.log, sign.lines)
    cause = Cause.WORKER_DIED if sign.cause is Cause.SERVER_DIED and source.reading.is_worker else sign.cause
    return Finding(cause, sign.kind.means, source.log, sign.lines)


def _version_skew(banners: Mapping[str, str], server: str, lines: tuple[str, ...]) -> Finding:
    message = "likely, not certain: the server lost its first exchange with a worker"
    if len(banners) == 1:
        ((worker, version),) = banners.items()
        return Finding(Cause.RPC_VERSION_MISMATCH, f"{message}, which speaks v{version}", worker, lines)
    return Finding(Cause.RPC_VERSION_MISMATCH, message, server, lines)
