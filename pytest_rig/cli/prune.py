"""Remove old run folders.

Only what a run wrote is removed, and never from a run that may still be going.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pytest_rig.cli.rig_options import duration
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.record.contents import FOLDERS, RECORD, remove_empty_parents, written
from pytest_rig.record.folder import RUNS, held, read_record
from pytest_rig.record.history import DATABASE, open_history
from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import printable

_LONGEST_SILENCE = 24 * 3600
"""Of a run that is still going. One that queues for its rig writes nothing."""


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of runs; give 0 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(RUNS), metavar="DIR", help=f"default: {RUNS}")
    parser.add_argument("--keep", type=_count, metavar="N", help="spare the newest N runs")
    parser.add_argument("--older-than", type=duration, metavar="DURATION", help="spare the runs that began since")
    parser.add_argument("--keep-records", action="store_true", help=f"leave each {RECORD}, for `pytest-rig history`")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def _runs_in(parent: Path) -> Iterator[tuple[Path, RunRecord]]:
    for folder in sorted(parent.iterdir()):
        if not folder.is_symlink() and (folder / RECORD).is_file():
            try:
                yield folder, read_record(folder)
            except InputError as error:
                print(printable(f"kept {folder}: {error}"))


def _may_be_running(folder: Path, record: RunRecord) -> bool:
    """Until a run ends, its record says `interrupted`."""
    signs_of_life = (folder / RECORD, *folder.glob("logs/*/telemetry.jsonl"))
    return record.verdict is Verdict.INTERRUPTED and any(
        time.time() - path.stat().st_mtime < _LONGEST_SILENCE for path in signs_of_life
    )


def _written(folder: Path, record: RunRecord, *, records: bool) -> list[Path]:
    """The record comes last, so that a folder that could not be emptied is still known as a run."""
    earlier = [run for run in _runs_in(folder) if run[0].name.startswith("earlier")]
    links = [folder / name for name in FOLDERS if (folder / name).is_symlink()]
    own = [*written(folder, record.rigs), *links, *[folder / RECORD] * records]
    return [path for run in earlier for path in _written(*run, records=records)] + own


def _prune(folder: Path, record: RunRecord, args: argparse.Namespace) -> bool:
    """False if there was nothing to remove."""
    paths = _written(folder, record, records=not args.keep_records)
    if not paths:
        return False
    for path in [] if args.dry_run else paths:
        path.unlink()
        remove_empty_parents(path, folder.parent)
    others = not args.dry_run and not args.keep_records and folder.exists()
    note = "; files that no run wrote are still there" if others else ""
    print(printable(f"{'would prune' if args.dry_run else 'pruned'} {folder}{note}"))
    return True


def run(args: argparse.Namespace) -> int:
    if args.keep is None and args.older_than is None:
        raise InputError("say what to spare: --keep N, --older-than DURATION, or both")
    try:
        runs = sorted(_runs_in(args.folder), key=lambda run: run[1].started, reverse=True)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give the folder that holds the runs") from None
    if runs and not args.dry_run and (args.folder.resolve().name == RUNS or (args.folder / DATABASE).exists()):
        with open_history(args.folder) as history:  # which takes in the runs that are about to go
            if not history.is_on_disk and not args.keep_records:
                problem = f"{args.folder / DATABASE} cannot take in the runs, so nothing was pruned"
                raise InputError(f"{problem}; --keep-records makes room on a full disk, and loses no figure")
    pruned, failed = 0, False
    for folder, record in runs[args.keep or 0 :]:
        if args.older_than is not None and time.time() - record.started < args.older_than:
            continue
        try:
            with held(folder) as is_idle:
                if not is_idle or _may_be_running(folder, record):
                    print(printable(f"kept {folder}: it may still be running"))
                else:
                    pruned += _prune(folder, record, args)
        except OSError as error:
            print(printable(f"pytest-rig: cannot prune {folder}: {error}"), file=sys.stderr)
            failed = True
    print(f"{pruned} of {len(runs)} runs {'would be ' * args.dry_run}pruned")
    return int(failed)
