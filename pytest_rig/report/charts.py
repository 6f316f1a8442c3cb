"""Writes a run's charts, as PNG files since those can hold no script. Importing this loads matplotlib."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from pytest_rig.config.units import MIB
from pytest_rig.hosts.telemetry import Trace
from pytest_rig.record.contents import clear_subfolder, file_name
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest, drawings, files
from pytest_rig.report.files import Chart, Row
from pytest_rig.report.plotting import chart_style, save_figure
from pytest_rig.report.trend import draw_trend

CHARTS = "charts"

_MEMORY = "memory"
_BREACH = "trace before the breach"
_DRAWINGS: dict[str, dict[str, Callable[[Sequence[Row]], Figure]]] = {
    "ratios": {"A/B ratios": drawings.ratios},
    "turns": {"speed against depth": drawings.depth, "conversations": drawings.lanes},
    "sweep": {"sweep": drawings.sweep},
    "rounding": {"difference against depth": drawings.rounding},
    "soak": {"soak": drawings.soak},
    _BREACH: {"memory before the breach": drawings.memory},
    _MEMORY: {"free memory": drawings.memory},
}
"""For the title of a table: the title of each chart that is made from it, and the function that draws that chart."""
_MAX_MEMORY_POINTS = 1024


def draw_charts(record: RunRecord, folder: Path) -> tuple[list[Chart], list[str]]:
    """Replace the run's charts. Returns those that were drawn, and a message for each that could not be."""
    out = clear_subfolder(folder, record.rigs, CHARTS)
    charts: list[Chart] = []
    errors: list[str] = []

    def save(chart: Chart, draw: Callable[[], Figure | None]) -> None:
        try:
            with chart_style():
                figure = draw()
                if figure is not None:
                    save_figure(figure, chart.path)
                    charts.append(chart)
        except (KeyError, TypeError, ValueError, AttributeError) as error:  # a user's table may have one of our titles
            errors.append(f"{chart.path.name} was not drawn: its table has an unexpected form ({error!r})")

    for rig in record.rigs:
        memory = Chart(f"{rig}: free memory", out / f"{file_name(rig)}-memory.png")
        save(memory, functools.partial(_draw_memory_of_rig, folder, rig))
        trend = Chart(f"{rig}: trend", out / f"{file_name(rig)}-trend.png")
        if draw_trend(folder, rig, trend.path):
            charts.append(trend)
    for number, test in enumerate(files.with_leftovers(record, folder).tests, 1):
        for title, draw in _drawings_of_test(folder, test):
            name = f"{number:03}-{file_name(digest.name_of(test))}-{file_name(title)}.png"
            save(Chart(title, out / name, test.id), draw)
    return charts, errors


def _drawings_of_test(folder: Path, test: TestRecord) -> Iterator[tuple[str, Callable[[], Figure]]]:
    """The title of each chart that can be made from the test's tables, and a function that draws it."""
    floors = {}
    for _, samples in files.tables_of(folder, test, _MEMORY):
        for sample in samples:
            floors[str(sample.get("device"))] = sample.get("floor_mib")

    for table, charts in _DRAWINGS.items():
        for number, (_, rows) in enumerate(files.tables_of(folder, test, table), 1):
            if table == _MEMORY and len(rows) <= len(floors):  # one sample for each device makes no curve
                continue
            if table == _BREACH:  # its rows lack the floor
                rows = [{"floor_mib": floors.get(str(row.get("device"))), **row} for row in rows]
            for title, draw in charts.items():
                yield title if number == 1 else f"{title} {number}", functools.partial(draw, rows)


def _draw_memory_of_rig(folder: Path, rig: str) -> Figure | None:
    """Free memory over the whole run, or None if there are no samples.

    It is read from the samples on disk, which go on to the moment at which a run was killed.
    """
    traces: dict[str, Trace] = collections.defaultdict(lambda: Trace(_MAX_MEMORY_POINTS))
    floor_changes: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for sample in files.json_lines(files.file_inside(folder, f"logs/{rig}/telemetry.jsonl")):
        for device, reading in sample["devices"].items():
            traces[device].add(sample["t"], reading["least"] / MIB)
            if not reading["floor"]:
                continue
            floor = reading["floor"] / MIB
            if floor != _floor_at(floor_changes[device], sample["t"]):
                floor_changes[device].append((sample["t"], floor))

    rows = []
    for device, trace in traces.items():
        for seconds, free in trace.points:
            floor_then = _floor_at(floor_changes[device], seconds)
            rows.append({"device": device, "t": seconds, "free_mib": free, "floor_mib": floor_then})
    return drawings.memory(rows) if rows else None


def _floor_at(changes: Sequence[tuple[float, float]], seconds: float) -> float | None:
    """The floor that applied at that time, given the (time, new floor) of each change. None before the first."""
    for since, floor in reversed(changes):
        if since <= seconds:
            return floor
    return None
