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
_HERE = "\ue000here"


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
    """That of the longest part of the key which is spelt out. Parsers keep no positions, so a mark is put there."""
    with contextlib.suppress(TOMLKitError, RecursionError):
        document = tomlkit.parse(text)
        holder, item, last = _deepest(document, key)
        while isinstance(item, AoT | OutOfOrderTableProxy) or (isinstance(item, Table) and item.is_super_table()):
            holder, item, last = _deepest(item, [0 if isinstance(item, AoT) else next(iter(item))])
        if isinstance(item, Table):
            item.comment(_HERE)
        elif holder is not None:
            holder[last] = _HERE
        before, found, _ = document.as_string().partition(_HERE)
        return before.count("\n") + 1 if found else None
    return None


def _deepest(item: Any, key: Key) -> tuple[Any, Any, str | int]:
    """What the key leads to, with what holds it and under which name."""
    holder: Any = None
    last: str | int = ""
    for part in key:
        if not isinstance(item, dict | list) or part not in (item if isinstance(item, dict) else range(len(item))):
            break
        holder, item, last = item, item[part], part  # type: ignore[index]
    return holder, item, last
