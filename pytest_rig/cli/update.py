"""`init --update`: which of the suite's files are as we wrote them, and bringing those up to date."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.folder import write_atomically
from pytest_rig.report.digest import printable

STAMPS = "rigtests/.written.json"
"""A digest of each file as `init` last wrote it. Release 0.1.0 kept none; released.json has those of its files."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _stamps(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{path}: is damaged; remove it, and files that differ will count as edited") from None


def stamp(folder: Path, files: Mapping[str, str]) -> None:
    stamps = _stamps(folder / STAMPS) | {name: _digest(text) for name, text in files.items()}
    write_atomically(folder / STAMPS, json.dumps(stamps, indent=1, sort_keys=True) + "\n")


def update(folder: Path, files: Mapping[str, str]) -> None:
    """A file that the user has edited or removed stays so. Line ends and a BOM are no edit."""
    stamps, released = _stamps(folder / STAMPS), _stamps(Path(__file__).with_name("released.json"))
    current = {}
    for name, new in files.items():
        path = folder / name
        old = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else None
        if old == new:
            current[name] = new
        elif old is None and (name in stamps or os.path.lexists(path)):
            print(f"gone    {path}: it was removed, and stays so; `pytest-rig init` writes it again")
        elif old is None or (_digest(old) in (stamps.get(name), released.get(name)) and not path.is_symlink()):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, new)
            current[name] = new
            print(f"{'added' if old is None else 'updated':<8}{path}")
        else:
            print(f"kept    {path}: it was edited; from yours to ours:")
            lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, f"{name} (shipped)", lineterm="")
            print(printable("\n".join(lines)))
    stamp(folder, current)
    print(f"{len(current)} of {len(files)} files are up to date.")
