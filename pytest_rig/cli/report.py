"""Draw a run's charts, rewrite its reports, and build its Allure page."""

from __future__ import annotations

import argparse
from pathlib import Path

from pytest_rig.record.folder import folder_of, read_record
from pytest_rig.report import write_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN")


def run(args: argparse.Namespace) -> int:
    return int(bool(write_reports(read_record(args.folder), folder_of(args.folder))))
