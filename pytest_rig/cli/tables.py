"""Plain columns for the terminal, in which whatever a record holds stays text."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.report.digest import printable


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def change(old: float, new: float) -> str:
    return f"{(new - old) / abs(old):+.1%}" if old else ""
