"""Remove old run folders, or with --builds the builds that `upgrade` has fetched.

Only what a run wrote is removed, and never from a run that may still be going. A build stays if production
runs it or a rollback would, if any server runs from it, or if rigs.toml names it.

A run goes only if no option spares it. One that has not ended is spared until it has been silent for a day.
"""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from pytest_rig.cli.rig_options import add_rig_options, duration, rigs_of
from pytest_rig.config.load import load_config
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.core.runs_folder import RUNS, remove_lone_gitignore
from pytest_rig.record.contents import EARLIER, FOLDERS, RECORD, files_of_run, remove_empty_parents
from pytest_rig.record.folder import read_record, try_lock
from pytest_rig.record.history import DATABASE, keeps_history, open_history
from pytest_rig.report.digest import plural, printable
from pytest_rig.tools.upgrade.pruning import unneeded_builds
from pytest_rig.tools.upgrade.store import connected
from pytest_rig.tools.upgrade.trust import PLAN

_LONGEST_SILENCE = 24 * 3600
"""Seconds for which a run that is still going may write nothing, as it does while it queues for its rig."""


@dataclass(frozen=True)
class _Run:
    """The little that pruning needs to know of a run. Hundreds of whole records would not fit in memory."""

    folder: Path
    started: float
    rigs: list[str]
    has_ended: bool


class _Outcome(Enum):
    PRUNED = auto()
    NOTHING_TO_REMOVE = auto()
    MAY_BE_RUNNING = auto()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(RUNS),
        metavar="DIR",
        help=f"the folder that holds the runs (default: {RUNS})",
    )
    parser.add_argument("--keep", type=_number_of_runs, metavar="N", help="keep the newest N runs, whatever their age")
    parser.add_argument(
        "--older-than", type=duration, metavar="DURATION", help="remove only runs that started at least this long ago"
    )
    parser.add_argument("--keep-records", action="store_true", help=f"leave each {RECORD}, for `pytest-rig history`")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    parser.add_argument("--builds", action="store_true", help="prune a rig's builds; the newest stays, or --keep N")
    add_rig_options(parser)


