"""Reads a saved log of any size in constant memory."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.config.protocol import Logs
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import decode_chunks
from pytest_rig.llama.log_lines import LONGEST_LINE, plain
from pytest_rig.llama.router_log import RouterLog

_CHUNK = 16 * 1024
_NOT_LOGS = {
    "compressed; unpack it first": (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
    "a model, not a log": (b"GGUF\x02", b"GGUF\x03"),
    "a program, not a log": (b"\x7fELF",),
}
"""What a file is that starts with one of these."""


@dataclass
class Matches:
    """The lines of some logs that match one pattern."""

    pattern: str
    count: int = 0
    first: str | None = None
    """The first such line, with the name of its log and its number."""

    def add_if_matching(self, line: str, path: Path, number: int) -> None:
        if re.search(self.pattern, line):
            self.count += 1
            self.first = self.first or f"{path}:{number}: {line}"


def own_patterns(rig: RigConfig) -> dict[str, str]:
    """Return every pattern that a rig has for its logs, by its key in rigs.toml."""
    patterns = {}
    if rig.feature:
        patterns["feature.evidence"] = rig.feature.evidence
    for name, pattern in rig.logs.events.items():
        patterns[f"logs.events.{name}"] = pattern
    for number, own in enumerate(rig.logs.patterns):
        patterns[f"logs.patterns[{number}]"] = own.pattern
    if direct := rig.logs.direct_attention:
        patterns["logs.direct_attention"] = direct.replace("{k}", r"\w+").replace("{v}", r"\w+")
    return patterns


def read_log(path: Path, own: Logs | None = None, watched: Collection[Matches] = ()) -> RouterLog:
    """Return what a log file shows. `own` is a rig's `logs` table. Each of `watched` counts the lines it matches."""
    log = RouterLog(own)
    try:
        for number, line in enumerate(_lines(_text_of(path)), 1):
            log.feed(line)
            for matches in watched:
                matches.add_if_matching(plain(line), path, number)
    except OSError as error:
        fix = "; name the logs in it" if isinstance(error, IsADirectoryError) else ""
        raise InputError(f"{path}: cannot be read: {error.strerror}{fix}") from None
    return log


def _text_of(path: Path) -> Iterator[str]:
    """Yield a log's text piece by piece, with plain newlines and spaces. Raises InputError if the file is no log."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        for what, starts in _NOT_LOGS.items():
            if file.peek(8).startswith(starts):
                raise InputError(f"{path}: is {what}")
        # A log that was truncated under its writer starts with a hole, which reads as zeros.
        while (head := file.peek()).startswith(b"\0"):
            file.read(len(head) - len(head.lstrip(b"\0")))
        chunks = iter(functools.partial(file.read, _CHUNK), b"")
        for piece in decode_chunks(chunks, errors="replace"):
            # A crash can leave zeros anywhere. A log from a web page has no-break spaces.
            yield newlines.decode(piece.replace("\0", "").replace("\u00a0", " "))


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a text that comes in pieces. Of a very long line, only the start is kept."""
    unfinished = ""
    for piece in pieces:
        *finished, rest = (unfinished + piece).split("\n")
        yield from finished
        unfinished = rest[:LONGEST_LINE]
    if unfinished:
        yield unfinished
