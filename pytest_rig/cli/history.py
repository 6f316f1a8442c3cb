"""List past upgrades, show how the metrics of past runs have moved, and flag steps and slow drift.

Values are compared only if they have the same rig, test, cell, model, launch and workload. The binaries may differ.
It takes 8 runs to flag anything.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median

from pytest_rig.cli.tables import print_table, relative_change
from pytest_rig.config.fields import suggest
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.judge.bars import kind_of
from pytest_rig.record.history import DATABASE, History, Point, Series, open_history
from pytest_rig.record.series import SeriesKey
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import number
from pytest_rig.stats.trend import MIN_RUNS
from pytest_rig.tools.upgrade import log
from pytest_rig.tools.upgrade.trust import show_time

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-~^"
_SPARKLINE_RUNS = 20
_COLUMNS = ["metric", "runs", "median", "latest", "unit", "against median", "trend", "flags"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help=f"the folder that holds the runs; default: {RUNS}")
    add("--rig", metavar="NAME[,NAME]", help="only these rigs")
    add("--cell", metavar="NAME[,NAME]", help="only these cells")
    add("--test", metavar="TEXT", help="only tests whose id contains this")
    add("--metric", metavar="NAME[,NAME]", help="default: rates, TTFT, speed ratios, perplexity and KLD")
    add("--all", action="store_true", help="every metric")
    add("--last", type=int, metavar="N", help="only each metric's newest N runs")
    add("--plot", type=Path, metavar="FILE", help="draw the trends, as PNG or SVG")
    add("--upgrades", action="store_true", help="only the upgrades and rollbacks")
    add("--json", action="store_true", help="print the result as JSON")
    add("--rebuild", action="store_true", help=f"make {DATABASE} again, from the run folders that still exist")


def run(args: argparse.Namespace) -> int:
    """Print the chosen metrics as tables or as JSON, and plot them if asked."""
    if args.last is not None and args.last < 1:
        raise InputError(f"--last {args.last} would show nothing; give 1 or more")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        raise InputError(f"--plot {args.plot}: name a .png or an .svg file")
    folder = args.folder or _nearest_runs_folder()
    upgrades = [entry for entry in log.entries_in(folder) if not args.rig or entry.rig in args.rig.split(",")]
    if args.upgrades:
        _print_upgrades(upgrades[-(args.last or 0) :], as_json=args.json)
        return 0
    shows_upgrades = upgrades and not (args.json or args.cell or args.test or args.metric)
    if shows_upgrades:
        _print_upgrades(upgrades[-(args.last or 0) :], as_json=False)
        print()
    with open_history(folder, rebuild=args.rebuild) as history:
        for note in history.notes:
            print(printable(f"pytest-rig: {note}"), file=sys.stderr)
        keys = history.series_keys()
        if shows_upgrades and not any(not args.rig or key.rig in args.rig.split(",") for key in keys):
            return 0
        if not keys:
            raise InputError(f"{folder} holds no run that measured anything; name the folder that holds the runs")
        keys = sorted(_filter_keys(keys, args), key=lambda key: (_table_title(key), key))

        if args.json:
            _print_json(_load_each(history, keys, args.last))
        else:
            _print_tables(history, keys, args.last)
        if args.plot:
            message = _plot(_load_each(history, keys, args.last), args.plot)
            print(printable(message), file=sys.stderr if args.json else sys.stdout)
    return 0


def _print_upgrades(entries: Sequence[log.Entry], *, as_json: bool) -> None:
    """Print the upgrades and rollbacks, oldest first."""
    entries = [entry.model_copy(update={"verdict": log.verdict_now(entry)}) for entry in entries]
    if as_json:
        print(json.dumps([entry.model_dump(mode="json") for entry in entries], indent=2))
        return
    if not entries:
        print("no upgrade has been run yet")
        return
    rows = []
    for entry in entries:
        verdict = (entry.verdict or "").replace("-", " ")
        rows.append(
            [show_time(entry.at), entry.rig, entry.old, entry.new, verdict, entry.outcome, Path(entry.run).name]
        )
    print("upgrades")
    print_table(["date", "rig", "from", "to", "verdict", "production", "run"], rows)


def _nearest_runs_folder() -> Path:
    """The folder of runs in the current folder, or in the nearest one above it that has one."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / RUNS).is_dir():
            return folder / RUNS
    return Path(RUNS)


def _filter_keys(keys: list[SeriesKey], args: argparse.Namespace) -> list[SeriesKey]:
    """The keys that the options select. Raises InputError for an option that matches nothing."""
    if args.rig:
        keys = _filter_by_name(keys, "rig", args.rig, lambda key: {key.rig})
    if args.cell:
        keys = _filter_by_name(keys, "cell", args.cell, lambda key: {key.cell})
    if args.metric:
        keys = _filter_by_name(keys, "metric", args.metric, lambda key: {key.metric, kind_of(key.metric)})
    if args.test:
        keys = [key for key in keys if args.test in key.test]
        if not keys:
            raise InputError(f"--test: no test with metrics has {args.test!r} in its id")
    if args.metric or args.all:
        return keys
    return [key for key in keys if key.is_headline] or keys


