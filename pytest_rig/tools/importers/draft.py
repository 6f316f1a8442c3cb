"""A rig on its way into rigs.toml, and its text there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomlkit
from tomlkit.items import Item

from pytest_rig.config.variables import escape
from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.words import LIVE

_WIDTH = 100


@dataclass
class Draft:
    """`keys` are those of a rig's table; each `args` among them is a `Flags`."""

    keys: dict[str, Any]
    bin: str
    title: str | None = None
    notes: list[str] = field(default_factory=list)
    stem: str = ""
    """Of the file that it comes from."""
    is_image: bool = False
    """Whether `bin` names an image."""

    def toml(self, name: str) -> str:
        """Only tables of this rig, so that it is valid on its own and at the end of any rigs.toml."""
        head = f"rigs.{tomlkit.key(name).as_string()}"
        keys = dict(self.keys)
        own = {key: keys.pop(key, {}) for key in ("server", "containers", "production")}
        workers = keys.pop("workers", [])
        tables = [(f"[{head}]", keys), *((f"[{head}.{key}]", table) for key, table in own.items() if _lines(table))]
        tables += [(f"[[{head}.workers]]", worker) for worker in workers]
        tables.append((f"[{head}.variants.candidate]", {"image" if self.is_image else "bin": self.bin}))
        text = "\n".join(f"{header}\n{_lines(table)}" for header, table in tables)
        other = 'image = "IMAGE"' if self.is_image else 'bin = "FOLDER"'
        baseline = ["To compare with another build:", f"[{head}.variants.baseline]", other]
        return f"{comments(f'NOTE: {note}' for note in self.notes)}{text}\n{comments(baseline)}"


def comments(lines: Iterable[str]) -> str:
    return "".join("# " + "".join(c if c.isprintable() else "?" for c in line) + "\n" for line in lines)


def _lines(table: dict[str, Any]) -> str:
    wanted = {key: value for key, value in table.items() if (value.items if isinstance(value, Flags) else value)}
    wanted |= {key: False for key in table if key == "holds_memory"}  # the one key whose default is true
    return "".join(f"{key} = {_item(value).as_string()}\n" for key, value in wanted.items())


def _item(value: Any) -> Item:
    if isinstance(value, str):
        text = escape(value).replace(LIVE, "$")
        return tomlkit.string(text, literal=bool(re.search(r'[\\"]', text)) and "'" not in text and text.isprintable())
    if isinstance(value, Flags):
        return _arguments([flag.words for flag in value])
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _item(each) for key, each in value.items()})
        return table
    item: Item = tomlkit.item(list(map(_item, value)) if isinstance(value, list) else value)
    return item


def _arguments(flags: Sequence[Sequence[str]]) -> Item:
    """A string if that is short and needs no quoting; else a list, with a flag to a line."""
    words = [word for flag in flags for word in flag]
    if len(" ".join(words)) <= _WIDTH and all(
        re.fullmatch(r"[!#-&(-~\0]+", word) and word[-1] != "\\" for word in words
    ):
        return _item(" ".join(words))
    array = tomlkit.array()
    for flag in flags:
        array.add_line(*map(_item, flag))
    array.add_line(indent="")
    return array
