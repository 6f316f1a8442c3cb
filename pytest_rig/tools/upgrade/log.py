"""The list of a project's upgrades and rollbacks: a file of JSON lines among its runs, which outlives them."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from pytest_rig.core.outcomes import InputError, Release
from pytest_rig.core.runs_folder import make_runs_folder
from pytest_rig.record.folder import read_bounded, read_record

LOG = "upgrades.jsonl"

WENT_BACK = "went back"
ROLLED_BACK = "rolled back"


class Entry(BaseModel):
    at: float = Field(default_factory=time.time)
    rig: str
    old: str
    new: str
    key: str = ""
    """The target that was tested, or that a rollback left. Empty if the launch was changed too."""
    verdict: Release | None = None
    """None for a rollback."""
    outcome: str = ""
    """What became of production, if it was to be moved."""
    run: str = ""


def append(project: Path, entry: Entry) -> None:
    with (make_runs_folder(project) / LOG).open("ab") as file:
        file.write(f"\n{entry.model_dump_json()}".encode())  # the newline ends a half-written line before it


def entries_in(runs: Path) -> list[Entry]:
    """The entries in a folder of runs, oldest first. A run's switch takes the place of the entry for its test."""
    if not (runs / LOG).exists():
        return []
    entries: list[Entry] = []
    for line in read_bounded(runs / LOG).splitlines():
        with contextlib.suppress(ValidationError):  # it was half written
            entry = Entry.model_validate_json(line)
            if entry.outcome and entries and _is_test_of(entries[-1], entry):
                entries.pop()
            entries.append(entry)
    return entries


def _is_test_of(test: Entry, switch: Entry) -> bool:
    return not test.outcome and (test.rig, test.run) == (switch.rig, switch.run)


def verdict_now(entry: Entry) -> Release | None:
    """The entry's verdict, or the one that `accept` has put in its place since."""
    if entry.verdict is Release.DO_NOT_DEPLOY:
        with contextlib.suppress(InputError, KeyError):  # the run was pruned
            record = read_record(entry.run)
            if record.started <= entry.at:  # else a later run has taken its folder
                return record.rigs[entry.rig].release
    return entry.verdict


def refusal_of(runs: Path, rig: str, key: str) -> Entry | None:
    """The entry by which a target stands refused: it failed its test or its switch, or the user rolled it back."""
    for entry in reversed(entries_in(runs)):
        if (entry.rig, entry.key) == (rig, key):
            is_refused = entry.outcome in (WENT_BACK, ROLLED_BACK) or verdict_now(entry) is Release.DO_NOT_DEPLOY
            return entry if is_refused else None
    return None
