"""YAML as tables that know their lines, and whose every value is the text that was typed.

YAML 1.1 would make a boolean of `-fa on`, and a number in base 60 of the ports `8022:22`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import Any

import yaml

from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.statement import Statement

_MOST = 100_000


class Tree(dict[str, Any]):
    def __init__(self, source: Source, line: int = 0) -> None:
        super().__init__()
        self.source, self.line = source, line
        self.lines: dict[str, int] = {}
        self.replacing: set[str] = set()
        """The keys tagged !override or !reset."""

    def refuse(self, key: str, problem: str) -> Unreadable:
        return self.source.refuse(self.lines.get(key, self.line), f"`{key}` {problem}")

    def _of(self, key: str, kind: type, value: Any) -> Any:
        if not isinstance(value, kind):
            shape: dict[type, str] = {str: "text", list: "a list", Tree: "a table"}
            raise self.refuse(key, f"holds {shape.get(type(value), 'nothing')} where {shape[kind]} belongs")
        return value

    def text(self, key: str) -> str:
        return str(self._of(key, str, self.get(key) or ""))

    def table(self, *keys: str) -> Tree:
        tree: Tree = self._of(keys[0], Tree, self.get(keys[0]) or Tree(self.source, self.line))
        return tree.table(*keys[1:]) if keys[1:] else tree

    def listed(self, key: str) -> list[Any]:
        value = self.get(key) or []
        return value if isinstance(value, list) else [value]

    def texts(self, key: str) -> list[str]:
        return [self._of(key, str, value) for value in self.listed(key)]

    def tables(self, key: str) -> list[Tree]:
        return [self._of(key, Tree, value) for value in self.listed(key)]

    def place(self, key: str) -> Statement:
        return Statement(self.source, self.lines.get(key, self.line))

    def split(self, key: str, text: str) -> list[str]:
        """A command that no shell reads."""
        try:
            words = shlex.split(re.sub(r"(?<!\S)\\(?=\s|$)", "", text).replace("\u00a0", " "))
        except ValueError:
            raise self.refuse(key, "has a quote that is never closed") from None
        if "#" in words:
            raise self.refuse(key, "has a # inside its text, where it starts no comment; take the remark out")
        return words


def rewritten(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Tree):
        tree = Tree(value.source, value.line)
        tree.lines, tree.replacing = value.lines, value.replacing
        tree.update({key: rewritten(each, change) for key, each in value.items()})
        return tree
    if isinstance(value, list):
        return [rewritten(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def documents(source: Source) -> list[Tree]:
    left = _MOST

    def plain(node: yaml.Node) -> Any:
        nonlocal left
        line = node.start_mark.line + 1
        if (left := left - 1 - len(node.value) // 100) < 0:
            raise source.refuse(line, f"its aliases come to more than {_MOST} values")
        if node.tag in ("tag:yaml.org,2002:null", "!reset"):
            return None
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\0\ud800-\udfff]", node.value):
                raise source.refuse(line, "an escape here stands for no character")
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return ["" if each.value == "" else plain(each) for each in node.value]
        tree = Tree(source, line)
        for key, value in sorted(node.value, key=lambda pair: pair[0].value == "<<"):
            if not isinstance(key.value, str):
                raise source.refuse(key.start_mark.line + 1, "{{ ... }} is a template's; import what it renders")
            if key.value in tree.lines:
                raise source.refuse(key.start_mark.line + 1, f"`{key.value}` comes twice in one table")
            tree[key.value], tree.lines[key.value] = plain(value), key.start_mark.line + 1
            tree.replacing |= {key.value} if value.tag in ("!override", "!reset") else set()
            for other in tree.tables("<<"):
                tree.update({name: each for name, each in other.items() if name not in tree})
            tree.pop("<<", None)
        return tree

    text = re.sub(r"(?m)^[ \u00a0-]*(?:[\w.-]+:\u00a0+)?", lambda start: start[0].replace("\u00a0", " "), source.text)
    try:
        found = [plain(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it has a control character")
        if re.search(r"\{\{[- ]", source.text):
            problem = "{{ ... }} is a template's, such as Helm's; import what it renders"
        raise source.refuse(mark.line + 1 if mark else 0, f"is not valid YAML: {problem}") from None
    return [tree for tree in found if isinstance(tree, Tree)]


def document(source: Source) -> Tree:
    found = documents(source)
    if len(found) != 1:
        raise source.refuse(0, f"holds {len(found)} YAML tables, where one belongs")
    return found[0]
