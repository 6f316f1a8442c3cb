"""Sorts one line of a log: where quoted text begins in it, and which kinds of trouble it may show.

A long log is a few lines over and over with other numbers. So a line is first reduced to its shape, in which every
digit is 0, and each shape meets the hundreds of patterns only once.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pytest_rig.llama.signs import HARMLESS, KINDS, QUOTES, Kind

LONGEST_LINE = 4000
"""Characters. The rest of a longer line is not read."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")
_QUOTES = [re.compile(pattern) for pattern in QUOTES]
_HARMLESS = [re.compile(pattern) for pattern in HARMLESS]
_LOGGER_PREFIX = re.compile(r"\d\.\d{3}\.\d{3} [DIWE] |\b(?:srv|slot|que|res) +[\w()~]+: |\bmain: |\b(?:INFO|VERB) \[")


@dataclass(frozen=True, slots=True)
class _SignPattern:
    kind: Kind
    for_lines: re.Pattern[str]
    for_shapes: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class Shape:
    """What all lines have in common that differ only in their digits."""

    head: str
    """The shape's text before any quoted text."""
    quote_at: int | None
    """Where the words of a user or a model begin, which are no evidence of anything."""
    has_logger_prefix: bool
    """The server's logger began this line, so it is not a further line of a prompt or a reply."""
    candidates: tuple[_SignPattern, ...]
    """The patterns that match the shape. A line's real digits may still rule them out."""

    def kinds_in(self, line: str) -> list[Kind]:
        """Return the kinds of trouble that a line of this shape shows, the most telling first."""
        kinds = []
        for candidate in self.candidates:
            text = line if candidate.kind.reads_quotes else line[: self.quote_at]
            if candidate.for_lines.search(text):
                kinds.append(candidate.kind)
        return kinds


def plain(line: str) -> str:
    """Return a line without colour codes and trailing space, and no longer than LONGEST_LINE."""
    line = line[:LONGEST_LINE].rstrip()
    return _COLOUR.sub("", line) if "\x1b" in line else line


def shape_of(line: str) -> Shape:
    """Return the shape of a plain line."""
    return _shape(line.translate(_DIGITS_TO_ZERO))


@functools.lru_cache(maxsize=1024)
def _shape(text: str) -> Shape:
    quotes = [pattern.search(text) for pattern in _QUOTES]
    quote_at = min((quote.start() for quote in quotes if quote), default=None)
    if quote_at is None:
        candidates = tuple(each for each in _SIGN_PATTERNS if each.for_shapes.search(text))
        if candidates and any(pattern.search(text) for pattern in _HARMLESS):
            candidates = ()
        return Shape(text, None, bool(_LOGGER_PREFIX.search(text)), candidates)

    head = _shape(text[:quote_at])
    # Such a pattern may look into the quoted text, but must begin where that begins.
    in_quote = tuple(each for each in _PATTERNS_THAT_READ_QUOTES if each.for_shapes.match(text, quote_at))
    return Shape(head.head, quote_at, head.has_logger_prefix, head.candidates + in_quote)


def _sign_patterns() -> list[_SignPattern]:
    patterns = []
    for kind in KINDS.values():
        for pattern in kind.patterns:
            patterns.append(_SignPattern(kind, re.compile(pattern), re.compile(pattern.translate(_DIGITS_TO_ZERO))))
    return patterns


_SIGN_PATTERNS = _sign_patterns()
_PATTERNS_THAT_READ_QUOTES = [each for each in _SIGN_PATTERNS if each.kind.reads_quotes]
