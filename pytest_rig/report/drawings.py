"""A function for each kind of chart. Each takes the rows of a table that a check recorded, and returns a figure."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from pytest_rig.report import figures
from pytest_rig.report.files import Row
from pytest_rig.report.plotting import BLUE, GREEN, GREY, ORANGE, RED, new_figure, short_label
from pytest_rig.stats.growth import WARM_UP

_SPEEDS = {"prefill_rate": "prefill, t/s", "decode_rate": "decode, t/s", "ttft": "first token, s"}
"""The columns that hold a speed, each with the title of its panel."""
_RATIO_COLOURS = {"slower": RED, "faster": GREEN, "equivalent": BLUE}


def memory(rows: Sequence[Row]) -> Figure:
    """A panel for each device, with its free memory over time and its floor."""
    devices = _grouped(rows, "device")
    figure = new_figure(0.6 + 1.6 * len(devices))
    panels = _panels(figure, len(devices), 1)
    for axes, (device, samples) in zip(panels, devices.items(), strict=True):
        _draw_device(axes, device, samples)
    panels[-1].set_xlabel("seconds since the run began")
    return figure


def _draw_device(axes: Axes, device: str, samples: Sequence[Row]) -> None:
    """Plot one device's free memory, and its floor if it has one. The floor may change during a run."""
    times = _column(samples, "t")
    free = _column(samples, "free_mib")
    floors = _column(samples, "floor_mib")
    axes.plot(times, free, marker="o" if len(samples) < 30 else "", label="free")
    title = f"{short_label(device)}: least free {min(free):,.0f} MiB"

    levels = sorted({floor for floor in floors if not math.isnan(floor)})
    if len(levels) == 1:
        axes.axhline(levels[0], color=RED, linestyle="--", label="floor")
        title += f", floor {levels[0]:,.0f} MiB"
    elif levels:
        axes.step(times, floors, color=RED, linestyle="--", label="floor", where="post")
        title += f", floor {levels[0]:,.0f} to {levels[-1]:,.0f} MiB"
    if levels:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
    axes.set(title=title, ylabel="MiB")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _start_at_zero(axes)


def depth(rows: Sequence[Row]) -> Figure:
    """A panel for each speed, against the depth of the turn, with a line for each conversation."""
    conversations = _grouped(rows, "conversation")
    figure = new_figure(2.5)
    panels = _panels(figure, 1, len(_SPEEDS))
    for axes, (column, title) in zip(panels, _SPEEDS.items(), strict=True):
        for name, turns in conversations.items():
            label = f"conversation {short_label(name)}"
            axes.plot(_column(turns, "depth"), _column(turns, column), marker="o", label=label)
        axes.set(title=title, xlabel="depth, tokens")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        _start_at_zero(axes)
    if 1 < len(conversations) <= 6:  # with more, the colours repeat
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def lanes(rows: Sequence[Row]) -> Figure:
    """A lane for each conversation, with a bar for each turn, which shows whether the conversations overlapped."""
    conversations = _grouped(rows, "conversation")
    figure = new_figure(1.1 + 0.35 * len(conversations))
    axes = figure.subplots()
    phases = [("queue and prefill", "sent", "first_token", ORANGE), ("decode", "first_token", "last_token", BLUE)]
    for lane, turns in enumerate(conversations.values()):
        for phase, start, end, colour in phases:
            spans = [(turn[start], turn[end] - turn[start]) for turn in turns]
            label = phase if lane == 0 else None  # the legend needs each phase once
            axes.broken_barh(spans, (lane - 0.35, 0.7), color=colour, linewidth=0, label=label)
    axes.set_yticks(range(len(conversations)), [f"conversation {short_label(name)}" for name in conversations])
    axes.set(title="Each turn, from request to last token", xlabel="seconds since the run began")
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return figure