def _filter_by_name(
    keys: list[SeriesKey], option: str, value: str, names_of: Callable[[SeriesKey], set[str]]
) -> list[SeriesKey]:
    """The keys that have one of the comma-separated names in `value`, which was given for `--option`."""
    known: set[str] = set()
    for key in keys:
        known |= names_of(key)
    known.discard("")
    wanted = [value] if value in known else value.split(",")  # a metric's label may itself hold a comma
    for name in wanted:
        if name not in known:
            choices = sorted(choice for choice in known if "[" not in choice)
            raise InputError(f"--{option}: no run has {name!r}; {suggest(name, choices, option + 's')}")
    return [key for key in keys if names_of(key).intersection(wanted)]


def _load_each(history: History, keys: Iterable[SeriesKey], last: int | None) -> Iterator[Series]:
    """The series with these keys, one in memory at a time."""
    for key in keys:
        yield history.load(key, last=last)


def _table_title(key: SeriesKey) -> str:
    """The title of the table in which this series is a row."""
    parts = {"rig": key.rig, "test": key.short_test, "cell": key.cell, "model": key.model, "launch": key.launch}
    return ", ".join(f"{name} {part}" for name, part in parts.items() if part)


def _print_tables(history: History, keys: Sequence[SeriesKey], last: int | None) -> None:
    """Print a table for each run of keys with the same title, its flags below it, and a line of totals."""
    flagged = 0
    too_short = 0
    for title, group in itertools.groupby(keys, key=_table_title):
        table_keys = list(group)
        rows_per_metric = Counter(key.metric for key in table_keys)
        rows = []
        flags = []
        for series in _load_each(history, table_keys, last):
            rows.append(_row(series, name_the_work=rows_per_metric[series.key.metric] > 1))
            flags += _flag_lines(series)
            if series.shifts:
                flagged += 1
            if len(series.points) < MIN_RUNS:
                too_short += 1
        print(printable(title))
        print_table(_COLUMNS, rows)
        for line in flags:
            print(printable(line))
        print()
    totals = f"{flagged} of {len(keys)} metrics flagged"
    if too_short:
        totals += f"; {too_short} with fewer than {MIN_RUNS} runs, which is too few to flag"
    print(totals)


def _row(series: Series, name_the_work: bool) -> list[str]:
    """The series' cells, in the order of _COLUMNS."""
    key = series.key
    values = series.values
    middle = median(values)
    kinds_of_shift = dict.fromkeys(shift.kind for shift in series.shifts)
    return [
        f"{key.metric} ({key.work})" if name_the_work else key.metric,
        str(len(values)),
        number(middle),
        number(values[-1]),
        series.unit,
        relative_change(middle, values[-1]),
        _sparkline(values[-_SPARKLINE_RUNS:]),
        ", ".join(kinds_of_shift),
    ]


def _sparkline(values: Sequence[float]) -> str:
    """One character for each value, from the lowest block for the smallest to the highest for the largest."""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    blocks = _BLOCKS if is_unicode else _ASCII_BLOCKS
    low = min(values)
    span = max(values) - low
    if span == 0:
        return blocks[0] * len(values)
    top = len(blocks) - 1
    return "".join(blocks[round((value - low) / span * top)] for value in values)


def _flag_lines(series: Series) -> list[str]:
    """A line for each step or drift, with the runs at its two ends. Their builds are what `bisect` asks for."""
    lines = []
    for shift in series.shifts:
        start = _run_and_build(series.points[shift.start])
        end = _run_and_build(series.points[shift.end])
        lines.append(f"  ! {series.key.metric}: {shift}; from {start} to {end}")
    return lines


def _run_and_build(point: Point) -> str:
    return f"{point.run} (build {point.build})" if point.build else point.run


def _print_json(all_series: Iterable[Series]) -> None:
    """Print a JSON list of the series, an item at a time, since the whole list can be very large."""
    print("[", end="")
    separator = "\n"
    for series in all_series:
        item = {
            **series.key._asdict(),
            "unit": series.unit,
            "points": [vars(point) for point in series.points],
            "shifts": [dataclasses.asdict(shift) | {"change": shift.change} for shift in series.shifts],
        }
        print(separator + textwrap.indent(json.dumps(item, indent=2), "  "), end="")
        separator = ",\n"
    print("\n]")


def _plot(all_series: Iterable[Series], path: Path) -> str:
    """Draw the most important of the series into `path`, and return the line that tells the user so."""
    from pytest_rig.report.trend import draw_series  # it loads matplotlib, which is slow

    if draw_series(all_series, path):
        return f"plot: {path}"
    return "no plot: no metric has two runs yet"
