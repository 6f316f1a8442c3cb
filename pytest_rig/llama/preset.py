"""llama.cpp's preset files, read by llama.cpp's own rules.

A preset is an INI file with one section for each model, and `[*]` for what all models share. configparser cannot read
it: `#` or `;` anywhere ends a value, quotes are part of a value, and the last of two equal keys or sections wins.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, field

from pytest_rig.core.outcomes import InputError
from pytest_rig.llama.flags import StockFlag, stock_flags

_SECTION = re.compile(r"\[(?P<name>[^\]]*)\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"(?P<key>[A-Za-z_][A-Za-z0-9_.-]*)\s*=(?P<value>[^;#]*)(?P<comment>.*)")
_BLANKS = " \t\u00a0\u200b\ufeff"
_TRUE = ("on", "enabled", "true", "1")
_FALSE = ("off", "disabled", "false", "0")
_ROUTER_KEYS = ("load-on-startup", "stop-timeout", "dedup-cache-models")
"""The router acts on these itself, and does not pass them to the model's server."""
_SHARED_SECTION = "*"
_DEFAULT_SECTION = "default"
"""Holds the settings that stand before the first header."""


class PresetError(InputError):
    """A preset that llama.cpp would refuse."""

    def __init__(self, file: str, line: int, problem: str) -> None:
        super().__init__(f"{file}:{line}: {problem}")
        self.line = line
        self.problem = problem


@dataclass(frozen=True)
class PresetModel:
    """One section of a preset."""

    name: str
    line: int
    words: list[str]
    """The command line that says the same as the section, with the settings of `[*]` included."""


@dataclass(frozen=True)
class Preset:
    models: list[PresetModel]
    notes: list[tuple[int, str]]
    """Each is a line's number and a remark on it: llama.cpp reads that line differently than one might expect."""


@dataclass(frozen=True)
class _Setting:
    line: int
    value: str


@dataclass
class _Section:
    line: int
    settings: dict[str, _Setting] = field(default_factory=dict)


def parse_preset(text: str, file: str) -> Preset:
    """Return the models of a preset. `file` is what errors call it.

    An INI file without a single key of llama.cpp's belongs to another program, and has no models.
    """
    reader = _Reader(file)
    sections = reader.read_sections(text)
    shared = sections.pop(_SHARED_SECTION, _Section(line=1))
    shared_flags = reader.read_flags(shared)
    if not sections[_DEFAULT_SECTION].settings:
        del sections[_DEFAULT_SECTION]
    if not sections and shared_flags:
        sections[_DEFAULT_SECTION] = _Section(shared.line)

    models = []
    for name, section in sections.items():
        words: list[str] = []
        for flag_words in (shared_flags | reader.read_flags(section)).values():
            words += flag_words
        models.append(PresetModel(name, section.line, words))

    if not any(_has_stock_key(section) for section in (shared, *sections.values())):
        models = []
    return Preset(models, reader.notes)


def without_settings(text: str, section: str, flag_names: Container[str]) -> str:
    """Return a preset's text without the lines of one section that set these flags, in any spelling."""
    kept = []
    current = _DEFAULT_SECTION
    for line in text.split("\n"):
        if header := _SECTION.fullmatch(line.strip(_BLANKS)):
            current = header["name"].strip() or _DEFAULT_SECTION
        setting = _SETTING.fullmatch(line.strip(_BLANKS))
        flag = _stock_flag(setting["key"]) if setting else None
        if not (current == section and flag and flag.name in flag_names):
            kept.append(line)
    return "\n".join(kept)


def looks_like_preset(text: str) -> bool:
    """Return whether one of the first two lines is a section's header or a setting, comments aside."""
    first_lines = _content_lines(text)[:2]
    return any(_SECTION.fullmatch(line) or re.match(r"[a-z][\w-]* +=", line) for _, line in first_lines)


