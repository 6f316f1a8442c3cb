"""Turns the bytes of a user's file into text. It may be UTF-8, UTF-16 as PowerShell writes it, or UTF-32."""

from __future__ import annotations

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_rig.core.outcomes import InputError

LIMIT = 1024**2
"""Bytes. No file of settings is larger."""


def decode_chunks(chunks: Iterable[bytes], errors: str = "strict") -> Iterator[str]:
    """Return the text of a file of any size, piece by piece. `errors` is as for `bytes.decode`."""
    rest = iter(chunks)
    first = next(rest, b"")
    return codecs.iterdecode(itertools.chain([first], rest), json.detect_encoding(first), errors)


def read_text(path: Path) -> str:
    """Return the text of a small file, with plain newlines. Raises InputError if it cannot be read as text."""
    try:
        with path.open("rb") as file:
            data = file.read(LIMIT + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return decode(data, path)


def decode(data: bytes, name: Path | str) -> str:
    """Return the text of a small file's bytes, with plain newlines. `name` is what errors call the file."""
    if len(data) > LIMIT:
        raise InputError(f"{name}: is larger than 1 MiB; is it the right file?")
    try:
        text = "".join(decode_chunks([data]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}:{line}: holds a zero byte, so it is not a text file; save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\x1a")  # with which `copy` ends a file on Windows


def encode_like(existing: bytes, text: str) -> bytes:
    """Return `text` in the encoding of a file that begins with the bytes `existing`, ready to be appended to it."""
    encoding = json.detect_encoding(existing).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):  # these would write a second byte-order mark
        encoding += "-le" if existing.startswith(codecs.BOM_UTF16_LE) else "-be"
    return text.encode(encoding)
