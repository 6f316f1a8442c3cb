"""A run's charts, as PNG files: a picture can hold no script. Only `pytest-rig report` imports this, and matplotlib."""

from __future__ import annotations

import collections
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from pytest_rig.config.units import MIB
from pytest_rig.hosts.telemetry import Trace
from pytest_rig.record.contents import clear_subfolder, file_name
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, figures, files
from pytest_rig.report.files import Chart, Row
from pytest_rig.report.trend import draw_trend
from pytest_rig.stats.growth import WARM_UP

CHARTS = "charts"
_BLUE, _ORANGE, _RED, _GREEN, _GREY = "#0072b2", "#e69f00", "#d1342f", "#009e73", "#6b7280"
_STYLE: dict[Any, Any] = {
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
    "axes.prop_cycle": cycler(color=[_BLUE, _ORANGE, "#cc79a7", "#56b4e9", _GREEN, _GREY]),
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "lines.markersize": 4,
}
_RATES = {"prefill_rate": "prefill, t/s", "decode_rate": "decode, t/s", "ttft": "first token, s"}


def _label(value: object) -> str:
    return digest.clipped(" ".join(digest.printable(str(value)).split()), 48)


def _figure(height: float) -> Figure:
    return Figure(figsize=(8, min(height, 40)), layout="constrained")


def _panels(figure: Figure, rows: int, columns: int) -> list[Axes]:
    return list(figure.subplots(rows, columns, squeeze=False, sharex=True).flat)


def _grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[str(row[key])].append(row)
    return groups


def _column(rows: Sequence[Row], key: str) -> list[float]:
    """What was not measured leaves a gap."""
    return [row[key] if figures.is_number(row.get(key)) else math.nan for row in rows]


def _from_zero(axes: Axes) -> None:
    """So that noise does not look like a slope."""
    axes.set_ylim(0, 1.12 * max(axes.dataLim.y1, 1e-9))


def memory(rows: Sequence[Row]) -> Figure:
    devices = _grouped(rows, "device")
    figure = _figure(0.6 + 1.6 * len(devices))
    panels = _panels(figure, len(devices), 1)
    for axes, (device, points) in zip(panels, devices.items(), strict=True):
        times, free, floors = (_column(points, key) for key in ("t", "free_mib", "floor_mib"))
        axes.plot(times, free, marker="o" if len(points) < 30 else "", label="free")
        title = f"{_label(device)}: least free {min(free):,.0f} MiB"
        if known := [floor for floor in floors if not math.isnan(floor)]:
            if len(set(known)) == 1:
                axes.axhline(known[0], color=_RED, linestyle="--", label="floor")
            else:
                axes.step(times, floors, color=_RED, linestyle="--", label="floor", where="post")
            title += f", floor {' to '.join(f'{floor:,.0f}' for floor in sorted({min(known), max(known)}))} MiB"
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
        axes.set(title=title, ylabel="MiB")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        _from_zero(axes)
    panels[-1].set_xlabel("seconds since the run began")
    return figure


def depth(rows: Sequence[Row]) -> Figure:
    figure, conversations = _figure(2.5), _grouped(rows, "conversation")
    panels = _panels(figure, 1, len(_RATES))
    for axes, (key, title) in zip(panels, _RATES.items(), strict=True):
        for name, turns in conversations.items():
            axes.plot(_column(turns, "depth"), _column(turns, key), marker="o", label=f"conversation {_label(name)}")
        axes.set(title=title, xlabel="depth, tokens")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        _from_zero(axes)
    if 1 < len(conversations) <= 6:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def lanes(rows: Sequence[Row]) -> Figure:
    conversations = _grouped(rows, "conversation")
    figure = _figure(1.1 + 0.35 * len(conversations))
    axes = figure.subplots()
    phases = (("queue and prefill", "sent", "first_token", _ORANGE), ("decode", "first_token", "last_token", _BLUE))
    for lane, turns in enumerate(conversations.values()):
        for label, start, end, colour in phases:
            spans = [(turn[start], turn[end] - turn[start]) for turn in turns]
            axes.broken_barh(spans, (lane - 0.35, 0.7), color=colour, linewidth=0, label=None if lane else label)
    axes.set_yticks(range(len(conversations)), [f"conversation {_label(name)}" for name in conversations])
    axes.set(title="Each turn, from request to last token", xlabel="seconds since the run began")
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return figure