def setting_as_flag(key: str, value: str) -> tuple[str, list[str]]:
    """Return the name of the flag that a setting stands for, and the words that say the same on a command line.

    The key is a flag without its dashes, or the name of the flag's environment variable.
    """
    spelling, flag = _find_flag(key)
    if flag is None:
        # A fork's flag. Only its value tells whether it is a switch.
        if value == "false":
            return spelling, []
        if value == "true":
            return spelling, [spelling]
        return spelling, [spelling, value]
    if flag.takes_value:
        return flag.name, [spelling, value]
    has_both_forms = flag.switched(True) and flag.switched(False)
    if not has_both_forms:
        return flag.name, [] if value in _FALSE else [spelling]
    values_for_off = _TRUE if flag.is_negative(spelling) else _FALSE
    return flag.name, [str(flag.switched(value not in values_for_off))]


def _find_flag(key: str) -> tuple[str, StockFlag | None]:
    """Return a key's spelling on the command line, and its flag. The flag is None unless upstream llama.cpp has it."""
    flags = stock_flags()
    for spelling in (f"--{key}", f"-{key}", f"--{key.replace('_', '-')}"):
        if spelling in flags:
            return spelling, flags[spelling]
    for flag in flags.values():
        if flag.variable and key in (flag.variable, flag.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")):
            return flag.switched(key == flag.variable) or flag.name, flag
    return f"--{key}", None


def _stock_flag(key: str) -> StockFlag | None:
    _, flag = _find_flag(key)
    return flag


def _has_stock_key(section: _Section) -> bool:
    return any(_stock_flag(key) for key in section.settings)


def _content_lines(text: str) -> list[tuple[int, str]]:
    """Return the number and the stripped text of each line that is not empty, a comment or a Markdown fence."""
    lines = []
    for number, raw_line in enumerate(text.split("\n"), 1):
        line = raw_line.strip(_BLANKS)
        if line and not line.startswith((";", "#", "```")):
            lines.append((number, line))
    return lines


class _Reader:
    """Reads one preset, and collects the notes on it."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.notes: list[tuple[int, str]] = []

    def read_sections(self, text: str) -> dict[str, _Section]:
        """Return the sections by name. The default section is always among them."""
        section = _Section(line=1)
        sections = {_DEFAULT_SECTION: section}
        for number, line in _content_lines(text):
            if header := _SECTION.fullmatch(line):
                name = header["name"].strip() or _DEFAULT_SECTION
                if name in sections and sections[name].settings:
                    self.notes.append((number, f"[{name}] comes twice; as in llama.cpp, only the last one counts"))
                section = _Section(number)
                sections[name] = section
            elif setting := _SETTING.fullmatch(line):
                key, value, comment = setting.groups()
                # With no space before it, the # or ; was probably meant as part of the value.
                if comment and value[-1:].strip():
                    self.notes.append((number, f"as in llama.cpp, the value of {key} ends at its {comment[0]}"))
                if key.lower() != "version":
                    section.settings[key] = _Setting(number, value.strip())
            else:
                raise PresetError(
                    self._file, number, "is neither [section] nor key = value; a key has no leading dashes"
                )
        return sections

    def read_flags(self, section: _Section) -> dict[str, list[str]]:
        """Return the command-line words for each flag that a section sets, by the flag's name."""
        flags = {}
        # Of two spellings of one flag, llama.cpp takes the one that is later in ASCII order.
        for key in sorted(section.settings):
            setting = section.settings[key]
            if key in _ROUTER_KEYS:
                self.notes.append((setting.line, f"{key} is the router's own; left out"))
                continue
            if not _stock_flag(key) and _stock_flag(key.lower()):
                raise PresetError(self._file, setting.line, f"llama.cpp knows no key {key}; write {key.lower()}")
            name, words = setting_as_flag(key, setting.value)
            remark = _remark_on(key, setting.value, words)
            if remark:
                self.notes.append((setting.line, remark))
            flags[name] = words
        return flags


def _remark_on(key: str, value: str, words: list[str]) -> str | None:
    """Return what may surprise the author of a setting that was read as `words`, or None."""
    flag = _stock_flag(key)
    if flag is None:
        outcome = ("left out", "passed on as a switch", "passed on")[len(words)]
        return f"{key} is no stock flag; taken for a fork's, and {outcome}"
    if not flag.takes_value and value not in (*_TRUE, *_FALSE):
        return f"{key} is neither true nor false (lower case), so as in llama.cpp it reads {words[0]}"
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        return f"as in llama.cpp, the quotes are part of the value of {key}"
    return None
