"""Plain columns for the terminal. Whatever a cell holds is shown as text, never as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pytest_rig.report.digest import printable

_UNLIMITED_WIDTH = 10_000


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print aligned columns. They are folded to fit a terminal, and never in a pipe or a file."""
    columns = [Column(title, overflow="fold") for title in header]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_as_text, row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def _as_text(cell: str | Text) -> Text:
    """A string as one line in which rich looks for no markup. A Text has its style already, and is kept."""
    if isinstance(cell, Text):
        return cell
    return Text(printable(" ".join(cell.split())))


def relative_change(old: float, new: float) -> str:
    """The change as a signed percentage of `old`, such as "-3.5%". Empty if `old` is zero."""
    return f"{(new - old) / abs(old):+.1%}" if old else ""
