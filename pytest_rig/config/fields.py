"""The building blocks of the tables in rigs.toml."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

from pytest_rig.config.units import parse_bandwidth, parse_duration, parse_limit, parse_size

_OF_A_PROCESS = "it belongs to the rig's `server` or to one of its `workers`"
_MISPLACED_KEYS = {
    "bin": "it belongs to a variant, as in [rigs.NAME.variants.candidate]",
    "gpu": _OF_A_PROCESS,
    "host": _OF_A_PROCESS,
    "port": _OF_A_PROCESS,
    "test_port": _OF_A_PROCESS,
    "ceiling": _OF_A_PROCESS,
}
"""Keys that people put beside `model`, and where they belong."""


def suggest(word: str, choices: Iterable[str], plural: str) -> str:
    """The second half of a message about an unknown name: the closest choice, or else all of them."""
    choices = list(choices)
    for spelling in (word, word.lower()):
        if close := difflib.get_close_matches(spelling, choices, n=1):
            return f"did you mean {close[0]!r}?"
    return f"the {plural} are: {', '.join(choices)}" if choices else f"there are no {plural}"


# The base of every table in rigs.toml: frozen, and with a helpful message for an unknown key.
class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            # `inherited` is ours. It comes from `extends` as a tuple, which no TOML value is.
            if key not in cls.model_fields or (key == "inherited" and not isinstance(value, tuple)):
                raise PydanticCustomError("unknown_key", "unknown key; {fix}", {"key": key, "fix": cls._fix_for(key)})
        return data

    @classmethod
    def _fix_for(cls, unknown_key: str) -> str:
        keys = [name for name, field in cls.model_fields.items() if not field.exclude]
        if unknown_key in _MISPLACED_KEYS and "model" in keys:
            return _MISPLACED_KEYS[unknown_key]
        return suggest(unknown_key, keys, "keys here")


def split_arguments(value: object) -> tuple[str, ...]:
    """The words of a list or a string of arguments.

    A string is split as a shell would, except that backslashes stay: they belong to regexes and paths.
    """
    if isinstance(value, list | tuple):
        if any(isinstance(word, bool | dict | list) for word in value):
            raise ValueError("a list of arguments holds only strings and numbers")
        return tuple(map(str, value))
    if not isinstance(value, str):
        raise ValueError("expected a string or a list of strings")
    if stray := re.search(r"(?:^|\s)([\u2013\u2014\u2018\u201c]\S*)", value):
        raise ValueError(f"{stray[1]} starts with a typographic dash or quote; use plain - and '")
    without_continuations = re.sub(r"\\[ \t]*\r?\n", " ", value)
    lexer = shlex.shlex(without_continuations, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    lexer.escape = ""
    lexer.whitespace += "\u00a0"  # a no-break space, as pasted from a web page
    try:
        return tuple(lexer)
    except ValueError:
        raise ValueError("a quote is never closed; close it, or give the arguments as a list") from None


def _number_as_text(value: object) -> object:
    """A number as a string, so that `gpu = 0` works. Any other value is left for validation."""
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _as_texts(value: object) -> object:
    """One value, or a list of them, as a tuple."""
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(_number_as_text(each) for each in values)


def _valid_regex(pattern: str) -> str:
    try:
        if re.compile(pattern).search(""):
            raise ValueError("this pattern matches every line; make it name some text")
    except (re.error, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


def _valid_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(f"{name!r} cannot be a name; use letters, digits, '_', '.', '+' and '-'")
    return name


def _valid_variable(name: str) -> str:
    if not re.fullmatch(r"[^=\s\0]+", name):
        raise ValueError(f"{name!r} cannot be the name of an environment variable")
    return name


def _accepts(*types: str) -> WithJsonSchema:
    """Tell the JSON Schema which types of value may be written."""
    return WithJsonSchema({"type": list(types)})


_WITH_UNIT = {"type": "string", "pattern": r"[0-9]\s*[A-Za-z]+\s*$|^0$"}

Size = Annotated[int, BeforeValidator(parse_size), WithJsonSchema({"anyOf": [_WITH_UNIT, {"const": 0}]})]
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), WithJsonSchema(_WITH_UNIT)]
Bandwidth = Annotated[float, Field(gt=0), BeforeValidator(parse_bandwidth), _accepts("string")]
Limit = Annotated[float, BeforeValidator(parse_limit), _accepts("string", "number")]
Arguments = Annotated[tuple[str, ...], BeforeValidator(split_arguments), _accepts("string", "array")]
Text = Annotated[str, BeforeValidator(_number_as_text), _accepts("string", "number")]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts), _accepts("string", "number", "array")]
Regex = Annotated[str, AfterValidator(_valid_regex)]
Name = Annotated[str, AfterValidator(_valid_name)]
Count = Annotated[int, Field(gt=0, strict=True)]
Environment = dict[Annotated[str, AfterValidator(_valid_variable)], Text]
