"""Reads the evidence in a run folder. A folder may come from someone else, or from a run that was killed."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.contents import file_name
from pytest_rig.record.model import Attachment, RunRecord, TestRecord

Row = dict[str, Any]

_LARGEST_TABLE = 16 << 20
"""Bytes."""
_PROGRESS_TABLES = {"turns": "turn", "soak": "soak"}
"""The titles of the tables that can be made from a test's progress.jsonl, each with the `kind` of its rows there."""


@dataclass(frozen=True)
class Chart:
    """A picture in the run's folder."""

    title: str
    path: Path
    test: str | None = None
    """The id of the test that it shows; None for a whole rig."""


def file_inside(folder: Path, relative: str) -> Path | None:
    """The file at this path in the folder. None if it is missing, or if the path or a link leads out of the folder."""
    try:
        path = (folder / relative).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file():
            return path
    except (OSError, ValueError, RuntimeError):  # unreadable, a zero byte in the name, or a loop of links
        pass
    return None


def excerpt(path: Path, start: int, end: int | None, limit: int, shown_name: str) -> str:
    """The text between two byte offsets of a file, where an `end` of None is the file's end.

    Of more than `limit` bytes the middle is left out, and a line in its place refers to `shown_name`. Most of what
    is kept is the end, where a failure shows.
    """
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        start = max(0, start)
        end = size if end is None else min(end, size)
        length = max(0, end - start)
        file.seek(start)
        if length <= limit:
            return file.read(length).decode(errors="replace")
        head = file.read(limit // 4)
        tail_length = limit - len(head)
        file.seek(end - tail_length)
        tail = file.read(tail_length)
    gap = f"\n[... {length - limit:,} bytes left out; all of it is in {shown_name} ...]\n"
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def json_lines(path: Path | None) -> Iterator[Row]:
    """The JSON object on each line of a file. Other lines are skipped, since a killed run's last may be cut off."""
    if path is None:
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row


def rows_of(folder: Path, attachment: Attachment) -> list[Row]:
    """The rows of an attached table. Empty if it is missing, too large or no table."""
    path = file_inside(folder, attachment.path)
    try:
        if path is None or path.stat().st_size > _LARGEST_TABLE:
            return []
        if path.suffix == ".jsonl":
            return _progress_rows(path, _PROGRESS_TABLES.get(attachment.title))
        return [row for row in json.loads(path.read_bytes()) if isinstance(row, dict)]
    except (OSError, ValueError, TypeError):
        return []


def _progress_rows(path: Path, kind: str | None) -> list[Row]:
    """The rows of one kind in a progress.jsonl, without their `kind`."""
    rows = []
    for row in json_lines(path):
        row_kind = row.pop("kind", None)
        if row_kind == kind:
            rows.append(row)
    return rows


def attachments_of(test: TestRecord) -> list[Attachment]:
    """The attachments of the test's steps, and then its own."""
    attachments = []
    for step in test.steps:
        attachments += step.attachments
    return attachments + test.attachments


def tables_of(folder: Path, test: TestRecord, title: str | None = None) -> Iterator[tuple[str, list[Row]]]:
    """The title and the rows of each of the test's tables that has rows, or only of those with this title."""
    for attachment in attachments_of(test):
        if attachment.kind == "table" and title in (None, attachment.title):
            rows = rows_of(folder, attachment)
            if rows:
                yield attachment.title, rows


def with_leftovers(record: RunRecord, folder: Path) -> RunRecord:
    """A copy of the record in which tests that were cut short have, as attachments, what they left on disk."""
    numbers = {}
    for rig in record.rigs:
        for number, test in enumerate(record.tests_of(rig), 1):
            numbers[test.id] = number
    tests = []
    for test in record.tests:
        if test.verdict is not Verdict.PASS and test.started and test.id in numbers:
            leftovers = [*_leftover_tables(folder, test, numbers[test.id]), *_leftover_logs(folder, test)]
            test = test.model_copy(update={"attachments": test.attachments + leftovers})
        tests.append(test)
    return record.model_copy(update={"tests": tests})


def _leftover_tables(folder: Path, test: TestRecord, number: int) -> Iterator[Attachment]:
    """The tables in the test's progress.jsonl that its record lacks. `number` is its place among its rig's tests."""
    function = test.name.partition("[")[0]
    progress = f"logs/{test.rig}/test-{number:03}-{file_name(function)}/progress.jsonl"
    attached_titles = {attachment.title for attachment in attachments_of(test)}
    for title in _PROGRESS_TABLES:
        table = Attachment(title=title, path=progress, kind="table")
        if title not in attached_titles and rows_of(folder, table):
            yield table


def _leftover_logs(folder: Path, test: TestRecord) -> Iterator[Attachment]:
    """The logs of the rig's last boot, for a test that was killed before it could attach anything."""
    if test.verdict is not Verdict.INTERRUPTED or attachments_of(test):
        return
    logs = f"logs/{test.rig}"
    last_boot = max((folder / logs).glob("boot-*"), default=None)
    if last_boot is None:
        return
    for log in sorted(last_boot.glob("*.log")):
        title = f"{log.stem} log (all of {last_boot.name}, the last boot)"
        yield Attachment(title=title, path=f"{logs}/{last_boot.name}/{log.name}", kind="log")
