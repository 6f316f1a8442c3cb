"""Puts any text into Markdown so that it shows as it is written, and mentions or links nobody."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytest_rig.report.digest import printable

_ACTIVE = re.compile(
    r"""
    [\\`*_\[\]<>|&~@$\#]         # markup, HTML, a mention, a formula or an issue's number
    | :// | www\.                # a link
    | :[\w+-]+:                  # an emoji
    | ^([-+=]+|\d+[.)])$         # the start of a list, or a heading's underline
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""Finds, in one word, what Markdown or a site such as GitHub would act on."""


def code(text: str) -> str:
    """The text as one line of inline code. Empty for blank text."""
    line = " ".join(printable(text).split())
    if not line:
        return ""
    ticks = "`" * (_most_backticks_in_a_row(line) + 1)
    if "`" in line:
        line = f" {line} "  # or a backtick at either end would join the delimiter
    return f"{ticks}{line}{ticks}"


def escaped(text: str) -> str:
    """The text as one line, in which each word that would be acted on is set as code.

    A backslash would stop neither a mention nor a link. Inline code stops everything.
    """
    return " ".join(_escaped_word(word) for word in printable(text).split())


def _escaped_word(word: str) -> str:
    """The word as code if it would be acted on. Harmless punctuation around it stays outside the code."""
    if not _ACTIVE.search(word):
        return word
    core = word.lstrip("(").rstrip("),;.:")
    if word.startswith(":") or not _ACTIVE.search(core):  # the punctuation is itself active, as in ":tada:" or "1."
        return code(word)
    before, _, after = word.partition(core)
    return f"{before}{code(core)}{after}"


def fenced(text: str, language: str = "text") -> str:
    """The text as a block of code, in a fence that nothing in the text can close."""
    fence = "`" * max(3, _most_backticks_in_a_row(text) + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _most_backticks_in_a_row(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already. Empty if there are no rows."""
    body = [_table_line(row) for row in rows]
    if not body:
        return ""
    rule = "|" + "---|" * len(header)
    return "\n".join([_table_line(header), rule, *body])


def _table_line(cells: Sequence[str]) -> str:
    # In a table, a bar ends the cell even inside inline code.
    text = " | ".join(cell.replace("|", "\\|") for cell in cells)
    return f"| {text} |"
