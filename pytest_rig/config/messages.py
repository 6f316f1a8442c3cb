"""Turns what the TOML parser and pydantic complain of into a place and a likely fix."""

from __future__ import annotations

import contextlib
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from tomlkit.container import OutOfOrderTableProxy
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Table

from pytest_rig.config.fields import suggest
from pytest_rig.core.outcomes import InputError

Key = Sequence[str | int]
"""The way to a value in the file, such as ("rigs", "mine", "workers", 0, "gpu")."""

_BACKSLASHES = "backslashes need single quotes, as in 'D:\\models\\a.gguf' or 'blk\\.0'"
# Patterns for a line that is not valid TOML, each with its fix. The first that fits decides.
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
# Our words for pydantic's types of error.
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
# What a value that does not match its key's pattern should look like.
_SHAPES = {
    "commit": "expected 7 to 40 hexadecimal digits of a commit",
    "endpoint": "expected HOST:PORT",
    "flag": "expected a flag, with its dashes",
}
_MOST_MISTAKES = 5
_MARK = "\ue000here"
"""Text that no real file holds. It is written into a copy of the document, to find a key's line."""


def syntax_error(path: Path, text: str, error: tomllib.TOMLDecodeError) -> InputError:
    """The error for a file that is not TOML, with its line and a likely fix."""
    problem, _, place = str(error).rpartition(" (at ")
    numbered = re.match(r"line (\d+)", place)
    number = int(numbered[1]) if numbered else len(text.rstrip().split("\n"))  # else it is "end of document"
    line = text.split("\n")[number - 1]

    message = f"{path}:{number}:"
    # Only the key is quoted, since the rest of the line may hold a secret.
    if assignment := re.match(r"\s*([\w.-]+)\s*=", line):
        message += f" {assignment[1]}:"
    message += f" not valid TOML ({problem or error})"
    if fix := _syntax_fix(problem, line):
        message += f"; {fix}"
    return InputError(message)


def _syntax_fix(problem: str, line: str) -> str | None:
    """The likely fix, going by the parser's complaint and then by the look of the line."""
    if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return "it is set twice; keep one"
    if problem.startswith(("Unescaped", "Invalid hex", "Escaped character")):
        return _BACKSLASHES
    is_open_string = problem.startswith(("Illegal character '\\n'", "Unterminated string", "Expected \"'"))
    has_curly_quote = re.search("[\u201d\u2019]", line)
    if is_open_string and not has_curly_quote:
        return "a quote is never closed"

    # What stands in a well-formed string or in a comment must not count.
    bare_line = re.sub(r"""'[^']*'|"[^"\\]*"|#.*""", '""', line)
    for pattern, fix in _SYNTAX_FIXES:
        if re.search(pattern, bare_line[:2000]):
            return fix
    if problem.startswith("Unclosed array"):
        return "a comma or a ] is missing, here or on the line before"
    return None


def value_error(path: Path, text: str, key: Key, problem: str) -> InputError:
    """The error for a problem with the value at `key`, as FILE:LINE: dotted.key: problem."""
    number = _line_of(text, key)
    place = f"{path}:{number}" if number else str(path)
    dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
    return InputError(f"{place}: {dotted}: {problem}" if dotted else f"{place}: {problem}")


def validation_error(path: Path, text: str, prefix: Key, error: ValidationError) -> InputError:
    """The error for the first few mistakes that pydantic found in the table at `prefix`, one a line."""
    problems: dict[Key, str] = {}
    for item in error.errors():
        # Parts in brackets are pydantic's names for the forms that a value may take, and no keys of the file.
        key = (*prefix, *(part for part in item["loc"] if "[" not in str(part)))
        if item["type"] == "unknown_key":
            key += (item["ctx"]["key"],)
        problems.setdefault(key, _describe(item, key))  # a value that may take two forms fails as each
    first_problems = list(problems.items())[:_MOST_MISTAKES]
    return InputError("\n".join(str(value_error(path, text, key, problem)) for key, problem in first_problems))


def _describe(item: ErrorDetails, key: Key) -> str:
    """One of pydantic's errors, in the words of someone who writes TOML."""
    kind = item["type"]
    given = item["input"]
    if kind == "tuple_type" and isinstance(given, dict):
        return f"expected a list; for a list of tables, write [[{'.'.join(map(str, key))}]] above each"
    if kind == "string_pattern_mismatch":
        return _SHAPES.get(str(key[-1]), "this cannot be a marker's name; use letters, digits and '_'")
    if kind in ("enum", "literal_error"):
        choices = re.findall(r"'([^']*)'", item["ctx"]["expected"])
        return f"{given!r} is not allowed; {suggest(str(given), choices, 'choices')}"
    problem = _EXPECTED.get(kind, item["msg"].removeprefix("Value error, "))
    return problem.replace("Input should be", "must be").replace("Value should", "must")


def _line_of(text: str, key: Key) -> int | None:
    """The line of the longest part of `key` that the file spells out.

    Parsers keep no positions, so a mark is put there, and looked for in the document's text.
    """
    with contextlib.suppress(TOMLKitError, RecursionError):
        document = tomlkit.parse(text)
        holder, item, name = _follow(document, key)
        while _has_no_line_of_its_own(item):
            first_child = 0 if isinstance(item, AoT) else next(iter(item))
            holder, item, name = _follow(item, [first_child])
        if isinstance(item, Table):
            item.comment(_MARK)
        elif holder is not None:
            holder[name] = _MARK
        before, found, _ = document.as_string().partition(_MARK)
        return before.count("\n") + 1 if found else None
    return None


def _has_no_line_of_its_own(item: Any) -> bool:
    """Whether it is a table or a list of tables that exists only through its children, as `a` does in [a.b]."""
    return isinstance(item, AoT | OutOfOrderTableProxy) or (isinstance(item, Table) and item.is_super_table())


def _follow(item: Any, key: Key) -> tuple[Any, Any, str | int]:
    """Follow `key` into an item as far as it exists. Returns the last holder, what was reached, and its name there."""
    holder: Any = None
    name: str | int = ""
    for part in key:
        is_key = isinstance(item, dict) and part in item
        is_index = isinstance(item, list) and part in range(len(item))
        if not (is_key or is_index):
            break
        holder = item
        name = part
        item = holder[part]
    return holder, item, name
