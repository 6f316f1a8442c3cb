"""Makes the folders that hold runs, each with a .gitignore of its own, so that no run is committed by accident."""

from __future__ import annotations

import os
from pathlib import Path

RUNS = "rig-runs"
"""The name of the folder that holds the runs by default."""

_GITIGNORE = ".gitignore"
_IGNORE_EVERYTHING = b"# Written by pytest-rig: runs hold logs and prompts, and do not belong in a repository.\n*\n"


def make_runs_folder(root: Path) -> Path:
    """Return the default folder of runs in the project `root`. Make it and its .gitignore if they are missing."""
    folder = root / RUNS
    folder.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(folder / _GITIGNORE):
        _write_gitignore(folder)
    return folder


def make_output_folder(folder: Path) -> Path:
    """Make the folder that the user has named for a run's output, with a .gitignore, and return it.

    A folder that exists already is left as it is: it may hold the user's own files, which git must go on seeing.
    """
    if folder.is_dir():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _write_gitignore(folder)
    except OSError:
        folder.rmdir()  # or the next run would take it for the user's, and write no .gitignore
        raise
    return folder


def remove_lone_gitignore(folder: Path) -> None:
    """Remove the folder's .gitignore, if we wrote it and the folder holds nothing else."""
    path = folder / _GITIGNORE
    if list(folder.iterdir()) == [path] and path.is_file() and path.read_bytes() == _IGNORE_EVERYTHING:
        path.unlink()


def _write_gitignore(folder: Path) -> None:
    """Write the folder's .gitignore, whole or not at all."""
    path = folder / _GITIGNORE
    try:
        path.write_bytes(_IGNORE_EVERYTHING)
    except OSError as error:
        path.unlink(missing_ok=True)
        # An error from writing, such as a full disk, does not name the file.
        raise OSError(error.errno, error.strerror, str(path)) from None
