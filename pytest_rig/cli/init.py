"""Write rigs.toml, conftest.py and rigtests/ for your repository.

A file that is already there is never changed.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import pytest_rig
from pytest_rig.outcomes import InputError

_CONFTEST = '''"""Hooks and fixtures for the tests in rigtests/. pytest-rig itself loads through its entry point."""

collect_ignore = ["rig-runs"]
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="DIR")


def _starter() -> dict[str, str]:
    """A wheel carries the repository's own suite; in a checkout it lies beside the package."""
    package = Path(pytest_rig.__file__).parent
    home = package / "starter" if (package / "starter").is_dir() else package.parent
    paths = [home / "rigs.toml", *sorted((home / "rigtests").glob("*.py"))]
    return {"conftest.py": _CONFTEST} | {p.relative_to(home).as_posix(): p.read_text(encoding="utf-8") for p in paths}


def run(args: argparse.Namespace) -> int:
    for name, text in _starter().items():
        path = args.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() or path.is_symlink():
                print(f"kept   {path}")
            else:
                path.write_text(text, encoding="utf-8")
                print(f"wrote  {path}")
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be written: {error.strerror}") from None
    print("\nTry it with `pytest rigtests -m smoke --rig=local`, then describe your own rig in rigs.toml.")
    return 0
