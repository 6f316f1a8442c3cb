"""Turns what the TOML parser and pydantic complain of into a place and a likely fix."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from pytest_rig.outcomes import InputError

Key = Sequence[str | int]

_SYNTAX_FIXES = (
    (r"[\u201c\u201d\u2018\u2019]", "replace the curly quotes with straight ones"),
    (r"[\u00a0\u200b\ufeff]", "the line holds an invisible character, such as a no-break space; type it again"),
    (r'"[^"]*\\[^"]*"', "backslashes need single quotes, as in 'D:\\models\\a.gguf' or 'blk\\.0'"),
    (r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*($|[,}#])", "write true or false, in lower case"),
    (r"=\s*(?!true|false)([^\s\"'\[{\d]|[\d.,]+\s*[A-Za-z%])", "put the value in quotes"),
    (r"^\s*(;|//)", "a comment starts with #"),
)
_EXPECTED = {
    "dict_type": "expected a table, like { name = value }",
    "model_type": "expected a table, like { name = value }",
    "tuple_type": "expected a list, like [ ... ]",
    "string_type": "expected text in quotes",
    "missing": "is missing; add it",
}


def syntax_error(path: Path, text: str, error: tomllib.TOMLDecodeError) -> InputError:
    problem, _, place = str(error).rpartition(" (at ")
    lines = text.split("\n")
    number = int(match[1]) if (match := re.match(r"line (\d+)", place)) else len(text.rstrip().split("\n"))
    line = lines[number - 1]
    fix = next((fix for pattern, fix in _SYNTAX_FIXES if re.search(pattern, line)), None)
    if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        fix = "it is set twice; keep one"
    # The line itself is not quoted, since it may hold a key.
    key = f" {match[1]}:" if (match := re.match(r"\s*([\w.-]+)\s*=", line)) else ""
    return InputError(f"{path}:{number}:{key} not valid TOML ({problem or error}){f'; {fix}' if fix else ''}")


def value_error(path: Path, text: str, key: Key, problem: str) -> InputError:
    dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
    number = _line_of(text, key)
    return InputError(f"{path}{f':{number}' if number else ''}: {f'{dotted}: ' if dotted else ''}{problem}")


def validation_error(path: Path, text: str, prefix: Key, error: ValidationError) -> InputError:
    messages = []
    for item in error.errors()[:5]:
        key = [*prefix, *(part for part in item["loc"] if "[" not in str(part))]
        if item["type"] == "unknown_key":
            key.append(item["ctx"]["key"])
        problem = _EXPECTED.get(item["type"], item["msg"].removeprefix("Value error, "))
        messages.append(str(value_error(path, text, key, problem[:1].lower() + problem[1:])))
    return InputError("\n".join(messages))


def _line_of(text: str, key: Key) -> int | None:
    """The first line that spells the longest part of the key. tomllib keeps no positions."""
    names = [part for part in key if isinstance(part, str)]
    best, best_depth = None, 0
    table: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        words = re.findall(r"[\w+-]+", re.sub(r"#.*", "", line))
        if re.fullmatch(r"\s*\[[^=,]*\]\s*(#.*)?", line):
            table, words = words, []
        if table != names[: len(table)]:
            continue
        depth = len(table)
        for word in words:
            depth += depth < len(names) and word == names[depth]
        if depth > best_depth:
            best, best_depth = number, depth
    return best
