"""llama.cpp's preset files, read by its rules, which are not those of configparser."""

from __future__ import annotations

import re

from pytest_rig.llama.flags import StockFlag, stock_flags
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Program

_SECTION = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][A-Za-z0-9_.-]*)\s*=([^;#]*)(.*)")
_TRUE, _FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
_OF_THE_ROUTER = ("load-on-startup", "stop-timeout", "dedup-cache-models")

Section = dict[str, tuple[int, str]]
"""Line and value, by key."""


def _lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate((line.strip(" \t\u00a0\u200b\ufeff") for line in text.split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith((";", "#", "```"))]


def looks_like_one(text: str) -> bool:
    lines = [line for _, line in _lines(text)]
    return any(_SECTION.fullmatch(line) or re.match(r"[a-z][\w-]* +=", line) for line in lines[:2])


def _sections(source: Source) -> dict[str, tuple[int, Section]]:
    sections: dict[str, tuple[int, Section]] = {"default": (1, {})}
    name = "default"
    for number, line in _lines(source.text):
        if header := _SECTION.fullmatch(line):
            name = header[1].strip() or "default"
            if sections.get(name, (0, {}))[1]:
                source.note(number, f"[{name}] comes twice; as in llama.cpp, only the last one counts")
            sections[name] = (number, {})
        elif setting := _SETTING.fullmatch(line):
            key, value, comment = setting.groups()
            if comment and value[-1:].strip():
                source.note(number, f"as in llama.cpp, the value of {key} ends at its {comment[0]}")
            if key.lower() != "version":
                sections[name][1][key] = (number, value.strip())
        else:
            raise source.refuse(number, "is neither [section] nor key = value; a key has no leading dashes")
    return sections


def _spelling(key: str) -> tuple[str, StockFlag | None]:
    for spelling in (f"--{key}", f"-{key}", f"--{key.replace('_', '-')}"):
        if spelling in stock_flags():
            return spelling, stock_flags()[spelling]
    for flag in stock_flags().values():
        if flag.variable and key in (flag.variable, flag.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")):
            return flag.switched(key == flag.variable) or flag.name, flag
    return f"--{key}", None


def words_of(key: str, value: str) -> tuple[str, list[str]]:
    """The flag's name, and the words that say the same on a command line. A key may be a variable's name too."""
    spelling, flag = _spelling(key)
    if flag is None:
        return spelling, [] if value == "false" else [spelling] if value == "true" else [spelling, value]
    if flag.takes_value:
        return flag.name, [spelling, value]
    if not (flag.switched(True) and flag.switched(False)):
        return flag.name, [] if value in _FALSE else [spelling]
    is_on = value not in (_TRUE if flag.is_negative(spelling) else _FALSE)
    return flag.name, [str(flag.switched(is_on))]


def _flags(section: Section, source: Source) -> dict[str, list[str]]:
    flags = {}
    for key, (line, value) in sorted(section.items()):  # of two spellings, the later in ASCII order wins
        name, words = words_of(key, value)
        stock = _spelling(key)[1]
        if key in _OF_THE_ROUTER:
            source.note(line, f"{key} is the router's own; left out")
            continue
        if stock is None and _spelling(key.lower())[1]:
            raise source.refuse(line, f"llama.cpp knows no key {key}; write {key.lower()}")
        if stock is None:
            reading = "left out" if not words else "passed on as a switch" if len(words) == 1 else "passed on"
            source.note(line, f"{key} is no stock flag; taken for a fork's, and {reading}")
        elif not stock.takes_value and value not in (*_TRUE, *_FALSE):
            source.note(line, f"{key} is neither true nor false (lower case), so as in llama.cpp it reads {words[0]}")
        elif len(value) > 1 and value[0] == value[-1] in "\"'":
            source.note(line, f"as in llama.cpp, the quotes are part of the value of {key}")
        flags[name] = words
    return flags


def programs_in(source: Source) -> list[Program]:
    sections = _sections(source)
    line, settings = sections.pop("*", (1, {}))
    shared = _flags(settings, source)
    if not sections["default"][1]:
        del sections["default"]
    programs = []
    for name, (start, section) in (sections or ({"default": (line, {})} if shared else {})).items():
        words = [word for flag in (shared | _flags(section, source)).values() for word in flag]
        programs.append(Program(source, start, words, title=name))
    if not any(_spelling(key)[1] for _, section in (*sections.values(), (0, settings)) for key in section):
        return []  # some other program's INI file
    return programs
