"""Reads a small text file as people's editors save it: UTF-8, or PowerShell's UTF-16."""

from __future__ import annotations

import json
from pathlib import Path

from pytest_rig.core.outcomes import InputError

LIMIT = 1024**2


def read_text(path: Path) -> str:
    """The file's text, with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(LIMIT + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return decode(data, path)


def decode(data: bytes, path: Path | str) -> str:
    if len(data) > LIMIT:
        raise InputError(f"{path}: is larger than 1 MiB; is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}:{line}: holds a zero byte, so it is not a text file, or mixes two encodings")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
