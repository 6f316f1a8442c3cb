"""allure-report/index.html: one file that the Allure CLI builds, and that asks no server for anything.

Allure's analytics script is removed, and a content security policy lets the page load nothing from a network. Allure
3.18 is tested in a browser. Allure 2.46 builds the page too, without history and with charts as attachments only. The
percentage in Allure's ring leaves out skipped tests. The history file holds the last 50 runs.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.contents import files_of_run
from pytest_rig.record.folder import read_bounded, write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.report.allure import RESULTS, categories
from pytest_rig.report.digest import alarms, printable

HistoryEntry = dict[str, Any]
"""One run in Allure's history, which is a file with a line of JSON for each."""

PAGE = "allure-report/index.html"
HOW_TO_GET = "the Allure page needs the Allure CLI; with Node.js 20 or newer: npm install --global allure"

_TIMEOUT = 600
"""Seconds."""
_MAX_HISTORY_ENTRIES = 50
# Names within the scratch folder in which Allure runs.
_OUTPUT = "page"
_SCRATCH_HISTORY = "history.jsonl"

_ANALYTICS = re.compile(
    r"<script\b[^>]*googletagmanager[^>]*>\s*</script>|<script>\s*window\.dataLayer\b.*?</script>", re.S
)
_NO_NETWORK = (
    """<meta http-equiv="Content-Security-Policy" content="default-src data: blob: 'unsafe-inline' 'unsafe-eval'">"""
)
"""Blocks even a tracker that a later Allure writes in a way that _ANALYTICS misses."""


class PageError(Exception):
    """The page was asked for and could not be built."""


def find_allure() -> str | None:
    """The path of the Allure CLI, on PATH or in our own virtual environment."""
    return shutil.which("allure") or shutil.which("allure", path=Path(sys.executable).parent)


def build_page(allure: str, record: RunRecord, folder: Path, history: Path | None) -> Path:
    """Have the CLI `allure` build the page from the run's allure-results/, and return the page's path.

    The page shows the earlier runs that are in the file `history`, and this run is added to that file.
    """
    with tempfile.TemporaryDirectory(prefix="pytest-rig-page-") as scratch_name:
        # Allure works on a copy, since Allure 3 would read the name of the run's folder as a pattern.
        scratch = Path(scratch_name)
        (scratch / RESULTS).mkdir()
        for path in files_of_run(folder, record.rigs, RESULTS):
            shutil.copy(path, scratch / RESULTS)
        version = _run([allure, "--version"], scratch).strip()
        if version.startswith("2."):  # it keeps no history in a single file
            _run([allure, "generate", RESULTS, "--single-file", "-o", _OUTPUT, "--name", _title(record)], scratch)
        else:
            _generate_with_allure_3(allure, record, scratch, history)
        generated = scratch / _OUTPUT / "index.html"
        if not generated.is_file():
            raise PageError(f"{allure} wrote no page; {HOW_TO_GET}")
        text = generated.read_text(encoding="utf-8")
    text = _ANALYTICS.sub("", text)
    text = text.replace("<head>", f"<head>\n    {_NO_NETWORK}", 1)
    page = folder / PAGE
    page.parent.mkdir(exist_ok=True)
    write_atomically(page, text)
    return page


def _generate_with_allure_3(allure: str, record: RunRecord, scratch: Path, history: Path | None) -> None:
    """Run Allure 3 in the scratch folder.

    It adds an entry to its history each time that it is run, stamped with that moment. So it gets a copy, and the
    real history keeps one entry for each run, stamped with the run's start.
    """
    settings = {
        "name": _title(record),
        "output": _OUTPUT,
        "historyPath": _SCRATCH_HISTORY,
        "categories": {"rules": [rule | {"groupByMessage": False, "expand": True} for rule in categories(record)]},
        "hideLabels": ["parentSuite", "suite", "tag"],
        "plugins": {"awesome": {"options": {"singleFile": True, "reportLanguage": "en"}}, "agent": {"enabled": False}},
    }
    (scratch / "allurerc.json").write_text(json.dumps(settings))
    started = round(record.started * 1000)
    if history:
        _copy_earlier_entries(history, scratch / _SCRATCH_HISTORY, started)
    _run([allure, "generate", RESULTS, "--config", "allurerc.json"], scratch)
    if history:
        _save_newest_entry(history, scratch / _SCRATCH_HISTORY, started)


def _run(argv: list[str], cwd: Path) -> str:
    """Run the Allure CLI and return its stdout. Raises PageError if it fails."""
    env = os.environ | {"ALLURE_NO_ANALYTICS": "true"}
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PageError(f"{argv[0]} did not run to its end: {error}") from None
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace").strip()
        raise PageError(f"{argv[0]} exited with status {done.returncode}:\n{output[-1500:]}")
    return done.stdout.decode(errors="replace")


def _title(record: RunRecord) -> str:
    """The page's title: any alarms, and then the verdict."""
    parts = [alarm.title for alarm in alarms(record)]
    parts.append(f"pytest-rig on {', '.join(record.rigs)}: {record.verdict}")
    return printable(" · ".join(parts))


def _copy_earlier_entries(history: Path, copy: Path, started: int) -> None:
    """Write to `copy` the history's entries from before `started`, in milliseconds since the epoch."""
    earlier = [entry for entry in _read_history(history) if entry["timestamp"] < started]
    copy.write_text(_history_text(earlier))


def _save_newest_entry(history: Path, copy: Path, started: int) -> None:
    """Put the last entry of `copy` into the history under the time `started`, in place of any that has that time."""
    history.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(history.with_name(f".{history.name}.lock")):
        entries = [entry for entry in _read_history(history) if entry["timestamp"] != started]
        copied = _read_history(copy)
        if copied:
            entries.append(copied[-1] | {"timestamp": started})
        entries.sort(key=lambda entry: entry["timestamp"])
        write_atomically(history, _history_text(entries[-_MAX_HISTORY_ENTRIES:]))


def _read_history(path: Path) -> list[HistoryEntry]:
    """The entries of a history, or none if the file is missing. Raises InputError if it is some other file."""
    not_a_history = InputError(f"{path}: is not a history of Allure 3; give --history another file")
    try:
        entries = [json.loads(line) for line in read_bounded(path).splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError:
        raise not_a_history from None
    for entry in entries:
        if not (isinstance(entry, dict) and isinstance(entry.get("timestamp"), int) and "testResults" in entry):
            raise not_a_history
    return entries


def _history_text(entries: list[HistoryEntry]) -> str:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)