def _number_of_runs(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of runs; give 0 or more")
    return int(text)


def run(args: argparse.Namespace) -> int:
    """Prune the runs that no option keeps. Returns 1 if one of them could not be removed."""
    if args.builds:
        return _prune_builds(args)
    if args.keep is None and args.older_than is None:
        raise InputError("say what to keep: --keep N, --older-than DURATION, or both")
    try:
        folders = sorted(args.folder.iterdir())
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; give the folder that holds the runs") from None
    runs = sorted(_runs_among(folders), key=lambda each: each.started, reverse=True)
    if runs and not args.dry_run and keeps_history(args.folder):
        _save_history(args.folder, is_required=not args.keep_records)

    old_runs = runs[args.keep or 0 :]
    if args.older_than is not None:
        old_runs = [each for each in old_runs if time.time() - each.started >= args.older_than]

    pruned = 0
    status = 0
    for old_run in old_runs:
        try:
            outcome = _prune(old_run, keep_records=args.keep_records, dry_run=args.dry_run)
        except OSError as error:
            print(printable(f"pytest-rig: cannot prune {old_run.folder}: {error}"), file=sys.stderr)
            status = 1
            continue
        if outcome is _Outcome.MAY_BE_RUNNING:
            print(printable(f"kept {old_run.folder}: it may still be running"))
        elif outcome is _Outcome.PRUNED:
            print(printable(_pruned_line(old_run.folder, args)))
            pruned += 1
    verb = "would be pruned" if args.dry_run else "pruned"
    print(f"{pruned} of {len(runs)} runs {verb}")
    return status


def _prune_builds(args: argparse.Namespace) -> int:
    """Remove the fetched builds that nothing needs, on each host of the rigs that --rig names."""
    if args.older_than is not None or args.keep_records:
        raise InputError("--older-than and --keep-records are about runs; with --builds, give at most --keep N")
    keep = 1 if args.keep is None else args.keep
    pruned = 0
    for rig in rigs_of(args):
        all_rigs = load_config(rig.file).rigs.values()
        with connected(rig) as links:
            for link in links:
                for folder in unneeded_builds(rig, all_rigs, link, keep):
                    if not args.dry_run:
                        link.agent.remove_build(folder)
                    print(printable(f"{'would prune' if args.dry_run else 'pruned'} {folder} on {link.name}"))
                    pruned += 1
    print(f"{plural(pruned, 'build')} {'would be pruned' if args.dry_run else 'pruned'}")
    return 0


def _runs_among(folders: list[Path]) -> list[_Run]:
    """The runs in those of the folders that have a record. One whose record cannot be read is named and left out."""
    runs = []
    for folder in folders:
        if folder.is_symlink() or not (folder / RECORD).is_file():
            continue
        try:
            runs.append(_read_run(folder))
        except InputError as error:
            print(printable(f"kept {folder}: {error}"))
    return runs


def _read_run(folder: Path) -> _Run:
    record = read_record(folder)
    # Until a run ends, its record says `interrupted`.
    return _Run(folder, record.started, list(record.rigs), has_ended=record.verdict is not Verdict.INTERRUPTED)


def _save_history(folder: Path, *, is_required: bool) -> None:
    """Add the runs' figures to the history before the runs go. Raises InputError if that fails and `is_required`."""
    with open_history(folder) as history:  # opening it brings it up to date
        if is_required and not history.is_saved:
            problem = f"the runs cannot be saved in {folder / DATABASE}, so nothing was pruned"
            raise InputError(f"{problem}; --keep-records makes room on a full disk, and loses no figure")


def _prune(old_run: _Run, *, keep_records: bool, dry_run: bool) -> _Outcome:
    """Remove the files of one run, and its folder if that leaves it empty."""
    folder = old_run.folder
    with try_lock(folder) as is_locked_by_us:
        if not is_locked_by_us or _may_be_running(old_run):
            return _Outcome.MAY_BE_RUNNING
        paths = _files_to_remove(old_run, keep_records)
        if not paths:
            return _Outcome.NOTHING_TO_REMOVE
        if not dry_run:
            for path in paths:
                path.unlink()
                remove_empty_parents(path, folder)
            remove_lone_gitignore(folder)
            if not any(folder.iterdir()):
                folder.rmdir()
    return _Outcome.PRUNED


def _may_be_running(old_run: _Run) -> bool:
    """Whether the run has not ended and wrote something lately. The lock cannot tell that on NFS."""
    if old_run.has_ended:
        return False
    paths = [old_run.folder / RECORD, *old_run.folder.glob("logs/*/telemetry.jsonl")]
    last_write = max(path.stat().st_mtime for path in paths)
    return time.time() - last_write < _LONGEST_SILENCE


def _files_to_remove(old_run: _Run, keep_records: bool) -> list[Path]:
    """The files of a run, and of the earlier runs that were moved aside inside its folder.

    The record comes last, so that a folder that could not be emptied is still known as a run.
    """
    folder = old_run.folder
    paths = []
    for earlier_run in _runs_among(sorted(folder.glob(f"{EARLIER}*"))):
        paths += _files_to_remove(earlier_run, keep_records)
    paths += files_of_run(folder, old_run.rigs)
    paths += [folder / name for name in FOLDERS if (folder / name).is_symlink()]
    if not keep_records:
        if (folder / PLAN).is_file():
            paths.append(folder / PLAN)
        paths.append(folder / RECORD)
    return paths


def _pruned_line(folder: Path, args: argparse.Namespace) -> str:
    """The line that tells the user that this folder was pruned, or would be."""
    if args.dry_run:
        return f"would prune {folder}"
    if folder.exists() and not args.keep_records:
        return f"pruned {folder}; files that no run wrote are still there"
    return f"pruned {folder}"
