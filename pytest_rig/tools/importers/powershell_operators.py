"""The operators, members and path cmdlets of PowerShell that launch scripts use, as functions of known values.

Each raises NotEvaluated for what it cannot work out.
"""

from __future__ import annotations

import ntpath
import re
from collections.abc import Sequence

from pytest_rig.tools.importers.powershell_syntax import (
    Argument,
    Kind,
    NotEvaluated,
    Value,
    array_value,
    bind,
    boolean_value,
    text_value,
)
from pytest_rig.tools.importers.words import OPEN, SCRIPT_FOLDER, path_from

_PATH_PROPERTIES = ("path", "fullname", "source", "providerpath")
"""Of the objects that Resolve-Path, Get-Item and Get-Command return. We hold those as their paths."""
_MAX_DIGITS = 18


def apply_operator(operator: str, left: Value, right: Value) -> Value:
    """Return `left operator right`. The operator is in lower case."""
    if operator == "+" and left.kind is Kind.ARRAY:
        return array_value([left, right])
    if operator == "+" and left.kind is Kind.TEXT:
        return text_value(left.text + right.text)
    if operator == "-join":
        return text_value(right.text.join(left.items))
    if operator == "-f":
        return _format(left.text, right.items)
    if OPEN in left.text + right.text:
        raise NotEvaluated(operator)
    if operator == "-split" and right.text in (" ", r"\s+", ","):
        return Value(re.split(right.text, left.text), Kind.ARRAY)
    if operator in ("-eq", "-ne") and len(left.items) <= 1:
        are_equal = left.text.lower() == right.text.lower()
        return boolean_value(are_equal == (operator == "-eq"))
    if operator == "-and":
        return boolean_value(left.is_true and right.is_true)
    if operator == "-or":
        return boolean_value(left.is_true or right.is_true)
    if left.kind is Kind.NUMBER and is_whole_number(left.text) and is_whole_number(right.text):
        return _calculate(operator, int(left.text), int(right.text))
    raise NotEvaluated(operator)


def is_whole_number(text: str) -> bool:
    return bool(re.fullmatch(rf"-?[0-9]{{1,{_MAX_DIGITS}}}", text))


def _calculate(operator: str, left: int, right: int) -> Value:
    comparisons = {"-gt": left > right, "-ge": left >= right, "-lt": left < right, "-le": left <= right}
    if operator in comparisons:
        return boolean_value(comparisons[operator])
    results = {"+": left + right, "-": left - right, "*": left * right}
    if right and left % right == 0:
        results["/"] = left // right
    if operator not in results:
        raise NotEvaluated(operator)
    return Value([str(results[operator])], Kind.NUMBER)


def _format(template: str, items: list[str]) -> Value:
    """Return `template -f items`, if its fields are all as plain as {0}."""

    def field_text(field: re.Match[str]) -> str:
        if field[0] in ("{{", "}}"):
            return field[0][0]
        if field[0].startswith(OPEN):
            return field[0]
        if not field["index"] or int(field["index"]) >= len(items):
            raise NotEvaluated("-f")
        return items[int(field["index"])]

    return text_value(re.sub(r"\0\{[^}]*\}|\{\{|\}\}|\{(?:(?P<index>[0-9]{1,2})\})?", field_text, template))


def get_member(value: Value, name: str) -> Value:
    """Return `value.name` or `value[name]`."""
    key = name.lower()
    if key in value.entries:
        return value.entries[key]
    if value.kind is Kind.TEXT and key in _PATH_PROPERTIES:
        return value
    if value.kind is Kind.BOOLEAN and key == "ispresent":
        return value
    if value.kind is Kind.ARRAY and is_whole_number(key) and -len(value.items) <= int(key) < len(value.items):
        return text_value(value.items[int(key)])
    # The name of a property is no secret, but a key in square brackets might be.
    raise NotEvaluated(f".{name}" if name.isalpha() else "[...]")


def call_method(value: Value, name: str, arguments: list[str]) -> Value:
    """Return `value.name(arguments)`."""
    method = name.lower()
    if method == "tostring" and not arguments and len(value.items) == 1:
        return text_value(value.text)
    if value.kind is Kind.TEXT:
        characters = "".join(arguments) or None
        if method == "trim":
            return text_value(value.text.strip(characters))
        if method == "trimend":
            return text_value(value.text.rstrip(characters))
        if method == "replace" and len(arguments) == 2 and arguments[0] and OPEN not in value.text:
            return text_value(value.text.replace(arguments[0], arguments[1]))
        if method == "split" and characters and len(characters) == 1 and OPEN not in value.text:
            return Value(value.text.split(characters), Kind.ARRAY)
    raise NotEvaluated(f".{name}()")


def join_path(parts: Sequence[str]) -> Value:
    """Join a path as Join-Path does, with backslashes unless it is a path of Linux or macOS."""
    separator = "/" if parts[0].startswith("/") else "\\"
    path = parts[0]
    for part in parts[1:]:
        path = path.rstrip("\\/") + separator + part.lstrip("\\/")
    return text_value(path)


def path_cmdlet(name: str, arguments: Sequence[Argument], folder: str) -> Value | None:
    """Return the result of a cmdlet that only works on paths, or None for any other command.

    `name` is in lower case, and `folder` is the working folder.
    """
    if name in ("get-location", "pwd"):
        return text_value(folder or ".")
    if name not in ("join-path", "split-path", "resolve-path", "convert-path", "get-item", "get-command"):
        return None
    bound = bind(arguments, ["path", "childpath", "additionalchildpath"], ["resolve", "parent", "leaf"])
    path = bound.get("path") or bound.get("literalpath") or bound.get("name")
    if path is None or len(path.items) != 1 or "*" in path.text:
        return None
    if name == "join-path":
        parts = [bound[key] for key in ("path", "childpath", "additionalchildpath", "args") if key in bound]
        return join_path(array_value(parts).items) if "childpath" in bound else None
    if name == "split-path":
        return _split_path(path.text, set(bound) - {"path", "literalpath", "args", "parent", "resolve"})
    if name == "get-command":
        return path
    return text_value(path_from(folder, path.text))


def _split_path(path: str, options: set[str]) -> Value | None:
    """Return a path's parent, or with the option "leaf" its last part."""
    if path == SCRIPT_FOLDER and not options:
        return join_path([path, ".."])
    parent, leaf = ntpath.split(path.rstrip("\\/"))
    if OPEN in leaf or options - {"leaf"}:
        return None
    return text_value(leaf if options else parent)
