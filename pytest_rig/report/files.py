"""Reads the evidence in a run folder. A folder may come from someone else, or from a run that was killed."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.contents import file_name
from pytest_rig.record.model import Attachment, RunRecord, TestRecord

Row = dict[str, Any]

_LARGEST_TABLE = 16 << 20
_KINDS = {"turns": "turn", "soak": "soak"}
"""The tables that can be made of a test's progress, with the kind of their rows."""


@dataclass(frozen=True)
class Chart:
    title: str
    path: Path
    test: str | None = None
    """The id of the test that it shows; None for a whole rig."""


def inside(folder: Path, relative: str) -> Path | None:
    """None for a file that is missing, or to which a path or a link leads out of the folder."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = (folder / relative).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path
    return None


def excerpt(path: Path, start: int, end: int | None, limit: int, whole: str) -> str:
    """Reads no more than `limit` bytes. Of a longer range it keeps mostly the end, where a failure shows."""
    with path.open("rb") as file:
        size = file.seek(0, 2)
        end = size if end is None else min(end, size)
        length = max(0, end - file.seek(max(0, start)))
        if length <= limit:
            return file.read(length).decode(errors="replace")
        head = file.read(limit // 4)
        file.seek(end - (limit - len(head)))
        tail = file.read(limit - len(head))
    gap = f"\n[... {length - limit:,} bytes left out; all of it is in {whole} ...]\n"
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def json_lines(path: Path | None) -> Iterator[Row]:
    """A killed run's last line may be cut off."""
    if path:
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    if isinstance(row := json.loads(line), dict):
                        yield row


def rows_of(folder: Path, attachment: Attachment) -> list[Row]:
    """Empty if the table cannot be read."""
    path = inside(folder, attachment.path)
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path and path.stat().st_size <= _LARGEST_TABLE:
            if path.suffix == ".jsonl":
                return [row for row in json_lines(path) if row.pop("kind", None) == _KINDS.get(attachment.title)]
            return [row for row in json.loads(path.read_bytes()) if isinstance(row, dict)]
    return []


def attachments_of(test: TestRecord) -> list[Attachment]:
    return [*(attachment for step in test.steps for attachment in step.attachments), *test.attachments]


def tables_of(folder: Path, test: TestRecord, title: str | None = None) -> Iterator[tuple[str, list[Row]]]:
    for attachment in attachments_of(test):
        if attachment.kind == "table" and title in (None, attachment.title) and (rows := rows_of(folder, attachment)):
            yield attachment.title, rows


def with_salvage(record: RunRecord, folder: Path) -> RunRecord:
    """Adds what tests that were cut short left on disk, and never entered in the record."""
    places = {test.id: place for rig in record.rigs for place, test in enumerate(record.tests_of(rig), 1)}
    tests = [
        test.model_copy(update={"attachments": [*test.attachments, *_leavings(folder, test, places[test.id])]})
        if test.verdict is not Verdict.PASS and test.started and test.id in places
        else test
        for test in record.tests
    ]
    return record.model_copy(update={"tests": tests})


def _leavings(folder: Path, test: TestRecord, place: int) -> Iterator[Attachment]:
    logs, known = f"logs/{test.rig}", attachments_of(test)
    progress = f"{logs}/test-{place:03}-{file_name(test.name.partition('[')[0])}/progress.jsonl"
    for table in (Attachment(title=title, path=progress, kind="table") for title in _KINDS):
        if not any(attachment.title == table.title for attachment in known) and rows_of(folder, table):
            yield table
    if test.verdict is Verdict.INTERRUPTED and not known and (boots := sorted((folder / logs).glob("boot-*"))):
        for log in sorted(boots[-1].glob("*.log")):
            title = f"{log.stem} log (all of {boots[-1].name}, the last boot)"
            yield Attachment(title=title, path=f"{logs}/{boots[-1].name}/{log.name}", kind="log")
