"""The syntax of systemd's files, as systemd.syntax(7) has it. It is not that of configparser: a key may come many
times, an empty value clears the earlier ones, indentation means nothing, and a backslash continues a line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.words import NAME

_ESCAPES = dict(zip("abfnrtvs\\\"';", "\a\b\f\n\r\t\v \\\"';", strict=True))
_PIECE = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\\.|[^\s'"\\]+"""
_ENTRY = re.compile(
    rf"""^[ \t]*({NAME})[ \t]*=[ \t]*(?:'([^']*)'|"((?:\\.|[^"\\])*+)"|((?:\\.|[^\n\\])*+))""", re.M | re.S
)


@dataclass(frozen=True)
class Setting:
    source: Source
    line: int
    section: str
    key: str
    value: str

    def refuse(self, problem: str) -> Unreadable:
        return self.source.refuse(self.line, f"{self.key}= {problem}")

    @property
    def words(self) -> list[str]:
        """An escape that systemd does not know keeps its backslash, as in a pattern for -ot."""
        if re.sub(rf"{_PIECE}|\s", "", self.value):
            raise self.refuse("has a quote that is never closed")
        words = (re.findall(_PIECE, word) for word in re.findall(rf"(?:{_PIECE})++", self.value))
        return [_unescaped("".join(p[1:-1] if p[0] in "'\"" else p for p in pieces)) for pieces in words]


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(int(found[1][1:], 16)) if found[1] else _ESCAPES.get(found[2], found[0])

    return re.sub(r"\\(?:(x(?!00)[0-7][0-9A-Fa-f]|u(?!0000|[Dd])[0-9A-Fa-f]{4})|(.))", character, text)


def settings_in(source: Source) -> Iterator[Setting]:
    section, start, pending = "Service", 0, ""
    for number, line in enumerate([*map(str.strip, source.text.replace("\u00a0", " ").split("\n")), ""], 1):
        if line.startswith(("#", ";")):
            continue
        start = start if pending else number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1] + " "
            continue
        line, pending = (pending + line).strip(), ""
        if header := re.fullmatch(r"\[([\w-]+)\]", line):
            section = header[1]
        elif found := re.fullmatch(r"([A-Za-z][\w-]*)\s*=\s*(.*)", line):
            yield Setting(source, start, section, found[1], found[2])
        elif line.startswith(("-", "[")):
            raise source.refuse(start, "is no setting of a systemd unit; does the line before it lack its \\?")
        elif line:
            source.note(start, "is no setting of a systemd unit; left out")


class Unit:
    def __init__(self, settings: Iterable[Setting]) -> None:
        self.settings: dict[tuple[str, str], list[Setting]] = {}
        for setting in settings:
            earlier = self.settings.setdefault((setting.section, setting.key), [])
            earlier[len(earlier) if setting.value else 0 :] = [setting] * bool(setting.value)

    def all(self, key: str, section: str = "Service") -> list[Setting]:
        return self.settings.get((section, key), [])

    def value(self, key: str, section: str = "Service") -> str:
        return "".join(setting.value for setting in self.all(key, section)[-1:])

    def keys(self, section: str) -> list[str]:
        return [key for (own, key), settings in self.settings.items() if own == section and settings]


def environment_in(source: Source) -> dict[str, str]:
    """An EnvironmentFile. Unlike a shell, systemd expands nothing in it, and knows no comment after a value."""
    env = {}
    for found in _ENTRY.finditer(source.text.replace("\u00a0", " ")):
        name, single, double, bare = found.groups()
        if bare and re.search(r"\s#", bare):
            source.note(source.text.count("\n", 0, found.end()) + 1, f"as in systemd, the # is part of {name}")
        escape = r'\\\n|\\([$`"\\])' if bare is None else r"\\\n|\\(.)"
        env[name] = single if single is not None else re.sub(escape, r"\1", double or (bare or "").rstrip())
    if re.search(r"^\s*export ", source.text, re.M):
        source.note(0, "as in systemd, lines that start with `export` are left out")
    return env
