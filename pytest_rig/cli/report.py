"""Draw a run's charts, rewrite its reports, and build its Allure page.

Everything is made from the run folder, so this works on a run that was killed, and on one from another machine.

The exit status says nothing of the run's verdict: it is 1 if a report or the page could not be made.
"""

from __future__ import annotations

import argparse
import sys
import webbrowser
from pathlib import Path

from pytest_rig.core.runs_folder import RUNS
from pytest_rig.record.folder import folder_of, read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.report import write_reports
from pytest_rig.report.digest import alarms, printable
from pytest_rig.report.page import HOW_TO_GET, PageError, build_page, find_allure

_HISTORY = "allure-history.jsonl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run's folder, or its run.json")
    parser.add_argument("--open", action="store_true", help="show the Allure page in a browser")
    history_help = f"Allure's history of earlier runs; default for a run in {RUNS}/: {RUNS}/{_HISTORY}"
    parser.add_argument("--history", type=Path, metavar="FILE", help=history_help)


def run(args: argparse.Namespace) -> int:
    """Make the reports of a run. Returns 1 if one of them could not be made, whatever the run's verdict."""
    from pytest_rig.report.charts import CHARTS, draw_charts  # it loads matplotlib, which is slow

    record = read_record(args.folder)
    folder = folder_of(args.folder)
    for alarm in alarms(record):
        print(printable(f"!!! {alarm.title}: {alarm.message}\nrun: {alarm.remedy}"))
    print(f"verdict: {record.verdict}")

    charts, errors = draw_charts(record, folder)
    write_errors = write_reports(record, folder, charts)
    if write_errors:
        errors += write_errors
    else:
        print(f"summary: {folder / 'summary.md'}\ncharts: {len(charts)} in {folder / CHARTS}", flush=True)
        try:
            _make_page(record, folder, args)
        except PageError as error:
            errors.append(str(error))
    for message in errors:
        print(printable(f"pytest-rig: {message}"), file=sys.stderr)
    return 1 if errors else 0


def _make_page(record: RunRecord, folder: Path, args: argparse.Namespace) -> None:
    """Build the Allure page, and open it if asked. A missing Allure CLI is a PageError only with --open."""
    allure = find_allure()
    if allure is None:
        if args.open:
            raise PageError(HOW_TO_GET)
        print(HOW_TO_GET)
        return
    page = build_page(allure, record, folder, args.history or _default_history(folder))
    print(f"page: {page}", flush=True)
    if args.open and not webbrowser.open(page.resolve().as_uri()):
        print("no browser was found here; the page is one file, and opens wherever it is copied")


def _default_history(folder: Path) -> Path | None:
    """Allure's history for the run in `folder`. None unless the run lies in a folder of runs, where we may write."""
    parent = folder.resolve().parent
    return parent / _HISTORY if parent.name == RUNS else None