def ratios(rows: Sequence[Row]) -> Figure:
    """Each A/B ratio as a point with its interval, over a band that shows its margin."""
    figure = new_figure(1.1 + 0.42 * len(rows))
    axes = figure.subplots()
    for y, row in enumerate(rows):
        colour = _RATIO_COLOURS.get(str(row.get("verdict")), GREY)
        margin = _value(row, "margin")
        ends = [_value(row, "low"), _value(row, "high")]
        axes.fill_betweenx([y - 0.5, y + 0.5], 1 - margin, 1 + margin, color=GREY, alpha=0.18, linewidth=0)
        axes.plot(ends, [y, y], color=colour, linewidth=2, marker="|", markersize=8)
        axes.plot(_value(row, "ratio"), y, color=colour, marker="o", markersize=6)
        caption = f"{short_label(row.get('verdict'))}; pairs: {short_label(row.get('pairs'))}\n{figures.interval(row)}"
        axes.text(1.02, y, caption, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [f"{short_label(row['metric'])}\n{short_label(row['variant'])}" for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="variant over baseline; the band is the margin", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    return figure


def sweep(rows: Sequence[Row]) -> Figure:
    """A row of panels for each swept parameter, with each speed against the parameter's values.

    The values are spaced evenly and in the order given, since they need not be numbers.
    """
    parameters = _grouped(rows, "parameter")
    figure = new_figure(2.5 * len(parameters))
    grid = figure.subplots(len(parameters), len(_SPEEDS), squeeze=False)
    for panels, (parameter, points) in zip(grid, parameters.items(), strict=True):
        labels = [short_label(point["value"]) for point in points]
        is_crowded = sum(map(len, labels)) > 24
        label_options = {"rotation": 35, "ha": "right"} if is_crowded else {}
        for axes, (column, title) in zip(panels, _SPEEDS.items(), strict=True):
            axes.plot(range(len(points)), _column(points, column), marker="o")
            axes.set_xticks(range(len(points)), labels, **label_options)
            axes.set(title=title, xlabel=short_label(parameter), xlim=(-0.3, len(points) - 0.7))
            _start_at_zero(axes)
    return figure


def rounding(rows: Sequence[Row]) -> Figure:
    """How far the candidate's logprobs lie from the baseline's in each case, by depth, over the band of rounding."""
    figure = new_figure(3)
    axes = figure.subplots()
    # Several cases share a depth. The band is that of the one with the tightest limit.
    tightest = {row["depth"]: row for row in sorted(rows, key=lambda row: -row["limit"])}
    band = [tightest[depth] for depth in sorted(tightest)]
    depths = _column(band, "depth")
    axes.fill_between(depths, _column(band, "rounding"), color="0.85", label="the baseline against itself")
    axes.plot(depths, _column(band, "limit"), linestyle="--", marker="_", color="0.4", label="limit")
    for row in rows:
        axes.plot([row["depth"]], [row["difference"]], marker="o", linestyle="", label=short_label(row["case"]))
    axes.set(xlabel="depth in tokens", ylabel="mean difference in nats")
    _start_at_zero(axes)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def soak(rows: Sequence[Row]) -> Figure:
    """Four panels against the number of requests: memory, the host cache, open files and threads, the probe's speed.

    Memory, files and threads are shown as their rise since the first reading. The server's memory excludes its cache.
    """
    cache_column = "host cache"
    speed_column = "probe decode_rate"
    resources = [name for name in rows[0] if name not in ("t", "requests", "seconds", cache_column, speed_column)]
    count_columns = [name for name in resources if name.endswith(("files", "threads"))]
    memory_columns = [name for name in resources if name not in count_columns]

    figure = new_figure(7.5)
    panels = _panels(figure, 4, 1)
    _draw_rises(panels[0], "memory gained, MiB", rows, memory_columns)
    _draw_level(panels[1], "cache in host memory, MiB", rows, cache_column)
    _draw_rises(panels[2], "open files and threads gained", rows, count_columns)
    _draw_level(panels[3], "the probe's decode, t/s", rows, speed_column)
    warm_up_requests = WARM_UP * _value(rows[-1], "requests")
    for axes in panels:
        axes.axvspan(0, warm_up_requests, color=GREY, alpha=0.1, linewidth=0)
    panels[-1].set_xlabel("requests; the warm-up is shaded")
    return figure


def _draw_rises(axes: Axes, title: str, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Plot how far each column has risen since the first row, against the number of requests."""
    for column in columns:
        values = _column(rows, column)
        rises = [value - values[0] for value in values]
        axes.plot(_column(rows, "requests"), rises, label=short_label(column))
    axes.set(title=title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_level(axes: Axes, title: str, rows: Sequence[Row], column: str) -> None:
    """Plot one column as it is, against the number of requests."""
    axes.plot(_column(rows, "requests"), _column(rows, column), label=short_label(column))
    axes.set(title=title)
    _start_at_zero(axes)


def _panels(figure: Figure, rows: int, columns: int) -> list[Axes]:
    """Fill the figure with a grid of panels that share their x axis, and return them row by row."""
    return list(figure.subplots(rows, columns, squeeze=False, sharex=True).flat)


def _grouped(rows: Sequence[Row], column: str) -> dict[str, list[Row]]:
    """The rows by their value in this column."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[str(row[column])].append(row)
    return groups


def _value(row: Row, column: str) -> float:
    """The number in this column, or NaN if there is none. NaN leaves a gap in a plot."""
    return row[column] if figures.is_number(row.get(column)) else math.nan


def _column(rows: Sequence[Row], column: str) -> list[float]:
    return [_value(row, column) for row in rows]


def _start_at_zero(axes: Axes) -> None:
    """Let the y axis run from zero to a little above the data, so that noise does not look like a slope."""
    axes.set_ylim(0, 1.12 * max(axes.dataLim.y1, 1e-9))
