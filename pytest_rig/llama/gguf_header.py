"""Reads what a stand-in needs from the start of a GGUF file, which may be far too large to fetch whole."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import Any, BinaryIO

_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""By GGUF's number for the type."""
_STRING = 8
_ARRAY = 9
_LARGEST = 1 << 28
"""Bytes. No real header comes near this, so a larger one is a damaged file."""
_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class ModelTraits:
    """What decides how the server treats a model, apart from its weights."""

    templates: dict[str, str] = field(default_factory=dict)
    """Its chat templates, by their keys in the file."""
    start_token: str = ""
    end_token: str = ""
    is_recurrent: bool = False
    has_sliding_window: bool = False
    is_for_embeddings: bool = False
    """It was made to embed or to rerank, and not to write."""


def read_traits(file: BinaryIO) -> ModelTraits:
    """The traits of the model in a GGUF file. Raises ValueError if its header cannot be read."""
    values = _Reader(file).metadata()
    tokens = values.get("tokenizer.ggml.tokens")

    def token(name: str) -> str:
        number = values.get(f"tokenizer.ggml.{name}_token_id")
        if isinstance(tokens, list) and isinstance(number, int) and 0 <= number < len(tokens):
            return str(tokens[number])
        return ""

    architecture = values.get("general.architecture")
    recurrent_prefixes = tuple(f"{architecture}.{kind}." for kind in ("ssm", "wkv", "shortconv"))
    is_encoder = values.get(f"{architecture}.attention.causal") is False
    return ModelTraits(
        templates={key: text for key, text in values.items() if key.startswith(_TEMPLATE) and isinstance(text, str)},
        start_token=token("bos"),
        end_token=token("eos"),
        is_recurrent=any(key.startswith(recurrent_prefixes) for key in values),
        has_sliding_window=bool(values.get(f"{architecture}.attention.sliding_window")),
        is_for_embeddings=is_encoder or f"{architecture}.pooling_type" in values,
    )


class _Reader:
    """The key-value pairs of versions 2 and 3 of the format, little-endian."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._bytes_left = _LARGEST

    def metadata(self) -> dict[str, Any]:
        if self._read(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("it is no GGUF file of a known version")
        self._number("Q")  # how many tensors follow
        values = {}
        for _ in range(self._number("Q")):
            key = self._string()
            values[key] = self._value(self._number("I"))
        return values

    def _value(self, kind: int) -> Any:
        """One value. An array of numbers is passed over, and gives None."""
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(_format_of(kind))
        item_kind = self._number("I")
        count = self._number("Q")
        if item_kind == _STRING:
            return [self._string() for _ in range(count)]
        self._read(count * struct.calcsize(f"<{_format_of(item_kind)}"))
        return None

    def _string(self) -> str:
        return self._read(self._number("Q")).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        layout = f"<{letter}"
        return struct.unpack(layout, self._read(struct.calcsize(layout)))[0]

    def _read(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError(f"its header claims more than {_LARGEST >> 20} MiB")
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("it ends within its header")
        return data


def _format_of(kind: int) -> str:
    if kind not in _NUMBER_FORMATS:
        raise ValueError(f"its header has a value of the unknown type {kind}")
    return _NUMBER_FORMATS[kind]
