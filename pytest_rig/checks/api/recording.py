"""A file of recorded requests, read a line at a time."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import InputError

LONGEST_LINE = 32 << 20
_PATH_BY_KEY = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}


@dataclass(frozen=True)
class Recorded:
    line: int
    path: str
    body: Json


def recorded_requests(path: Path) -> Iterator[Recorded]:
    """Plain bodies, or the lines of an OpenAI batch. A message names a bad line, and never quotes it."""
    number = 0
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")
            while line := text.readline(LONGEST_LINE + 1):
                number += 1
                if line.strip():
                    yield _request(number, line)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}:{number or 1}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{number}: {error}") from None


def _request(number: int, line: str) -> Recorded:
    if len(line) > LONGEST_LINE:
        raise ValueError(f"is longer than {LONGEST_LINE >> 20} MiB; is it the right file?")
    try:
        entry = json.loads(line.encode())
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON ({error.msg}, at column {error.colno}); put one whole request on each line"
        ) from None
    body = entry.get("body", entry) if isinstance(entry, dict) else None
    if not isinstance(body, dict) or not (key := next((key for key in _PATH_BY_KEY if key in body), None)):
        raise ValueError("is no request: it must be an object with `messages` or `prompt`, or have such a `body`")
    if entry.get("url", _PATH_BY_KEY[key]) not in (_PATH_BY_KEY[key], _PATH_BY_KEY[key].removeprefix("/v1")):
        raise ValueError(f"has another `url` than {_PATH_BY_KEY[key]}; only chats and completions are replayed")
    return Recorded(number, _PATH_BY_KEY[key], body)


def check_recording(rig: RigConfig) -> tuple[Path, int]:
    """The rig's file, and how many requests it has."""
    assert rig.replay
    path = Path(expand_path(rig, "replay", rig.replay.file))
    if not (count := sum(1 for _ in recorded_requests(path))):
        raise InputError(f"{path}: holds no request")
    return path, count
