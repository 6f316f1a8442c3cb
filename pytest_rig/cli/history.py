"""Show how the metrics of past runs have moved, and flag steps and slow drift.

Only like is compared with like: the same rig, test, cell, model, launch and workload, whatever the binaries.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from pytest_rig.cli.tables import change, print_table
from pytest_rig.config.fields import suggest
from pytest_rig.core.outcomes import InputError
from pytest_rig.judge.bars import kind_of
from pytest_rig.record.folder import RUNS
from pytest_rig.record.history import DATABASE, Series, open_history
from pytest_rig.record.series import Key
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import number
from pytest_rig.report.trend import draw_series
from pytest_rig.stats.trend import MIN_RUNS, Shift

_BLOCKS = "▁▂▃▄▅▆▇█"
_SPARK_RUNS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help=f"the folder that holds the runs; default: {RUNS}")
    add("--rig", metavar="NAME[,NAME]")
    add("--cell", metavar="NAME[,NAME]")
    add("--test", metavar="TEXT", help="only tests whose id holds this")
    add("--metric", metavar="NAME[,NAME]", help="default: rates, TTFT, speed ratios, perplexity and KLD")
    add("--all", action="store_true", help="every metric")
    add("--last", type=int, metavar="N", help="only each metric's newest N runs")
    add("--plot", type=Path, metavar="FILE", help="draw the trends, as PNG or SVG")
    add("--json", action="store_true")
    add("--rebuild", action="store_true", help=f"make {DATABASE} anew, from the run folders that still exist")


def run(args: argparse.Namespace) -> int:
    if args.last is not None and args.last < 1:
        raise InputError(f"--last {args.last} would show nothing; give 1 or more")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        raise InputError(f"--plot {args.plot}: name a .png or an .svg file")
    places = (folder / RUNS for folder in (Path.cwd(), *Path.cwd().parents))
    folder = args.folder or next(filter(Path.is_dir, places), Path(RUNS))
    with open_history(folder, rebuild=args.rebuild) as history:
        series = history.series()
    for note in history.notes:
        print(printable(f"pytest-rig: {note}"), file=sys.stderr)
    if not series:
        raise InputError(f"{folder} holds no run that measured anything; name the folder that holds the runs")
    series = sorted(_chosen(series, args), key=lambda each: (_group(each.key), each.key))

    if args.json:
        print(json.dumps([_as_json(each) for each in series], indent=2))
    else:
        _show(series)
    if args.plot:
        told = f"plot: {args.plot}" if draw_series(series, args.plot) else "no plot: no metric has two runs yet"
        print(printable(told), file=sys.stderr if args.json else sys.stdout)
    return 0


def _chosen(series: list[Series], args: argparse.Namespace) -> list[Series]:
    names_of: dict[str, Callable[[Key], Sequence[str]]] = {
        "rig": lambda key: [key.rig],
        "cell": lambda key: [key.cell],
        "metric": lambda key: [kind_of(key.metric), key.metric],
    }
    for option, names in names_of.items():
        if text := getattr(args, option):
            known = sorted({name for each in series for name in names(each.key) if name})
            wanted = [text] if text in known else text.split(",")
            for name in (name for name in wanted if name not in known):
                choices = [name for name in known if "[" not in name]
                raise InputError(f"--{option}: no run has {name!r}; {suggest(name, choices, option + 's')}")
            series = [each for each in series if set(wanted) & set(names(each.key))]
    if args.test and not (series := [each for each in series if args.test in each.key.test]):
        raise InputError(f"--test: no test with metrics has {args.test!r} in its id")
    if not (args.metric or args.all):
        series = [each for each in series if each.key.is_headline] or series
    return [Series(each.key, each.unit, each.points[-args.last :]) for each in series] if args.last else series


def _group(key: Key) -> str:
    parts = {"rig": key.rig, "test": key.short_test, "cell": key.cell, "model": key.model, "launch": key.launch}
    return ", ".join(f"{name} {part}" for name, part in parts.items() if part)


def _show(series: Sequence[Series]) -> None:
    for title, group in itertools.groupby(series, key=lambda each: _group(each.key)):
        members = list(group)
        print(printable(title))
        names = [each.key.metric for each in members]
        rows = [_row(each, with_work=names.count(each.key.metric) > 1) for each in members]
        print_table(["metric", "runs", "median", "latest", "unit", "against median", "trend", "flags"], rows)
        for each in members:
            for shift in each.shifts:
                print(printable(f"  ! {each.key.metric}: {shift}; {_span(each, shift)}"))
        print()
    short = sum(len(each.points) < MIN_RUNS for each in series)
    caveat = f"; {short} with fewer than {MIN_RUNS} runs, which is too few to flag" if short else ""
    print(f"{sum(bool(each.shifts) for each in series)} of {len(series)} metrics flagged{caveat}")


def _row(series: Series, with_work: bool) -> list[str]:
    values, key = series.values, series.key
    middle, flags = median(values), ", ".join(dict.fromkeys(shift.kind for shift in series.shifts))
    name = f"{key.metric} ({key.work})" if with_work else key.metric
    figures = [number(middle), number(values[-1]), series.unit, change(middle, values[-1])]
    return [name, str(len(values)), *figures, _sparkline(values[-_SPARK_RUNS:]), flags]


def _sparkline(values: Sequence[float]) -> str:
    low, span = min(values), max(values) - min(values)
    blocks = _BLOCKS if (sys.stdout.encoding or "").lower().startswith("utf") else "_.-~^"
    return "".join(blocks[round((value - low) / span * (len(blocks) - 1)) if span else 0] for value in values)


def _span(series: Series, shift: Shift) -> str:
    """With the builds, which are what `bisect` wants."""
    ends = (series.points[shift.start], series.points[shift.end])
    return "from " + " to ".join(point.run + (f" (build {point.build})" if point.build else "") for point in ends)


def _as_json(series: Series) -> dict[str, object]:
    return {
        **series.key._asdict(),
        "unit": series.unit,
        "points": [dataclasses.asdict(point) for point in series.points],
        "shifts": [dataclasses.asdict(shift) | {"change": shift.change} for shift in series.shifts],
    }
