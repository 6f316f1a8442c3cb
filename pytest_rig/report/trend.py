"""Plots of the history: a panel for each metric, with its steps and drifts marked."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pytest_rig.record.folder import folder_of, read_record
from pytest_rig.record.history import Series, keeps_history, open_history
from pytest_rig.record.series import SPEED_RATIO, metric_kind, values_in
from pytest_rig.report.digest import printable
from pytest_rig.report.plotting import BLUE, GREY, RED, chart_style, save_figure

MAX_PANELS = 8
_TICKS = 5


def draw_trend(run_folder: Path, rig: str, out: Path) -> bool:
    """Plot a run's headline metrics on one rig, with their values in the earlier runs beside its folder.

    Returns False, and writes nothing, if none of them has an earlier value.
    """
    record = read_record(run_folder)
    keys = [key for key, _ in values_in(record) if key.rig == rig and key.is_headline]
    if not keys:
        return False
    runs = folder_of(run_folder).resolve().parent
    with open_history(runs, save=keeps_history(runs)) as history:
        return draw_series((history.load(key, until=record.started) for key in keys), out)


def most_important(all_series: Iterable[Series]) -> list[Series]:
    """The series that are worth a panel, the most important first. Only those are kept in memory."""
    long_enough = (series for series in all_series if len(series.points) > 1)
    return heapq.nlargest(MAX_PANELS, long_enough, key=_importance)


def _importance(series: Series) -> tuple[bool, bool, bool, int]:
    """A sort key: flagged series rank highest, then speed ratios, then other headline metrics, then long series."""
    is_flagged = bool(series.shifts)
    # A ratio comes from repeated, paired measurements, so it says more than a rate that was measured once.
    is_ratio = metric_kind(series.key.metric) == SPEED_RATIO
    return is_flagged, is_ratio, series.key.is_headline, len(series.points)


def draw_series(all_series: Iterable[Series], out: Path) -> bool:
    """Plot the most important series as PNG or SVG. Returns False, and writes nothing, if all are too short."""
    shown = most_important(all_series)
    if not shown:
        return False
    columns = min(2, len(shown))
    rows = math.ceil(len(shown) / columns)
    out.parent.mkdir(parents=True, exist_ok=True)
    with chart_style():
        figure = Figure(figsize=(5.5 * columns, 2.6 * rows), layout="constrained")
        for position, series in enumerate(shown, 1):
            _draw_panel(figure.add_subplot(rows, columns, position), series)
        save_figure(figure, out)
    return True


def _draw_panel(axes: Axes, series: Series) -> None:
    """Plot one series against the number of the run, and shade each step and drift."""
    key = series.key
    axes.plot(series.values, color=BLUE, marker="o", markersize=3, linewidth=1)
    if metric_kind(key.metric) == SPEED_RATIO:
        axes.axhline(1, color=GREY, linewidth=0.8)
    for shift in series.shifts:
        label = shift.kind if shift.change is None else f"{shift.kind} {shift.change:+.0%}"
        axes.axvspan(shift.start, shift.end, color=RED, alpha=0.12, linewidth=0)
        axes.plot([shift.start, shift.end], [shift.before, shift.after], color=RED, label=label)
    if series.shifts:
        axes.legend(fontsize=8)

    where = f"{key.rig}, {key.short_test}"
    if key.cell:
        where += f", cell {key.cell}"
    axes.set_title(printable(f"{key.metric[:70]}\n{where[:80]}"), fontsize=9)
    axes.set_ylabel(printable(series.unit), fontsize=8)
    _label_runs(axes, series)
    axes.tick_params(labelsize=8)
    axes.grid(axis="x", visible=False)


def _label_runs(axes: Axes, series: Series) -> None:
    """Put a few evenly spaced ticks on the x axis, each with its run's number and day."""
    last = len(series.points) - 1
    indexes = sorted({round(last * tick / (_TICKS - 1)) for tick in range(_TICKS)})
    labels = []
    for index in indexes:
        day = time.strftime("%b %d", time.localtime(series.points[index].started))
        labels.append(f"run {index + 1}\n{day}")
    axes.set_xticks(indexes, labels)
