"""The files of one import, and what is said about each."""

from __future__ import annotations

import ntpath
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.tools.importers.words import LIVE, at_home, settled

STDIN = Path("stdin")
_MOST_REREAD = 2**18


class Unreadable(InputError):
    pass


class Source:
    """A note or a refusal names programs, files and variables but never values, which may be secret."""

    def __init__(self, path: Path, text: str, files: Files) -> None:
        self.path, self.files = path, files
        self.text = re.sub(r"(?m)^(?:```|~~~)\w*[ \t]*$|\x1b\[[0-9;]*[mK]", "", text)  # from a page or a terminal
        self.is_used = False
        """Whether another file draws it in."""
        self.missing: list[str] = []
        """Files that it draws in, and that were not found."""
        self._notes: dict[str, dict[int, None]] = {}

    @property
    def folder(self) -> str:
        return "" if self.path is STDIN else os.path.dirname(os.path.abspath(self.path))

    def note(self, line: int, text: str) -> None:
        self._notes.setdefault(text.replace(LIVE, "$"), {})[line] = None

    def refuse(self, line: int, problem: str) -> Unreadable:
        return Unreadable(f"{self.path}{f':{line}' if line else ''}: {problem}".replace(LIVE, "$"))

    def lacks(self, line: int, path: str) -> Unreadable:
        return self.refuse(line, f"it needs {path}, which is not here; give that file too, after this one")

    def reread(self, line: int, text: str) -> str:
        """Bounds the work on loops, calls and files that draw each other in."""
        self.files.reread += len(text) + 20
        if self.files.reread > _MOST_REREAD:
            raise self.refuse(line, "its loops, calls and included files come to more than 256 KiB")
        return text

    @property
    def notes(self) -> list[str]:
        ordered = sorted(self._notes.items(), key=lambda note: min(note[1]))
        return [_places(sorted(filter(None, lines))) + text for text, lines in ordered]


def _places(lines: list[int]) -> str:
    more = f" and {len(lines) - 12} more" if lines[12:] else ""
    return f"{'lines' if lines[1:] else 'line'} {', '.join(map(str, lines[:12]))}{more}: " if lines else ""


class Files:
    def __init__(self, texts: Iterable[tuple[Path, str]]) -> None:
        self._by_path = {os.path.abspath(path): Source(path, text, self) for path, text in texts}
        self.given = list(self._by_path.values())
        self.reread = 0

    @property
    def all(self) -> list[Source]:
        return list(self._by_path.values())

    def at(self, path: str) -> Source | None:
        """The file at this very path."""
        path = os.path.abspath(os.path.expanduser(at_home(settled(path))))
        if path not in self._by_path and LIVE not in path and os.path.isfile(path):
            self._by_path[path] = Source(Path(path), read_text(Path(path)), self)
        if found := self._by_path.get(path):
            found.is_used = True
        return found

    def named(self, path: str) -> Source | None:
        """A given file of that name: it may have been copied from the rig."""
        found = [source for source in self.given if source.path.name == ntpath.basename(settled(path))]
        if len(found) != 1:
            return None
        found[0].is_used = True
        return found[0]

    def find(self, path: str) -> Source | None:
        return self.at(path) or self.named(path)
