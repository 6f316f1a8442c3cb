"""Plots of the history: a panel a metric, with its steps and drifts marked."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_rig.core.outcomes import InputError
from pytest_rig.judge.bars import kind_of
from pytest_rig.record.folder import RUNS, folder_of, read_record
from pytest_rig.record.history import DATABASE, Series, open_history
from pytest_rig.record.series import values_in
from pytest_rig.report.digest import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_PANELS = 8
_LINE, _FLAG, _GRID = "#0072b2", "#d55e00", "#dddddd"


def draw_trend(run_folder: Path, rig: str, out: Path) -> bool:
    """The history of this run's headline metrics, from the runs beside it. False if none has an earlier value."""
    record, runs = read_record(run_folder), folder_of(run_folder).resolve().parent
    own = {key for key, _ in values_in(record) if key.is_headline}
    # A folder that merely holds someone's --rig-out is not ours to write in.
    with open_history(runs, keep=runs.name == RUNS or (runs / DATABASE).exists()) as history:
        series = [each for each in history.series(rig, until=record.started) if each.key in own]
    return draw_series(series, out)


def most_telling(series: Iterable[Series]) -> list[Series]:
    """Those with a flag first, then gate_perf's, then the longest."""
    long_enough = (each for each in series if len(each.points) > 1)
    ranked = sorted(long_enough, key=lambda s: (not s.shifts, "gate_perf" not in s.key.test, -len(s.points)))
    return ranked[:MOST_PANELS]


def draw_series(series: Sequence[Series], out: Path) -> bool:
    if not (shown := most_telling(series)):
        return False
    from matplotlib.figure import Figure

    columns = min(2, len(shown))
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(5.5 * columns, 2.6 * rows), layout="constrained")
    for place, each in enumerate(shown, 1):
        _panel(figure.add_subplot(rows, columns, place), each)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
            figure.savefig(out, dpi=110, format="svg" if out.suffix == ".svg" else "png")
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror}") from None
    return True


def _panel(axes: Axes, series: Series) -> None:
    key, values = series.key, series.values
    axes.plot(values, color=_LINE, marker="o", markersize=3, linewidth=1)
    if kind_of(key.metric) == "speed_ratio":
        axes.axhline(1, color="grey", linewidth=0.8)
    for shift in series.shifts:
        size = "" if shift.change is None else f" {shift.change:+.0%}"
        axes.axvspan(shift.start, shift.end, color=_FLAG, alpha=0.12, linewidth=0)
        axes.plot([shift.start, shift.end], [shift.before, shift.after], color=_FLAG, label=shift.kind + size)
    if series.shifts:
        axes.legend(fontsize=8, frameon=False)
    where = ", ".join(filter(None, [key.rig, key.short_test, key.cell and f"cell {key.cell}"]))
    axes.set_title(printable(f"{key.metric[:70]}\n{where[:80]}"), loc="left", fontsize=9, parse_math=False)
    axes.set_ylabel(printable(series.unit), fontsize=8, parse_math=False)
    ticks = sorted({round(n * (len(values) - 1) / 4) for n in range(5)})
    days = (time.strftime("%b %d", time.localtime(series.points[tick].started)) for tick in ticks)
    axes.set_xticks(ticks, [f"run {tick + 1}\n{day}" for tick, day in zip(ticks, days, strict=True)])
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", color=_GRID)
    axes.spines[["top", "right"]].set_visible(False)
