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
from pytest_rig.llama.pasted.script import LIVE

_WIDTH = 100


@dataclass
class Program:
    """One start of llama-server or of a worker, as the pasted text has it."""

    line: int
    is_worker: bool
    bin: str | None
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    folder: str = ""
    host: str | None = None
    ssh_args: list[str] = field(default_factory=list)
    prompt: str | None = None
    published: dict[str, str] = field(default_factory=dict)
    """The host's port for each of a container's."""
    title: str | None = None


@dataclass
class Draft:
    """`keys` are those of a rig's table; each `args` among them is a `Flags`."""

    keys: dict[str, Any]
    bin: str
    title: str | None = None
    notes: list[str] = field(default_factory=list)

    def toml(self, name: str) -> str:
        """Only tables of this rig, so that it is valid on its own and at the end of any rigs.toml."""
        head = f"rigs.{tomlkit.key(name).as_string()}"
        keys = dict(self.keys)
        server, workers = keys.pop("server", {}), keys.pop("workers", [])
        tables = [(f"[{head}]", keys), *([(f"[{head}.server]", server)] if _lines(server) else [])]
        tables += [(f"[[{head}.workers]]", worker) for worker in workers]
        tables.append((f"[{head}.variants.candidate]", {"bin": self.bin}))
        text = "\n".join(f"{header}\n{_lines(table)}" for header, table in tables)
        baseline = ["To compare with another build:", f"[{head}.variants.baseline]", 'bin = "FOLDER"']
        return f"{comments(f'NOTE: {note}' for note in self.notes)}{text}\n{comments(baseline)}"


def comments(lines: Iterable[str]) -> str:
    return "".join("# " + "".join(c if c.isprintable() else "?" for c in line) + "\n" for line in lines)


def _lines(table: dict[str, Any]) -> str:
    wanted = {key: value for key, value in table.items() if (value.items if isinstance(value, Flags) else value)}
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
