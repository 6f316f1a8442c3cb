"""A file of recorded requests, read a line at a time. No error message quotes the file, which may be private."""

from __future__ import annotations

import functools
import io
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.forms import ANTHROPIC, Form, form_of
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import decode_chunks

LONGEST_LINE = 32 * 1024**2
"""Characters."""
_CHUNK_BYTES = 64 * 1024


@dataclass(frozen=True)
class Recorded:
    """One request of the file."""

    line: int
    form: Form
    body: Json = field(repr=False)


def recorded_requests(path: Path) -> Iterator[Recorded]:
    """Each request in the file. A line is a plain body, or a line of a batch for OpenAI or Anthropic."""
    number = 1
    try:
        with path.open("rb") as file:
            # One line at a time, so that an undecodable byte is blamed on its own line.
            chunks = iter(functools.partial(file.readline, _CHUNK_BYTES), b"")
            for line in _lines(decode_chunks(chunks)):
                if line.strip():
                    yield _parse(number, line)
                number += 1
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}:{number}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{number}: {error}") from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """The lines of a text that comes in pieces, whichever line ends it has. Raises ValueError at an overlong one."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = io.StringIO()
    for piece in pieces:
        *ended, rest = newlines.decode(piece).split("\n")
        for end in ended:
            yield line.getvalue() + end
            line = io.StringIO()
        line.write(rest)
        if line.tell() > LONGEST_LINE:
            raise ValueError(f"is longer than {LONGEST_LINE // 1024**2} MiB; is it the right file?")
    yield line.getvalue()


def _parse(number: int, line: str) -> Recorded:
    """The request on one line. Raises ValueError if it is none."""
    try:
        entry = json.loads(line, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg}, at column {error.colno})"
        raise ValueError(f"{problem}; put one whole request on each line, and save the file as UTF-8") from None
    if not isinstance(entry, dict):
        raise ValueError("is no request: it must be a JSON object; put one whole request on each line")

    body = entry.get("body", entry)
    url = entry.get("url")
    if "custom_id" in entry and "params" in entry:  # a line of an Anthropic batch
        body = entry["params"]
        url = ANTHROPIC.path
    if not isinstance(body, dict):
        raise ValueError("is no request: its body must be a JSON object")
    return Recorded(number, form_of(body, url), body)


def _finite(text: str) -> float:
    """Parses a number. Python reads NaN and Infinity, which are not JSON and could not be sent."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("is not JSON: it holds NaN or an infinite number")
    return number


def check_recording(rig: RigConfig) -> tuple[Path, int]:
    """Reads the rig's whole file, and returns its path and how many requests it has. Raises InputError if it is bad."""
    assert rig.replay
    path = Path(expand_path(rig, "replay", rig.replay.file))
    count = sum(1 for _ in recorded_requests(path))
    if not count:
        raise InputError(f"{path}: holds no request")
    return path, count
