"""The file of accepted findings. It lies beside rigs.toml, and is meant to be committed with it."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from pathlib import Path

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.decision.acceptance import Accepted
from pytest_rig.record.folder import write_atomically

FILE_NAME = "rig-accepted.toml"
_HEADING = """\
# Findings that `pytest-rig accept` has accepted. Each holds at its size, and for one pair of builds.
# Delete an entry to take it back.
"""


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid")

    accepted: list[Accepted] = []


def read_accepted(path: Path) -> list[Accepted]:
    """The file's entries, or none if there is no such file."""
    if not path.exists():
        return []
    try:
        return _Document.model_validate(tomllib.loads(read_text(path))).accepted
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def add_accepted(path: Path, entries: Sequence[Accepted]) -> None:
    """Appends the entries that the file lacks. What it holds stays as it is, with the user's comments."""
    known = read_accepted(path)
    new = [entry.model_dump(mode="json", exclude_none=True) for entry in entries if entry not in known]
    if new:
        text = read_text(path) if path.exists() else _HEADING
        write_atomically(path, f"{text.rstrip()}\n\n{tomlkit.dumps({'accepted': new})}")
