"""Finds where PowerShell's statements and brackets end, and has the types that its expressions work on."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pytest_rig.tools.importers.script import SPACE

COMMENT = r"<#(?s:.*?)#>|(?<![^\s;,({])#.*"
CONTINUATION = rf"`{SPACE}*\n(?:>> )?"
HERE_STRING = r"""@(?P<quote>['"])[ \t]*\n(?P<body>(?s:.*?))\n(?P=quote)@"""
SINGLE_QUOTED = r"'(?P<literal>(?:[^']|'')*+)'"

_TOKEN = re.compile(
    rf"(?P<blank>{COMMENT}|{CONTINUATION}|{SPACE}+)"
    rf'|{HERE_STRING}|{SINGLE_QUOTED}|"(?:`(?s:.)|[^"`])*+"|\u201c[^\u201d\n]{{0,4000}}\u201d'
    r"|--% .*|`.|&&|\|\||\+\+|\w+|(?s:.)"
)
"""A blank, a whole string, or a piece of anything else. A bracket is a token of its own."""
_CLOSING_BRACKET = {"(": ")", "{": "}"}
_CONTINUES_ON_NEXT_LINE = (",", "|", "+")


class UnclosedError(Exception):
    """A quote or a bracket is never closed."""

    def __init__(self, opening: str) -> None:
        super().__init__(f"a {opening} is never closed")


def _tokens(text: str, position: int) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each token from `position` on that is no blank, with the number of brackets that are open after it."""
    open_brackets: list[str] = []
    for token in _TOKEN.finditer(text, position):
        if token["blank"]:
            continue
        if token[0] in ("'", '"'):
            raise UnclosedError(token[0])
        if token[0] in _CLOSING_BRACKET:
            open_brackets.append(token[0])
        elif open_brackets and token[0] == _CLOSING_BRACKET[open_brackets[-1]]:
            open_brackets.pop()
        yield token, len(open_brackets)
    if open_brackets:
        raise UnclosedError(open_brackets[0])


def end_of_brackets(text: str, position: int) -> int:
    """Return the position after the bracket that closes the ( or { at `position`."""
    return next(token.end() for token, depth in _tokens(text, position) if depth == 0)


def end_of_statement(text: str, position: int, separators: Sequence[str] = ("\n", ";", "&&", "||")) -> int:
    """Return the position of the first of `separators` that is outside all brackets and strings."""
    previous = ""
    for token, depth in _tokens(text, position):
        if token[0] == "\n" and (previous in _CONTINUES_ON_NEXT_LINE or previous == " ="):
            continue
        if depth == 0 and token[0] in separators:
            return token.start()
        is_assignment = token[0] == "=" and text[token.start() - 1] == " "
        previous = " =" if is_assignment else token[0]
    return len(text)


class Kind(enum.Enum):
    TEXT = enum.auto()
    NUMBER = enum.auto()
    BOOLEAN = enum.auto()
    ARRAY = enum.auto()
    TABLE = enum.auto()


@dataclass(frozen=True)
class Value:
    """The value of an expression. $null is an empty array."""

    items: list[str]
    """An array's items, a table's keys, or the one text of any other kind."""
    kind: Kind = Kind.TEXT
    entries: dict[str, Value] = field(default_factory=dict)
    """A table's values, by key in lower case."""

    @property
    def text(self) -> str:
        """What the value becomes inside double quotes."""
        return " ".join(self.items)

    @property
    def is_true(self) -> bool:
        if self.kind is Kind.BOOLEAN:
            return self.text == "True"
        if self.kind is Kind.NUMBER:
            return self.text != "0"
        return bool(self.text)


NULL = Value([], Kind.ARRAY)


def text_value(text: str) -> Value:
    return Value([text])


def boolean_value(is_true: bool) -> Value:
    return Value([str(is_true)], Kind.BOOLEAN)


def array_value(parts: Sequence[Value]) -> Value:
    """Return one flat array with the items of all the parts."""
    items = []
    for part in parts:
        items += part.items
    return Value(items, Kind.ARRAY)


class NotEvaluated(Exception):
    """An expression whose value only a run could tell. The message is the cmdlet, operator or member at fault."""


@dataclass(frozen=True)
class Argument:
    """One argument of a command."""

    value: Value
    is_parameter_name: bool = False
    """True for an unquoted `-Name`. To a cmdlet that names a parameter; to a program it is an ordinary word."""
    program_words: list[str] | None = None
    """What a program gets, if that is not the value's items: `1,1` is an array to a cmdlet, but one word to it."""


def bind(arguments: Sequence[Argument], parameters: Sequence[str], switches: Sequence[str] = ()) -> dict[str, Value]:
    """Match the arguments of a cmdlet or a function with its parameters, whose names are given in lower case.

    A name may be shortened. Arguments without a name fill the remaining `parameters` in order, and what is left over
    is returned under "args".
    """
    bound: dict[str, Value] = {}
    unnamed = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.is_parameter_name:
            unnamed.append(argument.value)
            continue
        given, colon, attached = argument.value.text[1:].partition(":")
        given = given.lower()
        known = [*parameters, *switches]
        candidates = [given] if given in known else [name for name in known if name.startswith(given)]
        name = candidates[0] if candidates else given
        if colon and attached:
            bound[name] = boolean_value(attached == "True") if name in switches else text_value(attached)
        elif name in switches or not remaining or remaining[0].is_parameter_name:
            bound[name] = boolean_value(True)
        else:
            bound[name] = remaining.pop(0).value
    for name in parameters:
        if name not in bound and unnamed:
            bound[name] = unnamed.pop(0)
    bound.setdefault("args", array_value(unnamed))
    return bound
