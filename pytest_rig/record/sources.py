"""Digests of the user's own files on which a test's pass rests: its code, its data and pytest's settings."""

from __future__ import annotations

import ast
import functools
import hashlib
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_LIBRARY_FOLDERS = [
    os.path.dirname(os.__file__),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
]
_INSTALLED = tuple(os.path.join(folder, "") for folder in _LIBRARY_FOLDERS)
"""A module whose path starts with one of these is not the user's own."""

_LARGEST_HASHED = 16 << 20
"""Bytes. A larger file, such as a model that lies with the tests, is known by its size and time."""

Digests = dict[str, str | None]
"""By path, which is relative to pytest's root folder where it can be. None stands for a file that cannot be read."""


class Sources:
    """The user's files in one run.

    A file is taken as it was when first seen, since a module that is edited later still runs as it was loaded.
    """

    def __init__(self, root: Path, tests: Iterable[Path], settings: Iterable[Path]) -> None:
        """`tests` are the files of all tests that pytest has imported. Every test rests on the `settings` files."""
        self._root = root
        self._tests = set(tests)
        self._settings = list(settings)
        self._digests: dict[Path, str | None] = {}
        self._around: dict[Path, Digests] = {}
        self._digest_all([*self._tests, *_loaded_modules()])

    def around(self, test: Path) -> Digests:
        """Return the files known before a test runs: its own, its conftest.py files, the settings, and its data."""
        if test not in self._around:
            conftests = [folder / "conftest.py" for folder in test.parents if folder.is_relative_to(self._root)]
            # The root folder holds the whole project, and most of that is no data of a test.
            data = _data_files(test.parent) if test.parent != self._root else ()
            self._around[test] = self._digest_all([test, *conftests, *self._settings, *data])
        return self._around[test]

    def imported(self, test: Path) -> Digests:
        """Return the user's modules that are loaded by now, leaving out the test files that none of them imports."""
        used = {test} | (set(_loaded_modules()) - self._tests)
        to_read = set(used)
        while to_read:
            names = _imported_names(to_read.pop())
            imported_tests = {path for path in self._tests - used if path.stem in names}
            used |= imported_tests
            to_read |= imported_tests
        return self._digest_all(sorted(used))

    def changed(self, digests: Mapping[str, str | None]) -> list[str]:
        """Return the names of the files that no longer have these digests."""
        return [name for name, digest in digests.items() if self._digest(self._root / name) != digest]

    def _digest_all(self, paths: Iterable[Path]) -> Digests:
        digests = {}
        for path in paths:
            name = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            digests[str(name)] = self._digest(path)
        return digests

    def _digest(self, path: Path) -> str | None:
        if path not in self._digests:
            self._digests[path] = _digest_now(path)
        return self._digests[path]


def _digest_now(path: Path) -> str | None:
    """Return a short text that changes when a file does, or None if the file cannot be read."""
    try:
        status = path.stat()
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size}@{status.st_mtime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


def _loaded_modules() -> Iterator[Path]:
    """Yield the file of each loaded module that is the user's own."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr itself would wake a lazy module
        if name != "__main__" and isinstance(file, str) and not file.startswith(_INSTALLED):
            yield Path(file).absolute()


def _data_files(folder: Path) -> Iterator[Path]:
    """Yield every file under a folder that is neither Python nor hidden, in a fixed order."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _may_hold_data(Path(parent, name)))
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and path.suffix != ".py" and path.is_file():
                yield path


def _may_hold_data(folder: Path) -> bool:
    """Return False for a hidden folder, a cache, a virtual environment, and the folders of runs."""
    if folder.name.startswith((".", "__")):
        return False
    return not any((folder / name).exists() for name in ("run.json", "pyvenv.cfg", "history.sqlite"))


@functools.cache
def _imported_names(path: Path) -> set[str]:
    """Return each part of each dotted name in a module's import statements."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return set()
    parts: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            parts.update(node.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.module:
            parts.update(node.module.split("."))
    return parts
