"""`init --update`: brings the suite's files up to date, except those that the user has edited or removed.

A file counts as unedited if its digest is the one that was recorded when `init` last wrote it.
"""

from __future__ import annotations

import difflib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.record.folder import write_atomically
from pytest_rig.report.digest import printable

_DIGESTS_FILE = "rigtests/.written.json"


def update_suite(folder: Path, shipped: Mapping[str, str]) -> None:
    """Update the files in a project's folder, and print what became of each. `shipped` has each file's new text."""
    digests = _read_digests(folder)
    for name, new_text in shipped.items():
        path = folder / name
        if path.exists():
            _update_file(path, name, new_text, digests.get(name))
        elif name in digests or os.path.lexists(path):
            print(f"gone    {path}: it was removed, and stays so; `pytest-rig init` writes it again")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, new_text)
            print(f"added   {path}")
    current_count = record_unedited(folder, shipped)
    print(f"{current_count} of {len(shipped)} files are up to date.")


def _update_file(path: Path, name: str, new_text: str, recorded_digest: str | None) -> None:
    """Replace an existing file if it is unedited, and otherwise print how it differs from the shipped one."""
    try:
        old_text = read_text(path)  # so other line ends or a byte-order mark are no edit
    except InputError as error:
        print(f"kept    {error}")
        return
    if old_text == new_text:
        return
    if _digest(old_text) == recorded_digest and not path.is_symlink():
        write_atomically(path, new_text)
        print(f"updated {path}")
        return
    if recorded_digest:
        print(f"kept    {path}: it was edited; from yours to ours:")
    else:
        print(
            f"kept    {path}: it may have been edited; to get ours, remove it and run this again. From yours to ours:"
        )
    diff = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), name, f"{name} (shipped)", lineterm="")
    print(printable("\n".join(diff)))


def record_unedited(folder: Path, shipped: Mapping[str, str]) -> int:
    """Record the digest of each file in the folder that has the shipped text, and return how many there are."""
    unedited = {name: _digest(text) for name, text in shipped.items() if _has_text(folder / name, text)}
    recorded = _read_digests(folder)
    if recorded | unedited != recorded:
        write_atomically(folder / _DIGESTS_FILE, json.dumps(recorded | unedited, indent=1, sort_keys=True) + "\n")
    return len(unedited)


def _has_text(path: Path, text: str) -> bool:
    try:
        return read_text(path) == text
    except InputError:
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _read_digests(folder: Path) -> dict[str, str]:
    """Return the recorded digest of each file, by its path in the project."""
    path = folder / _DIGESTS_FILE
    if not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (InputError, ValueError, TypeError):
        raise InputError(f"{path}: is damaged; remove it, and files that differ will count as edited") from None
