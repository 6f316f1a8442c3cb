"""The syntax of systemd's files, as in systemd.syntax(7).

configparser cannot read it: a key may come many times, an empty value clears the earlier ones, indentation means
nothing, and a backslash continues a line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.words import NAME

_ESCAPED_CHARACTERS = {
    "a": "\a",
    "b": "\b",
    "f": "\f",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "v": "\v",
    "s": " ",
    "\\": "\\",
    '"': '"',
    "'": "'",
    ";": ";",
}
_ESCAPE = re.compile(r"\\(?:(?P<code>x(?!00)[0-7][0-9A-Fa-f]|u(?!0000|[Dd])[0-9A-Fa-f]{4})|(?P<letter>.))")
_PIECE_OF_A_WORD = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\\.|[^\s'"\\]+"""
_ENVIRONMENT_ENTRY = re.compile(
    rf"^[ \t]*(?P<name>{NAME})[ \t]*=[ \t]*"
    r"""(?:'(?P<single_quoted>[^']*)'|"(?P<double_quoted>(?:\\.|[^"\\])*+)"|(?P<bare>(?:\\.|[^\n\\])*+))""",
    re.M | re.S,
)


@dataclass(frozen=True)
class Setting:
    """One `Key=value` of a unit."""

    source: Source
    line: int
    section: str
    key: str
    value: str

    def note(self, text: str) -> None:
        self.source.note(self.line, text)

    def refuse(self, problem: str) -> Unreadable:
        """Return the error to raise for a problem with this setting."""
        return self.source.refuse(self.line, f"{self.key}= {problem}")

    @property
    def words(self) -> list[str]:
        """The value split into words, without their quotes and escapes."""
        if re.sub(rf"{_PIECE_OF_A_WORD}|\s", "", self.value):
            raise self.refuse("has a quote that is never closed")
        words = []
        for quoted_word in re.findall(rf"(?:{_PIECE_OF_A_WORD})++", self.value):
            word = ""
            for piece in re.findall(_PIECE_OF_A_WORD, quoted_word):
                word += piece[1:-1] if piece[0] in "'\"" else piece
            words.append(_ESCAPE.sub(_escaped_character, word))
        return words


def _escaped_character(escape: re.Match[str]) -> str:
    """Return what an escape stands for. An unknown one keeps its backslash, as a pattern for -ot needs."""
    if escape["code"]:
        return chr(int(escape["code"][1:], 16))
    return _ESCAPED_CHARACTERS.get(escape["letter"], escape[0])


def settings_in(source: Source) -> Iterator[Setting]:
    """Yield the settings of a file in order. Those before any header count as [Service]'s, for pasted fragments."""
    section = "Service"
    for number, line in _joined_lines(source.text):
        if header := re.fullmatch(r"\[([\w-]+)\]", line):
            section = header[1]
        elif setting := re.fullmatch(r"(?P<key>[A-Za-z][\w-]*)\s*=\s*(?P<value>.*)", line):
            yield Setting(source, number, section, setting["key"], setting["value"])
        elif line.startswith(("-", "[")):
            raise source.refuse(number, "is no setting of a systemd unit; does the line before it lack its \\?")
        elif line:
            source.note(number, "is no setting of a systemd unit; left out")


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its continuations joined to it, and the number of its first line. Comments are dropped."""
    first_number = 0
    joined = ""
    # The added empty line ends a continuation on the last line.
    lines = [*text.replace("\u00a0", " ").split("\n"), ""]
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith(("#", ";")):
            continue
        if not joined:
            first_number = number
        final_backslashes = len(line) - len(line.rstrip("\\"))
        if final_backslashes % 2:
            joined += line[:-1] + " "
        else:
            yield first_number, (joined + line).strip()
            joined = ""


class Unit:
    """The settings that are in effect once a unit and its drop-ins have been read in order."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        self._settings: dict[tuple[str, str], list[Setting]] = {}
        for setting in settings:
            in_effect = self._settings.setdefault((setting.section, setting.key), [])
            if setting.value:
                in_effect.append(setting)
            else:
                in_effect.clear()

    def all(self, key: str, section: str = "Service") -> list[Setting]:
        """Return every setting of a key."""
        return self._settings.get((section, key), [])

    def last(self, key: str, section: str = "Service") -> Setting | None:
        """Return the setting that counts for a key that takes one value."""
        settings = self.all(key, section)
        return settings[-1] if settings else None

    def value(self, key: str, section: str = "Service") -> str:
        """Return a key's last value as it was typed; empty if it is not set."""
        setting = self.last(key, section)
        return setting.value if setting else ""

    def keys(self, section: str) -> list[str]:
        """Return the keys that are set in a section."""
        return [key for (its_section, key), settings in self._settings.items() if its_section == section and settings]


def environment_in(source: Source) -> dict[str, str]:
    """Return the variables of an EnvironmentFile. Unlike a shell, systemd expands nothing in it."""
    env = {}
    for entry in _ENVIRONMENT_ENTRY.finditer(source.text.replace("\u00a0", " ")):
        name = entry["name"]
        if entry["single_quoted"] is not None:
            env[name] = entry["single_quoted"]
        elif entry["double_quoted"] is not None:
            env[name] = re.sub(r'\\\n|\\([$`"\\])', r"\1", entry["double_quoted"])
        else:
            env[name] = re.sub(r"\\\n|\\(.)", r"\1", entry["bare"].rstrip())
            if re.search(r"\s#", entry["bare"]):
                line = source.text.count("\n", 0, entry.end()) + 1
                source.note(line, f"as in systemd, the # is part of {name}")
    if re.search(r"^\s*export ", source.text, re.M):
        source.note(0, "as in systemd, lines that start with `export` are left out")
    return env
