"""Turns what the TOML parser and pydantic complain of into a place and a likely fix."""

from __future__ import annotations

import collections
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pytest_rig.config.fields import suggest
from pytest_rig.outcomes import InputError

Key = Sequence[str | int]

_BACKSLASHES = "backslashes need single quotes, as in 'D:\\models\\a.gguf' or 'blk\\.0'"
_SYNTAX_FIXES = (
    (r"^\s*(```|~~~)", "remove the Markdown fence"),
    (r"^\s*(;|//)", "a comment starts with #"),
    (r"[\u201c\u201d\u2018\u2019]", "replace the curly quotes with straight ones"),
    (r"[\u00a0\u200b\ufeff]", "the line holds an invisible character, such as a no-break space; type it again"),
    (r'"[^"]*\\[^"]*"', _BACKSLASHES),
    (r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*($|[,}#])", "write true or false, in lower case"),
    (r"=\s*(?!true|false)([^\s\"'\[{\d]|[\d.,]+\s*[A-Za-z%]|\d+,\d)", "put the value in quotes"),
    (r"=\s*\{[^}]*$|,\s*\}", "a { } table stands on one line and has no comma at its end; or give it a [header]"),
    (r"^\s*[\w-]+\s*:", "write key = value"),
    (r"^\s*--?[A-Za-z]", 'flags go in `args`; for several lines, write args = """ ... """'),
    (r"=\s*$", "the value is missing"),
)
_EXPECTED = {
    "dict_type": "expected a table, like { name = value }",
    "model_type": "expected a table, like { name = value }",
    "tuple_type": "expected a list, like [ ... ]",
    "string_type": "expected text in quotes",
    "missing": "is missing; add it",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "expected a whole number, without quotes"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "expected true or false"),
    "too_short": "may not be empty",
    "string_too_short": "may not be empty",
}
_SHAPES = {
    "commit": "expected 7 to 40 hexadecimal digits of a commit",
    "endpoint": "expected HOST:PORT",
    "flag": "expected a flag, with its dashes",
}
_TABLE = "{"
_STRING = r"""\"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'"""
_TOKEN = re.compile(rf"#[^\n]*|{_STRING}|[\w+-]+|[^ \t]", re.DOTALL)


def syntax_error(path: Path, text: str, error: tomllib.TOMLDecodeError) -> InputError:
    problem, _, place = str(error).rpartition(" (at ")
    lines = text.split("\n")
    number = int(match[1]) if (match := re.match(r"line (\d+)", place)) else len(text.rstrip().split("\n"))
    line = lines[number - 1]
    # The first pattern that fits decides, so what stands in a well-formed string or in a comment must not count.
    bare = re.sub(r"""'[^']*'|"[^"\\]*"|#.*""", '""', line)
    fix = next((fix for pattern, fix in _SYNTAX_FIXES if re.search(pattern, bare[:2000])), None)
    if problem.startswith(("Unescaped", "Invalid hex", "Escaped character")):
        fix = _BACKSLASHES
    elif problem.startswith(("Illegal character '\\n'", "Unterminated string", "Expected \"'")):
        fix = fix if re.search("[\u201d\u2019]", line) else "a quote is never closed"
    elif problem.startswith("Unclosed array"):
        fix = fix or "a comma or a ] is missing, here or on the line before"
    if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        fix = "it is set twice; keep one"
    # The line itself is not quoted, since it may hold a key.
    key = f" {match[1]}:" if (match := re.match(r"\s*([\w.-]+)\s*=", line)) else ""
    return InputError(f"{path}:{number}:{key} not valid TOML ({problem or error}){f'; {fix}' if fix else ''}")


def value_error(path: Path, text: str, key: Key, problem: str) -> InputError:
    dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
    number = _line_of(text, key)
    return InputError(f"{path}{f':{number}' if number else ''}: {f'{dotted}: ' if dotted else ''}{problem}")


def _problem(item: ErrorDetails, key: Key) -> str:
    kind, given = item["type"], item["input"]
    if kind == "tuple_type" and isinstance(given, dict):
        return f"expected a list; for a list of tables, write [[{'.'.join(map(str, key))}]] above each"
    if kind == "string_pattern_mismatch":
        return _SHAPES.get(str(key[-1]), "this cannot be a marker's name; use letters, digits and '_'")
    if kind in ("enum", "literal_error"):
        choices = re.findall(r"'([^']*)'", item["ctx"]["expected"])
        return f"{given!r} is not allowed; {suggest(str(given), choices, 'choices')}"
    problem = _EXPECTED.get(kind, item["msg"].removeprefix("Value error, "))
    return problem.replace("Input should be", "must be").replace("Value should", "must")


def validation_error(path: Path, text: str, prefix: Key, error: ValidationError) -> InputError:
    messages: dict[Key, str] = {}
    for item in error.errors():
        key = (*prefix, *(part for part in item["loc"] if "[" not in str(part)))
        key += (item["ctx"]["key"],) if item["type"] == "unknown_key" else ()
        messages.setdefault(key, _problem(item, key))  # a value that may take two forms fails as each
    return InputError("\n".join(str(value_error(path, text, key, messages[key])) for key in list(messages)[:5]))


def _line_of(text: str, key: Key) -> int | None:
    """The first line that spells the longest part of the key."""
    lines: dict[Key, int] = {}
    for place, line in _places(text):
        for depth in range(1, min(len(place), len(key)) + 1):
            lines.setdefault(place[:depth], line)
    return next(filter(None, (lines.get(tuple(key[:depth])) for depth in range(len(key), 0, -1))), None)


def _places(text: str) -> Iterator[tuple[Key, int]]:
    """Every key of a valid document, with its line. tomllib keeps no positions."""
    lists: collections.Counter[Key] = collections.Counter()
    opened: list[list[str | int]] = []  # the key of each [ and { that we are in, and the list's index or _TABLE
    table: Key = ()
    key: list[str | int] = []
    line, in_value, header = 1, False, 0
    for token in _TOKEN.findall(text):
        if token == "\n" and not opened:
            key, in_value = [], False
        elif token == "[" and not in_value:
            header += 1
        elif token == "]" and header:
            lists[tuple(key)] += header == 2
            table = ()
            for depth, name in enumerate(key, 1):
                table = (*table, name, *([count - 1] if (count := lists[tuple(key[:depth])]) else []))
            yield table, line
            header = 0
        elif token == "=":
            in_value = True
            yield (*table, *(part for outer in opened for part in outer if part != _TABLE), *key), line
        elif token in ("[", "{"):
            opened.append([*key, 0 if token == "[" else _TABLE])
            key, in_value = [], token == "["
        elif token in ("]", "}") and opened:
            opened.pop()
            key, in_value = [], True
        elif token == "," and opened:
            if isinstance(index := opened[-1][-1], int):
                opened[-1][-1] = index + 1
            key, in_value = [], isinstance(index, int)
        elif not in_value and token[0] not in "#.\n":
            key.append(token.strip("\"'"))
        line += token.count("\n")
