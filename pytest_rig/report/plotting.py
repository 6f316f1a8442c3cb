"""The look that all charts share. Importing this loads matplotlib, so it is never imported during a run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from pytest_rig.record.folder import open_atomically
from pytest_rig.report.digest import clipped, printable

BLUE = "#0072b2"
ORANGE = "#e69f00"
RED = "#d1342f"
GREEN = "#009e73"
GREY = "#6b7280"
_PINK = "#cc79a7"
_LIGHT_BLUE = "#56b4e9"

_STYLE: dict[Any, Any] = {
    # A label may hold anything that a model or a user wrote, and must not be read as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, _PINK, _LIGHT_BLUE, GREEN, GREY]),
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "lines.markersize": 4,
}
_WIDTH_INCHES = 8
_MAX_HEIGHT_INCHES = 40


@contextlib.contextmanager
def chart_style() -> Iterator[None]:
    """Draw and save figures inside this block. It also silences warnings, such as of glyphs that the font lacks."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def new_figure(height: float) -> Figure:
    """An empty figure of the usual width, and of this height in inches up to a limit."""
    return Figure(figsize=(_WIDTH_INCHES, min(height, _MAX_HEIGHT_INCHES)), layout="constrained")


def short_label(value: object) -> str:
    """Any value as one short, printable line."""
    return clipped(" ".join(printable(str(value)).split()), 48)


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure whole or not at all: as SVG if the path ends in .svg, and otherwise as PNG."""
    with open_atomically(path) as file:
        figure.savefig(file, dpi=110, format="svg" if path.suffix == ".svg" else "png")
