"""Tells which files in a run's folder a run wrote. The folder may be the user's, and we touch nothing else in it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_rig.core.outcomes import Cause

RECORD = "run.json"
BUG_REPORT = "bug-report.md"
REPRODUCE = "reproduce"
FOLDERS = ("allure-results", "allure-report", "logs", "charts", REPRODUCE)
EARLIER = "earlier"
"""How the names start of the subfolders to which earlier runs in the same folder are moved."""

_UUID5 = r"[0-9a-f]{8}-[0-9a-f]{4}-5[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}"
"""Our Allure results have UUIDs of version 5. Allure's own adapters draw theirs at random, which is version 4."""
_OUR_PATHS = r"""
    summary\.md | junit\.xml | bug-report\.md | allure-report/index\.html
    | reproduce/(?:(?:{causes})(?:-[^/]+)?\.sh|generated-[^/]+\.gguf)
    | allure-results/{uuid}-(?:result\.json|attachment[^/]*)
    | allure-results/(?:run-globals\.json|categories\.json|environment\.properties)
    | charts/(?:\d{{3,}}-[^/]+-[^/]+|(?:{rig_file_names})-(?:memory|trend))\.png
    | logs/(?:collected\.json|gw\d+\.(?:jsonl|urgent))
    | logs/(?:{rigs})/(?:telemetry\.jsonl|boot-\d{{3,}}/[^/]+\.log)
    | logs/(?:{rigs})/test-\d{{3,}}-[^/]+/(?:baseline/)?(?:progress\.jsonl|\d{{2,}}-[^/]+|tmp\w+/[^/]+\.state)
"""
"""The template of a regular expression for every path that a run writes, except its record."""


def file_name(title: str) -> str:
    """A short name for a file with this title, which is safe on any file system."""
    return re.sub(r"[^\w.=+-]+", "-", title, flags=re.ASCII).strip("-.")[:80] or "untitled"


def model_name(facts: Mapping[str, Any]) -> str:
    """The name under which a run keeps a generated model, given the model's entry in a boot's record."""
    return f"generated-{file_name(str(facts.get('sampled_sha256')))[:10]}.gguf"


def files_of_run(folder: Path, rigs: Iterable[str], within: str | None = None) -> list[Path]:
    """The files in `folder` whose names a run on these rigs would write, except its record. No link is followed.

    With `within`, which is one of FOLDERS, only that subfolder is searched.
    """
    if within:
        paths = _files_below(folder / within)
    else:
        paths = [path for path in folder.iterdir() if not path.is_dir()]
        for name in FOLDERS:
            paths += _files_below(folder / name)
    pattern = _pattern_for(list(rigs))
    return sorted(path for path in paths if pattern.fullmatch(path.relative_to(folder).as_posix()))


def _pattern_for(rigs: list[str]) -> re.Pattern[str]:
    """Matches the paths, relative to its folder, that a run on these rigs writes."""
    names = "|".join(re.escape(rig) for rig in rigs)
    file_names = "|".join(re.escape(file_name(rig)) for rig in rigs)
    pattern = _OUR_PATHS.format(uuid=_UUID5, rigs=names, rig_file_names=file_names, causes="|".join(Cause))
    return re.compile(pattern, re.VERBOSE)


def _files_below(top: Path) -> list[Path]:
    """Every file at any depth below `top`. Empty if `top` is missing or is a link."""
    if top.is_symlink():
        return []
    paths: list[Path] = []
    for parent, _, names in os.walk(top):
        paths += [Path(parent, name) for name in names]
    return paths


def remove_empty_parents(path: Path, below: Path) -> None:
    """Remove the folders between `path` and its ancestor `below`, from the inside out, as long as they are empty."""
    with contextlib.suppress(OSError):
        for parent in path.parents[: path.parents.index(below)]:
            parent.rmdir()


def clear_subfolder(folder: Path, rigs: Iterable[str], name: str) -> Path:
    """Return the subfolder `name`, one of FOLDERS, after making it or removing the run's own files from it."""
    subfolder = folder / name
    if subfolder.is_symlink():  # in a run that someone has sent, it might lead anywhere
        subfolder.unlink()
    subfolder.mkdir(exist_ok=True)
    for path in files_of_run(folder, rigs, name):
        path.unlink()
    return subfolder