def ratios(rows: Sequence[Row]) -> Figure:
    figure = _figure(1.1 + 0.42 * len(rows))
    axes = figure.subplots()
    for place, row in enumerate(rows):
        colour = {"slower": _RED, "faster": _GREEN, "equivalent": _BLUE}.get(str(row.get("verdict")), _GREY)
        ratio, low, high, margin = (_column([row], key)[0] for key in ("ratio", "low", "high", "margin"))
        axes.fill_betweenx([place - 0.5, place + 0.5], 1 - margin, 1 + margin, color=_GREY, alpha=0.18, linewidth=0)
        axes.plot([low, high], [place, place], color=colour, linewidth=2, marker="|", markersize=8)
        axes.plot(ratio, place, color=colour, marker="o", markersize=6)
        words = f"{_label(row.get('verdict'))}; pairs: {_label(row.get('pairs'))}\n{figures.interval(row)}"
        axes.text(1.02, place, words, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{_label(row['metric'])}\n{_label(row['variant'])}" for row in rows])
    axes.set(xlabel="variant over baseline; the band is the margin", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    return figure


def sweep(rows: Sequence[Row]) -> Figure:
    """The values are spaced evenly and in the order given, since they need not be numbers."""
    parameters = _grouped(rows, "parameter")
    figure = _figure(2.5 * len(parameters))
    grid = figure.subplots(len(parameters), len(_RATES), squeeze=False)
    for panels, (parameter, points) in zip(grid, parameters.items(), strict=True):
        values = [_label(point["value"]) for point in points]
        slant = {"rotation": 35, "ha": "right"} if sum(map(len, values)) > 24 else {}
        for axes, (key, title) in zip(panels, _RATES.items(), strict=True):
            axes.plot(range(len(points)), _column(points, key), marker="o")
            axes.set_xticks(range(len(points)), values, **slant)
            axes.set(title=title, xlabel=_label(parameter), xlim=(-0.3, len(points) - 0.7))
            _from_zero(axes)
    return figure


def soak(rows: Sequence[Row]) -> Figure:
    """Each holding as its rise since the first reading. The server's memory is without its cache."""
    names = [name for name in rows[0] if name not in ("t", "requests", "seconds")]
    counts = [name for name in names if name.endswith(("files", "threads"))]
    groups = {
        "memory gained, MiB": [name for name in names if name not in (*counts, "host cache", "probe decode_rate")],
        "cache in host memory, MiB": ["host cache"],
        "open files and threads gained": counts,
        "the probe's decode, t/s": ["probe decode_rate"],
    }
    figure, requests = _figure(7.5), _column(rows, "requests")
    panels = _panels(figure, len(groups), 1)
    for axes, (title, columns) in zip(panels, groups.items(), strict=True):
        for name in columns:
            values = _column(rows, name)
            axes.plot(requests, [value - values[0] * ("gained" in title) for value in values], label=_label(name))
        axes.axvspan(0, WARM_UP * requests[-1], color=_GREY, alpha=0.1, linewidth=0)
        axes.set(title=title)
        if "gained" in title:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        else:
            _from_zero(axes)
    panels[-1].set_xlabel("requests; the warm-up is shaded")
    return figure


Drawing = Callable[[Sequence[Row]], Figure]
_BY_TABLE: dict[str, dict[str, Drawing]] = {
    "ratios": {"A/B ratios": ratios},
    "turns": {"speed against depth": depth, "conversations": lanes},
    "sweep": {"sweep": sweep},
    "soak": {"soak": soak},
    "trace before the breach": {"memory before the breach": memory},
    "memory": {"free memory": memory},
}


def _of_test(folder: Path, test: TestRecord) -> Iterator[tuple[str, Callable[[], Figure]]]:
    samples = [row for _, rows in files.tables_of(folder, test, "memory") for row in rows]
    floors = {str(row.get("device")): row.get("floor_mib") for row in samples}
    for table, drawings in _BY_TABLE.items():
        for number, (_, rows) in enumerate(files.tables_of(folder, test, table), 1):
            if table == "trace before the breach":
                rows = [{"floor_mib": floors.get(str(row.get("device"))), **row} for row in rows]
            if table != "memory" or len(rows) > len(floors):  # one sample a device is no curve
                for title, draw in drawings.items():
                    yield title + f" {number}" * (number > 1), functools.partial(draw, rows)


def _memory_of_rig(folder: Path, rig: str) -> list[Row]:
    """From the samples on disk, which go on to the moment at which a run was killed."""
    traces: dict[str, Trace] = collections.defaultdict(lambda: Trace(1024))
    floors: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for sample in files.json_lines(files.inside(folder, f"logs/{rig}/telemetry.jsonl")):
        for device, reading in sample["devices"].items():
            traces[device].add(sample["t"], reading["least"] / MIB)
            if reading["floor"] and (not floors[device] or floors[device][-1][1] != reading["floor"] / MIB):
                floors[device].append((sample["t"], reading["floor"] / MIB))

    def floor_at(device: str, when: float) -> float | None:
        return next((floor for since, floor in reversed(floors[device]) if since <= when), None)

    return [
        {"device": device, "t": when, "free_mib": free, "floor_mib": floor_at(device, when)}
        for device, trace in traces.items()
        for when, free in trace.points
    ]


def draw_charts(record: RunRecord, folder: Path) -> tuple[list[Chart], list[str]]:
    """Returns the charts, and why any could not be drawn."""
    out, charts, complaints = clear_subfolder(folder, record.rigs, CHARTS), list[Chart](), list[str]()

    def save(chart: Chart, draw: Callable[[], Figure | None]) -> None:
        try:
            with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that it lacks
                if figure := draw():
                    figure.savefig(chart.path, dpi=110)
                    charts.append(chart)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            complaints.append(f"{chart.path.name} was not drawn: its table has an unexpected form ({error!r})")

    def whole_run(rig: str) -> Figure | None:
        return memory(rows) if (rows := _memory_of_rig(folder, rig)) else None

    for rig in record.rigs:
        save(Chart(f"{rig}: free memory", out / f"{file_name(rig)}-memory.png"), functools.partial(whole_run, rig))
        trend = Chart(f"{rig}: trend", out / f"{file_name(rig)}-trend.png")
        if draw_trend(folder, rig, trend.path):
            charts.append(trend)
    for number, test in enumerate(files.with_salvage(record, folder).tests, 1):
        for title, draw in _of_test(folder, test):
            name = f"{number:03}-{file_name(digest.name_of(test))}-{file_name(title)}.png"
            save(Chart(title, out / name, test.id), draw)
    return charts, complaints
