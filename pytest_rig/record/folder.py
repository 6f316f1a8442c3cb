"""The run folder: making it, and reading and writing its record."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from pytest_rig.outcomes import InputError
from pytest_rig.record.model import FORMAT, RunRecord

RECORD = "run.json"
RUNS = "rig-runs"
CONTENTS = (RECORD, "summary.md", "junit.xml", "allure-results", "allure-report", "logs", "charts")


def make_folder(root: Path, chosen: Path | None, rigs: Sequence[str]) -> Path:
    """A run that is already in the chosen folder moves to earlier-N inside it."""
    try:
        if chosen is None:
            (root / RUNS).mkdir(exist_ok=True)
            return _new(root / RUNS, f"{time.strftime('%Y%m%d-%H%M%S')}-{'+'.join(rigs)[:80]}")
        chosen.mkdir(parents=True, exist_ok=True)
        if (chosen / RECORD).exists():
            aside = _new(chosen, "earlier")
            for name in (name for name in CONTENTS if (chosen / name).exists()):
                (chosen / name).rename(aside / name)
    except OSError as error:
        raise InputError(f"the run folder {error.filename} cannot be made: {error.strerror}; see --rig-out") from None
    return chosen


def _new(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def folder_of(run: Path) -> Path:
    """RUN may be the folder or its run.json."""
    return run.parent if run.is_file() else run


def read_record(run: Path) -> RunRecord:
    path = run if run.is_file() else run / RECORD
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or not {"format", "verdict", "tests"} <= data.keys():
            raise ValueError("it lacks `format`, `verdict` or `tests`")
        if data["format"] != FORMAT:
            raise InputError(f"{path}: has format {data['format']!r}, and this pytest-rig reads {FORMAT}; upgrade it")
        return RunRecord.model_validate(data)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}; give the folder of a run") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise InputError(f"{path}: is not the record of a run: {error}") from None
