"""allure-report/index.html: one file that the Allure CLI builds, and that asks no server for anything."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.contents import files_of_run
from pytest_rig.record.folder import read_bounded, write_atomically
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest
from pytest_rig.report.allure import RESULTS, categories

Point = dict[str, Any]
"""One run in Allure's history."""

PAGE = "allure-report/index.html"
HOW_TO_GET = "the Allure page needs the Allure CLI; with Node.js 20 or newer: npm install --global allure"
_PATIENCE = 600
_MOST_RUNS = 50
_ANALYTICS = re.compile(
    r"<script\b[^>]*googletagmanager[^>]*>\s*</script>|<script>\s*window\.dataLayer\b.*?</script>", re.S
)
_POLICY = (
    """<meta http-equiv="Content-Security-Policy" content="default-src data: blob: 'unsafe-inline' 'unsafe-eval'">"""
)
"""Holds even for a tracker that a later Allure spells differently."""


class PageError(Exception):
    """The Allure CLI is there, and did not build the page."""


def find_allure() -> str | None:
    """On PATH, or in our own virtual environment."""
    return shutil.which("allure") or shutil.which("allure", path=Path(sys.executable).parent)


def _run(argv: list[str], cwd: Path) -> str:
    env = os.environ | {"ALLURE_NO_ANALYTICS": "true"}
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PageError(f"{argv[0]} did not run to its end: {error}") from None
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace").strip()[-1500:]
        raise PageError(f"{argv[0]} exited with status {done.returncode}:\n{said}")
    return done.stdout.decode(errors="replace")


def _title(record: RunRecord) -> str:
    verdict = f"pytest-rig on {', '.join(record.rigs)}: {record.verdict}"
    return digest.printable(" · ".join([*(alarm.title for alarm in digest.alarms(record)), verdict]))


def _settings(record: RunRecord) -> dict[str, Any]:
    options = {"singleFile": True, "reportLanguage": "en"}
    return {
        "name": _title(record),
        "output": "page",
        "historyPath": "history.jsonl",
        "categories": {"rules": [rule | {"groupByMessage": False, "expand": True} for rule in categories(record)]},
        "hideLabels": ["parentSuite", "suite", "tag"],
        "plugins": {"awesome": {"options": options}, "agent": {"enabled": False}},
    }


def _points(path: Path) -> list[Point]:
    try:
        points = [json.loads(line) for line in read_bounded(path).splitlines() if line.strip()]
        if not all(isinstance(point["timestamp"], int) and "testResults" in point for point in points):
            raise ValueError
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: is not a history of Allure 3; give --history another file") from None
    return points


def _lines(points: list[Point]) -> str:
    return "".join(f"{json.dumps(point)}\n" for point in points)


@contextlib.contextmanager
def _remembering(record: RunRecord, history: Path | None, draft: Path) -> Iterator[None]:
    """Allure adds a point each time that it is run. The history keeps one for each run, in the order of the runs."""
    if history is None:
        yield
        return
    began = round(record.started * 1000)
    history.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(_lines([point for point in _points(history) if point["timestamp"] < began]))
    yield
    with FileLock(history.with_name(f".{history.name}.lock")):
        points = [point for point in _points(history) if point["timestamp"] != began]
        points += [point | {"timestamp": began} for point in _points(draft)[-1:]]
        write_atomically(history, _lines(sorted(points, key=lambda point: point["timestamp"])[-_MOST_RUNS:]))


def build_page(allure: str, record: RunRecord, folder: Path, history: Path | None) -> Path:
    """From the folder's allure-results/. Allure 2 keeps no history in a single file."""
    with tempfile.TemporaryDirectory(prefix="pytest-rig-page-") as scratch:
        work = Path(scratch)
        (work / RESULTS).mkdir()  # Allure 3 would read the folder's name as a pattern
        for path in files_of_run(folder, record.rigs, RESULTS):
            shutil.copy(path, work / RESULTS)
        if _run([allure, "--version"], work).strip().startswith("2."):
            _run([allure, "generate", RESULTS, "--single-file", "-o", "page", "--name", _title(record)], work)
        else:
            (work / "allurerc.json").write_text(json.dumps(_settings(record)))
            with _remembering(record, history, work / "history.jsonl"):
                _run([allure, "generate", RESULTS, "--config", "allurerc.json"], work)
        if not (work / "page/index.html").is_file():
            raise PageError(f"{allure} wrote no page; {HOW_TO_GET}")
        text = (work / "page/index.html").read_text(encoding="utf-8")
    page = folder / PAGE
    page.parent.mkdir(exist_ok=True)
    write_atomically(page, _ANALYTICS.sub("", text).replace("<head>", f"<head>\n    {_POLICY}", 1))
    return page
