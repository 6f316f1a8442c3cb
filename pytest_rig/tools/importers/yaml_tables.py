"""YAML as tables that know their lines, and in which every scalar is the text that was typed.

An ordinary loader follows YAML 1.1, which makes a boolean of `-fa on`, and a number in base 60 of the ports `8022:22`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

import yaml

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.statement import Statement

_MAX_VALUES = 100_000
_MERGE_KEY = "<<"
_NULL_TAGS = ("tag:yaml.org,2002:null", "!reset")
_REPLACING_TAGS = ("!override", "!reset")
_LINE_START = re.compile(r"^[ \u00a0-]*(?:[\w.-]+:\u00a0+)?", re.M)
_T = TypeVar("_T")


class Table(dict[str, Any]):
    """A YAML mapping. Its accessors give an empty value for a missing key, and refuse a value of the wrong shape."""

    def __init__(self, source: Source, line: int = 0) -> None:
        super().__init__()
        self.source = source
        self.line = line
        self.key_lines: dict[str, int] = {}
        self.replacing_keys: set[str] = set()
        """The keys tagged !override or !reset. When compose files are merged, these replace the earlier value."""

    def line_of(self, key: str) -> int:
        """Return the line of a key, or the table's own if it lacks the key."""
        return self.key_lines.get(key, self.line)

    def place_of(self, key: str) -> Statement:
        """Return a statement without words at the line of a key."""
        return Statement(self.source, self.line_of(key))

    def refuse(self, key: str, problem: str) -> Unreadable:
        """Return the error to raise for a problem with a key."""
        return self.source.refuse(self.line_of(key), f"`{key}` {problem}")

    def text(self, key: str) -> str:
        return self._checked(key, self.get(key) or "", str)

    def table(self, *keys: str) -> Table:
        """Return the table at a path of keys."""
        table = self
        for key in keys:
            table = table._checked(key, table.get(key) or Table(table.source, table.line), Table)
        return table

    def as_list(self, key: str) -> list[Any]:
        """Return the items at a key. A single value counts as a list of one."""
        value = self.get(key) or []
        return value if isinstance(value, list) else [value]

    def texts(self, key: str) -> list[str]:
        return [self._checked(key, item, str) for item in self.as_list(key)]

    def tables(self, key: str) -> list[Table]:
        return [self._checked(key, item, Table) for item in self.as_list(key)]

    def _checked(self, key: str, value: object, expected: type[_T]) -> _T:
        if not isinstance(value, expected):
            shapes: dict[type, str] = {str: "text", list: "a list", Table: "a table"}
            raise self.refuse(key, f"holds {shapes.get(type(value), 'nothing')} where {shapes[expected]} belongs")
        return value

    def split_command(self, key: str, text: str) -> list[str]:
        """Return the words of a command from `key` that has quotes, but that no shell reads."""
        without_continuations = re.sub(r"(?<!\S)\\(?=\s|$)", "", text)
        try:
            words = shlex.split(without_continuations.replace("\u00a0", " "))
        except ValueError:
            raise self.refuse(key, "has a quote that is never closed") from None
        if "#" in words:
            raise self.refuse(key, "has a # inside its text, where it starts no comment; take the remark out")
        return words

    def map_texts(self, change: Callable[[str], str]) -> Table:
        """Return a deep copy in which `change` has been applied to every text but the keys."""
        copy = Table(self.source, self.line)
        copy.key_lines = self.key_lines
        copy.replacing_keys = self.replacing_keys
        for key, value in self.items():
            copy[key] = _map_texts(value, change)
        return copy


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Table):
        return value.map_texts(change)
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return value


def documents(source: Source) -> list[Table]:
    """Return the documents of a YAML file that are tables."""
    # Text that was copied from a web page is often indented with no-break spaces.
    text = _LINE_START.sub(lambda start: start[0].replace("\u00a0", " "), source.text)
    converter = _NodeConverter(source)
    try:
        values = [converter.convert(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "it has a control character")
        if re.search(r"\{\{[- ]", source.text):
            problem = "{{ ... }} is a template's, such as Helm's; import what it renders"
        raise source.refuse(mark.line + 1 if mark else 0, f"is not valid YAML: {problem}") from None
    return [value for value in values if isinstance(value, Table)]


def only_document(source: Source) -> Table:
    """Return the table of a YAML file that must hold exactly one."""
    tables = documents(source)
    if len(tables) != 1:
        raise source.refuse(0, f"holds {len(tables)} YAML tables, where one belongs")
    return tables[0]


class _NodeConverter:
    """Turns PyYAML's nodes into texts, lists, tables and None."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._count = 0

    def convert(self, node: yaml.Node) -> Any:
        line = node.start_mark.line + 1
        # An alias is converted again at each use, so a small file can stand for a huge value. A long one counts more.
        self._count += 1 + len(node.value) // 100
        if self._count > _MAX_VALUES:
            raise self._source.refuse(line, f"its aliases come to more than {_MAX_VALUES} values")
        if node.tag in _NULL_TAGS:
            return None
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\0\ud800-\udfff]", node.value):
                raise self._source.refuse(line, "an escape here stands for no character")
            return node.value
        if isinstance(node, yaml.SequenceNode):
            # An empty item is an empty argument, not a null.
            return ["" if item.value == "" else self.convert(item) for item in node.value]
        return self._convert_mapping(node, line)

    def _convert_mapping(self, node: yaml.Node, line: int) -> Table:
        table = Table(self._source, line)
        for key_node, value_node in node.value:
            key = key_node.value
            key_line = key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise self._source.refuse(key_line, "{{ ... }} is a template's; import what it renders")
            if key in table.key_lines:
                raise self._source.refuse(key_line, f"`{key}` comes twice in one table")
            table[key] = self.convert(value_node)
            table.key_lines[key] = key_line
            if value_node.tag in _REPLACING_TAGS:
                table.replacing_keys.add(key)

        # `<<: *anchor` adds the keys that the table does not have itself.
        for merged in table.tables(_MERGE_KEY):
            for key, value in merged.items():
                table.setdefault(key, value)
        table.pop(_MERGE_KEY, None)
        return table
