"""Draw a run's charts, rewrite its reports, and build its Allure page.

Everything is made from the run folder, so this works on a run that was killed, and on one from another machine.
"""

from __future__ import annotations

import argparse
import sys
import webbrowser
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.folder import RUNS, folder_of, read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest, write_reports
from pytest_rig.report.page import HOW_TO_GET, PageError, build_page, find_allure

_HISTORY = "allure-history.jsonl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run's folder, or its run.json")
    parser.add_argument("--open", action="store_true", help="show the Allure page in a browser")
    about = f"Allure's history of earlier runs; default for a run in {RUNS}/: {RUNS}/{_HISTORY}"
    parser.add_argument("--history", type=Path, metavar="FILE", help=about)


def run(args: argparse.Namespace) -> int:
    record, folder = read_record(args.folder), folder_of(args.folder)
    for alarm in digest.alarms(record):
        print(digest.printable(f"!!! {alarm.title}: {alarm.message}\nrun: {alarm.remedy}"))
    print(f"verdict: {record.verdict}")
    try:
        complaints = _write(record, folder, args)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be used: {error.strerror}") from None
    except PageError as error:
        complaints = [str(error)]
    for complaint in complaints:
        print(digest.printable(f"pytest-rig: {complaint}"), file=sys.stderr)
    return int(bool(complaints))


def _write(record: RunRecord, folder: Path, args: argparse.Namespace) -> list[str]:
    """Returns what was asked for and not done."""
    from pytest_rig.report.charts import CHARTS, draw_charts

    charts, complaints = draw_charts(record, folder)
    if unwritten := write_reports(record, folder, charts):
        return complaints + unwritten
    print(f"summary: {folder / 'summary.md'}\ncharts: {len(charts)} in {folder / CHARTS}", flush=True)
    if (allure := find_allure()) is None:
        if args.open:
            return [*complaints, HOW_TO_GET]
        print(HOW_TO_GET)
        return complaints
    runs = folder.resolve().parent
    page = build_page(allure, record, folder, args.history or (runs / _HISTORY if runs.name == RUNS else None))
    print(f"page: {page}", flush=True)
    if args.open and not webbrowser.open(page.resolve().as_uri()):
        print("no browser was found here; the page is one file, and opens wherever it is copied")
    return complaints
