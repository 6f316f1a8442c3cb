"""Schemas and grammars, from small to large.

Each is written twice: by a model that closes every string, list and number as soon as it may, and by one that goes on
as long as it may. That finds both bounds. A reply also lists the tokens that were allowed at each step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.transcripts import Transcript
from pytest_rig.checks.diff.cases import Case, Validity, case, invalid_case
from pytest_rig.checks.diff.requests import apis
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, RESPONSES
from pytest_rig.checks.diff.speech import END, cue

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_FLAG = {"type": "boolean"}
_DIGIT = {"enum": [1, 2]}
_DEFINITIONS = {"$defs": {"x": _DIGIT, "y": _FLAG}}


def _object(required: Sequence[str] = (), /, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _array(items: Json, **bounds: Any) -> Json:
    return {"type": "array", "items": items, **bounds}


# fmt: off
_SCHEMAS: dict[str, Any] = {
    "any object": {},
    "string": _STRING,
    "number": {"type": "number"},
    "integer": _INTEGER,
    "a list of types": {"type": ["boolean", "null", "integer"]},
    "enum": {"enum": ["red", 'q"\\', "\u00e9", 7, None, [1]]},
    "a typed enum": _STRING | {"enum": ["red", "rose", "a.b"]},
    "const": {"const": {"a": [1, "x\n"]}},
    "minLength and maxLength": _STRING | {"minLength": 2, "maxLength": 4},
    "minLength": _STRING | {"minLength": 3},
    "a maxLength of zero": _STRING | {"maxLength": 0},
    "minimum and maximum": _INTEGER | {"minimum": 13, "maximum": 257},
    "exclusive bounds": _INTEGER | {"exclusiveMinimum": 2, "exclusiveMaximum": 7},
    "negative bounds": _INTEGER | {"minimum": -42, "maximum": -3},
    "minimum": _INTEGER | {"minimum": 0},
    "maximum": _INTEGER | {"maximum": 5},
    "minItems and maxItems": _array(_DIGIT, minItems=2, maxItems=4),
    "minItems": _array(_DIGIT, minItems=1),
    "maxItems": _array(_DIGIT, maxItems=1),
    "an array without items": {"type": "array"},
    "prefixItems": {"type": "array", "prefixItems": [_DIGIT, _FLAG]},
    "required": _object(["z", "a"], z=_DIGIT, a=_DIGIT),
    "optional properties": _object(["b"], a=_DIGIT, b=_DIGIT, c=_DIGIT),
    "only optional properties": _object(a=_DIGIT, b=_DIGIT),
    "additionalProperties of true": _object(["a"], a=_DIGIT) | {"additionalProperties": True},
    "additionalProperties of false": _object(["a"], a=_DIGIT) | {"additionalProperties": False},
    "additionalProperties with a type": {"type": "object", "additionalProperties": _FLAG},
    "odd property names": _object(["a b", "a-b", 'q"', "root"], **dict.fromkeys(["a b", "a-b", 'q"', "root"], _DIGIT)),
    "nesting": _object(["a"], a=_array(_object(["a"], a=_array(_DIGIT, maxItems=1)), minItems=1, maxItems=1)),
    "anyOf": {"anyOf": [_DIGIT, {"type": "null"}, _array(_DIGIT)]},
    "oneOf": {"oneOf": [_object(["a"], a=_DIGIT), _FLAG]},
    "allOf": {"allOf": [_object(["a"], a=_DIGIT), _object(["b"], b=_DIGIT)]},
    "$defs": _object(["a", "b"], a={"$ref": "#/$defs/x"}, b={"$ref": "#/$defs/y"}) | _DEFINITIONS,
    "a recursive $ref": {"$ref": "#/definitions/n", "definitions": {"n": _object(n={"$ref": "#/definitions/n"})}},
    "pattern": _STRING | {"pattern": "^[a-c]{2,3}-(x|yz)?[0-9]+$"},
    "a pattern with classes": _STRING | {"pattern": r"^\d{2}\.\w\s?[^a-z](?:ab)*$"},
    "a pattern without anchors": _STRING | {"pattern": "ab+"},
    **{f"format {name}": _STRING | {"format": name} for name in ("date", "time", "date-time", "uuid", "email")},
    "annotations": _object(["a"], a={"description": "Any.", "default": 1}) | {"title": "T", "$schema": "x"},
}
_LARGE_SCHEMAS: dict[str, Json] = {
    "a large maxLength": _STRING | {"maxLength": 1500},
    "a very large maxLength": _STRING | {"maxLength": 100_000},
    "a large maxItems": _array(_DIGIT, maxItems=500),
    "a large enum": {"enum": [f"v{number}" for number in range(300)]},
    "many properties": _object(["p0"], **{f"p{number}": _DIGIT for number in range(60)}),
    "large bounds": _INTEGER | {"minimum": 3_000_000_000, "maximum": 9_000_000_000_000},
    "deep nesting": _array(_array(_array(_array(_array(_array(_array(_array(_array(_array(_DIGIT)))))))))),
}
_INVALID_SCHEMAS: dict[str, Any] = {
    "an unknown type": {"type": "smell"},
    "a missing $ref": {"$ref": "#/$defs/none"},
    "a broken pattern": _STRING | {"pattern": "^(a$"},
    "a text": "object",
}
_GRAMMARS = {
    "repetition": 'root ::= "a"{2} "b"{1,3} "c"{0,2} "9"{2,}',
    "operators": 'root ::= "a"? ("b" | "9")+ "c"* "."',
    "classes": 'root ::= [a-c] [^a-z0-8] [-+] [\\]x] . "!"',
    "escapes": 'root ::= "\\x41\\u00e9\\n\\t\\"\\\\" [\\u6f22-\\u6f23] "\U0001f9ab"',
    "rules and comments": '# a list\nroot ::= item ("," item)? # two\nitem ::= (\n  "0" |\n  "[" item "]"\n)\n',
    "an empty choice": 'root ::= "9" rest\nrest ::= | "9" rest',
    "tokens": "root ::= <[256]> !<[57]> <b>",
}
_INVALID_GRAMMARS = {
    "no root": 'item ::= "a"',
    "an unknown rule": "root ::= item",
    "left recursion": 'root ::= root "a" | "a"',
    "an open string": 'root ::= "a',
    "too many repetitions": 'root ::= "a"{5000}',
}
# fmt: on


def _preferring(*tokens: int) -> Json:
    """The options of a model that likes these tokens in this order, and shows which the grammar has allowed."""
    biases = [[token, 10 + 3 * place] for place, token in enumerate(reversed(tokens))]
    # The server applies a grammar to all tokens only if its first pick breaks it. No grammar takes a zero byte.
    biases.append([0, 150])
    return {"logit_bias": biases, "samplers": ["top_k"], "top_k": 1, "n_probs": 0}


def _listing(*tokens: int) -> Json:
    return _preferring(*tokens) | {"top_k": 12, "n_probs": 12, "post_sampling_probs": True}


_SHORT = (END, *b'"}],:-0123456789{[a')
_LONG = (*b',{[9876543210:a"-.}]', END)
_PREFERENCES = {"a short text": _SHORT, "a long text": _LONG}


def on_completions() -> Iterator[Case]:
    """Every keyword of a schema, and every construct of a grammar."""
    for length, tokens in _PREFERENCES.items():
        for name, schema in _SCHEMAS.items():
            request = apis.ask(COMPLETION, "Go", 26, json_schema=schema, **_listing(*tokens))
            yield case(f"schema with {name}", length, request, traits=("json_schema", "grammars", apis.SAMPLED))
        for name, grammar in _GRAMMARS.items():
            request = apis.ask(COMPLETION, "Go", 16, grammar=grammar, **_listing(*tokens))
            yield case(f"grammar with {name}", length, request, traits=("grammar", "grammars", apis.SAMPLED))
    for name, schema in _LARGE_SCHEMAS.items():
        request = apis.ask(COMPLETION, "Go", 12, json_schema=schema, **_listing(*_LONG))
        yield case(f"schema with {name}", "", request, traits=("json_schema", "grammars", apis.SAMPLED))
    for route in (COMPLETION, CHAT):
        for name, schema in _INVALID_SCHEMAS.items():
            yield invalid_case("json_schema", name, apis.ask(route, cue("json"), 3, json_schema=schema))
        for name, grammar in _INVALID_GRAMMARS.items():
            yield invalid_case("grammar", name, apis.ask(route, cue("json"), 3, grammar=grammar))
        both = apis.ask(route, cue("json"), 3, json_schema=_FLAG, grammar='root ::= "a"')
        yield case("grammar", "beside a schema", both, validity=Validity.DOUBTFUL)


def on_chats(transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """Schemas as a chat's format and as a tool's parameters, which go through the template's own grammar."""
    some = ("required", "optional properties", "$defs", "minItems and maxItems", "enum", "pattern", "anyOf")
    schemas = {name: _SCHEMAS[name] for name in some} | _LARGE_SCHEMAS
    for name, schema in schemas.items():
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        route = RESPONSES if name == "enum" else CHAT
        request = apis.ask(route, "Go", 32, response_format=form, **_preferring(*_SHORT))
        yield case(f"schema with {name}", "as a format", request, traits=("response_format", "grammars"))

    call = next((message for message in transcripts if message.name == "a call"), None)
    if not call:
        return
    # The model wants to write a count of 42 and a ratio of -0.5, whatever the tool takes.
    ratio = {"type": "number"}
    parameters = {name: _object(["count", "ratio"], count=schema, ratio=ratio) for name, schema in schemas.items()}
    for name in ("many properties", "deep nesting", "large bounds", "required", "a large maxItems"):
        del parameters[name]
    parameters["$defs"] = _object(["count"], count={"$ref": "#/$defs/x"}, ratio=ratio) | _DEFINITIONS
    parameters["a string"] = _object(["count"], count=_STRING, ratio=_STRING)
    parameters["a nullable integer"] = _object(count={"type": ["integer", "null"]}, ratio=ratio)
    parameters["another order"] = _object(["ratio", "count"], ratio=ratio, count=_INTEGER)
    parameters["a further parameter"] = _object(["count", "ratio", "on"], count=_INTEGER, ratio=ratio, on=_FLAG)
    parameters["no parameters"] = _object()
    for name, schema in parameters.items():
        routes = apis.CHATS if name in ("$defs", "no parameters", "a large maxLength") else (CHAT,)
        for route in routes:
            fields = call.options | {"tools": apis.tools_for(route, [apis.tool("set_count", schema)])}
            request = apis.ask(route, cue(call.name), 32, temperature=0, **fields)
            yield case(f"schema with {name}", "in a tool", request, traits=("tools", "tool calls", "grammars"))

    many = [apis.tool(f"t{number}", _object(a=_STRING)) for number in range(32)]
    many.append(apis.tool("set_count", _object(["count"], count=_INTEGER, ratio=ratio)))
    for route in apis.CHATS:
        fields = call.options | {"tools": apis.tools_for(route, many), "tool_choice": apis.required_choice(route)}
        yield case("many tools", "", apis.ask(route, cue(call.name), 40, **fields), traits=("tools", "tool calls"))
