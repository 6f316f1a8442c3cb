"""The files of one import, and the notes that are made on each."""

from __future__ import annotations

import ntpath
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text
from pytest_rig.tools.importers.words import OPEN, home_as_tilde, with_defaults

STDIN = Path("stdin")
_MAX_REREAD_CHARACTERS = 256 * 1024
_COST_OF_A_REREAD = 20
"""In characters. With it, rereading an empty text for ever reaches the limit too."""
_MAX_LINES_IN_A_NOTE = 12
_MARKDOWN_FENCE_OR_COLOUR = re.compile(r"^(?:```|~~~)\w*[ \t]*$|\x1b\[[0-9;]*[mK]", re.M)
"""These come along when text is copied from a page or a terminal."""


class Unreadable(InputError):
    """A file from which the launch cannot be read with certainty."""


class Source:
    """One file that is being imported.

    Its notes and refusals name programs, files and variables, but never values, since a value may be secret.
    """

    def __init__(self, path: Path, text: str, files: Files) -> None:
        self.path = path
        self.text = _MARKDOWN_FENCE_OR_COLOUR.sub("", text)
        self.files = files
        self.is_included = False
        """Whether another file includes or runs this one."""
        self.missing_includes: list[str] = []
        """The files that this one includes, and that were not found."""
        self._lines_by_note: dict[str, set[int]] = {}

    @property
    def folder(self) -> str:
        """The absolute path of the file's folder; empty for stdin."""
        return "" if self.path is STDIN else os.path.dirname(os.path.abspath(self.path))

    def note(self, line: int, text: str) -> None:
        """Record a remark for the user. Line 0 means the whole file."""
        self._lines_by_note.setdefault(text.replace(OPEN, "$"), set()).add(line)

    @property
    def notes(self) -> list[str]:
        """Each remark once, with its lines in front, in the order of the file."""
        ordered = sorted(self._lines_by_note, key=lambda text: min(self._lines_by_note[text]))
        return [_line_prefix(self._lines_by_note[text]) + text for text in ordered]

    def refuse(self, line: int, problem: str) -> Unreadable:
        """Return the error to raise for a problem at a line. Line 0 means the whole file."""
        place = f"{self.path}:{line}" if line else str(self.path)
        return Unreadable(f"{place}: {problem}".replace(OPEN, "$"))

    def refuse_missing(self, line: int, path: str) -> Unreadable:
        """Return the error to raise when a line needs a file that was not found."""
        return self.refuse(line, needs_file(path))

    def count_reread(self, line: int, text: str) -> None:
        """Count a text that is read once more, and refuse the file when that has become too much.

        This bounds the work on loops, calls and files that include each other.
        """
        self.files.reread_characters += len(text) + _COST_OF_A_REREAD
        if self.files.reread_characters > _MAX_REREAD_CHARACTERS:
            raise self.refuse(line, "its loops, calls and included files come to more than 256 KiB")


def needs_file(path: str) -> str:
    """Return the message for a file that is needed and was not found."""
    return f"it needs {path}, which is not here; give that file too, after this one"


def _line_prefix(lines: set[int]) -> str:
    """Return "line 3: " or "lines 3, 5: ", or nothing for a note on the whole file."""
    numbers = sorted(lines - {0})
    if not numbers:
        return ""
    if len(numbers) == 1:
        return f"line {numbers[0]}: "
    listed = ", ".join(map(str, numbers[:_MAX_LINES_IN_A_NOTE]))
    if len(numbers) > _MAX_LINES_IN_A_NOTE:
        listed += f" and {len(numbers) - _MAX_LINES_IN_A_NOTE} more"
    return f"lines {listed}: "


class Files:
    """The files that the user gave, and those that they include. Looking a file up marks it as included."""

    def __init__(self, texts: Iterable[tuple[Path, str]]) -> None:
        self._by_path = {os.path.abspath(path): Source(path, text, self) for path, text in texts}
        self.given = list(self._by_path.values())
        self.reread_characters = 0

    @property
    def all(self) -> list[Source]:
        """The given files, then those that were read because another names them."""
        return list(self._by_path.values())

    def at_path(self, path: str) -> Source | None:
        """Return the file at exactly this path, reading it from the disk if it was not given."""
        path = os.path.abspath(os.path.expanduser(home_as_tilde(with_defaults(path))))
        if path not in self._by_path and OPEN not in path and os.path.isfile(path):
            self._by_path[path] = Source(Path(path), read_text(Path(path)), self)
        source = self._by_path.get(path)
        if source:
            source.is_included = True
        return source

    def given_copy_of(self, path: str) -> Source | None:
        """Return the one given file that has this path's file name. It may have been copied from the rig."""
        name = ntpath.basename(with_defaults(path))
        copies = [source for source in self.given if source.path.name == name]
        if len(copies) != 1:
            return None
        copies[0].is_included = True
        return copies[0]

    def find(self, path: str) -> Source | None:
        """Return the file at this path, or else a given copy of it."""
        return self.at_path(path) or self.given_copy_of(path)
