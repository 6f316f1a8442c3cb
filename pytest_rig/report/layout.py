"""Fits labelled sections of text into a number of lines and columns, without ever cutting a word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from pytest_rig.report.digest import printable

LABEL_WIDTH = 13
_ELLIPSIS = "..."
_LINES_PER_ITEM = 3
_COMMANDS = ("pytest-rig ", "pytest ", "sudo ", "sh ", "ssh ", "ln ")


@dataclass(frozen=True)
class Section:
    label: str
    items: Sequence[str]
    rank: int = 0
    """Where room is short, a lower rank gets it first. A section of rank 0 is always shown whole."""
    separator: str | None = None
    """Joins the items, which then share lines. With none, each item starts a line."""
    most_lines: int = 6


Line = tuple[str, str]
"""A label, which is empty after a section's first line, and a text."""


def fit(sections: Sequence[Section], width: int, height: int) -> list[Line]:
    """The sections' lines. Only sections of rank 0 can make them take more than `height` rows of a terminal."""
    room = width - LABEL_WIDTH
    sections = [section for section in sections if section.items]
    whole = {index: _whole(section, room) for index, section in enumerate(sections) if not section.rank}
    left = height - sum(rows_taken(" " * LABEL_WIDTH + line, width) for lines in whole.values() for line in lines)

    # Each section gets a first line in the order of the ranks, and then each a second, and so on. The two most
    # important ranks get two lines at a time.
    by_rank = sorted((index for index in range(len(sections)) if index not in whole), key=lambda i: sections[i].rank)
    wanted = {index: len(_shortened(sections[index], room, sections[index].most_lines)) for index in by_rank}
    given = dict.fromkeys(by_rank, 0)
    while left > 0 and given != wanted:
        for index in by_rank:
            more = min(2 if sections[index].rank <= 2 else 1, wanted[index] - given[index], left)
            given[index] += more
            left -= more

    lines: list[Line] = []
    for index, section in enumerate(sections):
        texts = whole[index] if index in whole else _shortened(section, room, given[index])
        lines += [("" if number else section.label, text) for number, text in enumerate(texts)]
    return lines


def rows_taken(line: str, width: int) -> int:
    """How many rows a terminal needs for the line."""
    return max(1, math.ceil(cell_len(line) / width))


def _whole(section: Section, room: int) -> list[str]:
    if section.separator:
        return _wrapped(_pieces(section, room), room)
    lines = []
    for item in section.items:
        if item.startswith(_COMMANDS):  # the terminal wraps it, so that it can be copied in one piece
            lines.append(printable(item).replace("\n", " "))
        else:
            lines += _wrapped(printable(item).split(), room)
    return lines


def _shortened(section: Section, room: int, most: int) -> list[str]:
    """At most `most` lines. What does not fit is marked by "..." or counted."""
    if not most:
        return []
    if section.separator:
        return _cut([piece for piece in _pieces(section, room) if cell_len(piece) <= room], room, most)
    items = section.items
    shown = items[: max(1, most // 2) if len(items) > most else most]
    lines: list[str] = []
    for number, item in enumerate(shown):
        later = len(shown) - number - 1
        share = min(_LINES_PER_ITEM, most - len(lines) - later)
        ending = f"(and {len(items) - len(shown)} more)" if not later and len(shown) < len(items) else ""
        lines += _cut(_words(item, room), room, share, ending)
    return lines


def _words(text: str, room: int) -> list[str]:
    """The text's words. A path that is longer than a line loses its folders, and any other such word is left out."""
    words = []
    for word in printable(text).split():
        if cell_len(word) > room:
            word = f"{_ELLIPSIS}/{word.rpartition('/')[2]}"
        words.append(word if cell_len(word) <= room else f"[{_ELLIPSIS}]")
    return words


def _pieces(section: Section, room: int) -> list[str]:
    """The items with their separators. An item stays on one line if it fits on one."""
    pieces = []
    for number, item in enumerate(section.items, 1):
        text = " ".join(printable(item).split())
        if number < len(section.items):
            text += section.separator or ""
        pieces += [text] if cell_len(text) <= room else _words(text, room)
    return pieces


def _wrapped(words: Sequence[str], room: int) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _cut(words: Sequence[str], room: int, most: int, ending: str = "") -> list[str]:
    """As many whole words as fit in `most` lines, followed by `ending`."""
    last = [ending] if ending else []
    fitting = len(" ".join(_wrapped(words[: most * room], room)[:most]).split())
    kept = list(words[: fitting + 1])  # one more than fits, if there are more
    lines = _wrapped([*kept, *last], room)
    while len(lines) > most and kept:
        kept.pop()
        lines = _wrapped([*kept, _ELLIPSIS, *last], room)
    return lines[:most]
