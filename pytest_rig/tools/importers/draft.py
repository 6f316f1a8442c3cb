"""A rig that is about to be written to rigs.toml, and its text there."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tomlkit
from tomlkit.items import Item

from pytest_rig.config.variables import escape
from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.words import OPEN, SCRIPT_FOLDER

_MAX_ARGS_ON_ONE_LINE = 100
"""In characters."""
_WORD_WITHOUT_QUOTING = re.compile(r"[!#-&(-~\0]+(?<!\\)")
"""Printable ASCII without blanks and quotes, and with no backslash at its end."""
_SUBTABLES = ("server", "containers", "production", "upgrade")
_KEYS_THAT_DEFAULT_TO_TRUE = ("holds_memory",)


@dataclass
class Draft:
    keys: dict[str, Any]
    """Those of the rig's table. Flags are held as `Flags`, and texts may hold open variables."""
    build: str
    """The candidate's folder of binaries, or its image."""
    title: str | None = None
    """The name that the imported file gives the model or the service."""
    notes: list[str] = field(default_factory=list)
    file_stem: str = ""
    """The name of the imported file, without its suffix."""
    is_image: bool = False

    def toml(self, name: str) -> str:
        """Return the rig's text. It has only this rig's tables, so it is valid alone or after any rigs.toml."""
        path = f"rigs.{tomlkit.key(name).as_string()}"
        own_keys = {key: value for key, value in self.keys.items() if key not in (*_SUBTABLES, "workers")}
        tables = [f"[{path}]\n{_key_lines(own_keys)}"]
        for key in _SUBTABLES:
            if lines := _key_lines(self.keys.get(key, {})):
                tables.append(f"[{path}.{key}]\n{lines}")
        for worker in self.keys.get("workers", []):
            tables.append(f"[[{path}.workers]]\n{_key_lines(worker)}")
        build_key = "image" if self.is_image else "bin"
        tables.append(f"[{path}.variants.candidate]\n{_key_lines({build_key: self.build})}")

        notes = as_comments(f"NOTE: {note}" for note in self.notes)
        example = 'image = "IMAGE"' if self.is_image else 'bin = "FOLDER"'
        baseline_hint = as_comments(["To compare with another build:", f"[{path}.variants.baseline]", example])
        return notes + "\n".join([*tables, baseline_hint])


def as_comments(lines: Iterable[str]) -> str:
    """Return each line as a TOML comment. An unprintable character, such as a newline, becomes a question mark."""
    text = ""
    for line in lines:
        printable = "".join(character if character.isprintable() else "?" for character in line)
        text += f"# {printable}\n"
    return text


def _key_lines(table: dict[str, Any]) -> str:
    """Return a `key = value` line for each key whose value says more than the default."""
    text = ""
    for key, value in table.items():
        has_content = value.items if isinstance(value, Flags) else value
        if has_content or key in _KEYS_THAT_DEFAULT_TO_TRUE:
            text += f"{key} = {_toml_value(value).as_string()}\n"
    return text


def _toml_value(value: Any) -> Item:
    if isinstance(value, str):
        return _toml_string(value)
    if isinstance(value, Flags):
        return _toml_arguments(value)
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _toml_value(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        value = [_toml_value(item) for item in value]
    item: Item = tomlkit.item(value)
    return item


def _toml_string(text: str) -> Item:
    """Return a string in which open variables are `${NAME}`, and any other `${...}` is escaped."""
    text = escape(text.replace(SCRIPT_FOLDER, ".")).replace(OPEN, "$")
    # In single quotes, backslashes and double quotes need no escapes.
    prefers_single_quotes = "\\" in text or '"' in text
    allows_single_quotes = "'" not in text and text.isprintable()
    return tomlkit.string(text, literal=prefers_single_quotes and allows_single_quotes)


def _toml_arguments(flags: Flags) -> Item:
    """Return the flags as one string if that is short and needs no quoting, or else as a list, a flag to a line."""
    line = " ".join(flags.argv)
    if len(line) <= _MAX_ARGS_ON_ONE_LINE and all(_WORD_WITHOUT_QUOTING.fullmatch(word) for word in flags.argv):
        return _toml_string(line)
    array = tomlkit.array()
    for flag in flags:
        array.add_line(*map(_toml_string, flag.words))
    array.add_line(indent="")
    return array
