"""Replies that must have a form: JSON schemas, grammars and tool calls. Even random weights must keep to them."""

from __future__ import annotations

import json
import random
import re

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import NO_THINKING, STREAM_MODES, Answer, ask
from pytest_rig.checks.api.expect import Checker, api_check, require, require_of_model
from pytest_rig.checks.api.sending import post_json
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.runtime.server import Messages, Server

_ORDER_SCHEMA: Json = {
    "type": "object",
    "properties": {
        "size": {"description": "Cup", "type": "string", "enum": ["small", "gro\u00df"]},
        "count": {"description": "Cups", "type": "integer", "minimum": 3, "maximum": 12},
        "extras": {"description": "Milk", "type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["size", "count", "extras"],
    "additionalProperties": False,
}
"""Every value is bounded, so that the reply ends whatever the model prefers."""
_RESPONSE_FORMATS = {
    "json_schema": {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": _ORDER_SCHEMA}},
    "json_object": {"type": "json_object", "schema": _ORDER_SCHEMA},
}
_TOOL = "order_tea"
TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "Orders tea.", "parameters": _ORDER_SCHEMA}}]
_ORDER = [{"role": "user", "content": "Order four small teas, with no extras."}]
_ORDER_NUMBER = "7461"
_CALLED = {"name": _TOOL, "arguments": json.dumps({"size": "small", "count": 4, "extras": [False]})}
_ORDER_WITH_RESULT: Messages = [
    *_ORDER,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "abcdefgh1", "type": "function", "function": _CALLED}],
    },
    {"role": "tool", "tool_call_id": "abcdefgh1", "name": _TOOL, "content": f"The order is number {_ORDER_NUMBER}."},
]
_ROOM_TO_FINISH: Json = {"max_tokens": 320, "temperature": 0.9, "thinking_budget_tokens": 16, **NO_THINKING}


def schema_error(text: str, schema: Json) -> str | None:
    """Why the text is not JSON that fits the schema, or None if it is."""
    import jsonschema
    import referencing

    try:
        value = json.loads(text)
    except ValueError as error:
        return f"it is no JSON: {error}"
    # With an empty registry, a `$ref` to a URL is never fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    for problem in validator.iter_errors(value):
        return str(problem.message)
    return None


def _expect_fitting_json(check: Checker, what: str, text: str) -> None:
    """Expects an order. Text that is no JSON, and JSON that breaks the schema, are two different faults."""
    if problem := schema_error(text, {}):
        check.fail("no-json", f"the {what} does not fit its schema: {problem}", size=1)
    elif problem := schema_error(text, _ORDER_SCHEMA):
        check.fail("schema-broken", f"the {what} does not fit its schema: {problem}", size=1)


def _thought_too_long(answer: Answer) -> bool:
    """Whether the model spent its tokens on reasoning, and so never finished its answer."""
    return answer.finish == "length" and len(answer.reasoning) > len(answer.content)


@api_check
def structured_output(server: Server, check: Checker) -> None:
    """A reply keeps to its `response_format`, and to a grammar."""
    rng = server.test.random("structure")
    for name, response_format in _RESPONSE_FORMATS.items():
        with check.part(name):
            _check_response_format(server, check, response_format, rng)
    with check.part("grammar"):
        grammar = 'root ::= ("yes" | "no") " " [0-9] [0-9] "!"'
        text = ask(server, _ORDER, grammar=grammar, seed=rng.randrange(2**31), **_ROOM_TO_FINISH).said
        check.expect(re.fullmatch(r"(yes|no) \d\d!", text.strip()), "broken", f"{text[:80]!r} does not fit it")


def _check_response_format(server: Server, check: Checker, response_format: Json, rng: random.Random) -> None:
    modes = ("unstreamed", "streamed", "unstreamed")
    unfinished = 0
    for mode in modes:
        options = _ROOM_TO_FINISH | {"response_format": response_format, "seed": rng.randrange(2**31)}
        with check.part(mode):
            answer = ask(server, _ORDER, stream=STREAM_MODES[mode], **options)
            if _thought_too_long(answer):
                unfinished += 1
            else:
                _expect_fitting_json(check, "reply", answer.content)
    require_of_model(unfinished < len(modes), "endless-thinking", "the model never stopped thinking")


def require_jinja(server: Server) -> None:
    """Skips the test if every variant runs without --jinja. Such a server takes no tools, and that is no fault."""
    server.require_text()
    if server.attached:
        return
    option = server.abilities.options.get("--jinja")
    is_on_by_default = option is not None and option.default == "enabled"
    values_for_off = [False] if is_on_by_default else [False, None]
    if server.launch.in_every_variant(lambda flags: flags.switch("--jinja") in values_for_off):
        raise NotApplicable("the launch runs without --jinja, and so without tools")


def _prompt_with_tools(server: Server, messages: Messages) -> str:
    return str(post_json(server, "/apply-template", {"messages": messages, "tools": TOOLS}, "prompt"))


def takes_tools(server: Server) -> bool:
    """Whether tools reach the prompt. A template may leave them out. Raises Broken if the server refuses them."""
    require_jinja(server)
    if _TOOL in _prompt_with_tools(server, _ORDER):
        return True
    template_has_tools = server.call("/props").get("chat_template_caps", {}).get("supports_tools")
    require(not template_has_tools, "tools-dropped", "the chat template takes tools, and they did not reach the prompt")
    return False


def tools_if_any(server: Server) -> list[Json] | None:
    """Tools for a request, or None if the launch or its template takes none."""
    try:
        return TOOLS if takes_tools(server) else None
    except NotApplicable:
        return None


def _require_tools(server: Server) -> None:
    if not takes_tools(server):
        raise NotApplicable("the chat template leaves tools out")


def _require_room(server: Server, prompt: str, generated: int) -> None:
    """Skips the test if a slot is too small for this prompt and that many more tokens."""
    needed = len(server.tokenize(prompt, first=True)) + generated
    if needed >= server.slot_context:
        raise NotApplicable(f"a request with tools needs {needed} tokens, and a slot has {server.slot_context}")


@api_check
def tool_requests(server: Server, check: Checker) -> None:
    """Tools reach the prompt, and so do a call and its result."""
    require_jinja(server)
    has_tools = None  # unknown, if the server refuses to render them
    with check.part("rendering tools"):
        has_tools = takes_tools(server)
        _require_room(server, _prompt_with_tools(server, _ORDER), 1)
    with check.part("a chat with tools"):
        ask(server, _ORDER, max_tokens=1, tools=TOOLS)
    if has_tools is False:
        raise NotApplicable("the chat template leaves tools out")

    prompt = None
    with check.part("rendering a result"):
        prompt = _prompt_with_tools(server, _ORDER_WITH_RESULT)
        check.expect(_TOOL in prompt, "name-dropped", "the tool's name did not reach the prompt")
        check.expect(_ORDER_NUMBER in prompt, "result-dropped", "the tool's result did not reach the prompt")
        _require_room(server, prompt, 1)
    with check.part("a chat with a result"):
        answer = ask(server, _ORDER_WITH_RESULT, max_tokens=1, tools=TOOLS)
        if prompt is not None:
            check.expect_count("usage.prompt_tokens", answer.prompt_tokens, len(server.tokenize(prompt, first=True)))


@api_check
def required_tool_call(server: Server, check: Checker) -> None:
    """`tool_choice = "required"` gives a call that fits its schema."""
    with check.part("rendering tools"):
        _require_tools(server)
        _require_room(server, _prompt_with_tools(server, _ORDER), _ROOM_TO_FINISH["max_tokens"])
    options: Json = _ROOM_TO_FINISH | {
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    # A template may let a model talk before its call. A bias that works against a grammar is not for production.
    with check.part("a first try"):
        if not server.attached and not ask(server, _ORDER, **options).calls:
            options["logit_bias"] = _bias_towards_a_call(server)

    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            answer = ask(server, _ORDER, stream=stream, **options)
            if answer.finish == "length" and not answer.calls:
                raise NotApplicable("the model talks before its call, and never comes to it")
            require(answer.calls, "no-call", "a call was required, and none came")
            check.expect_equal("list of calls", [call.name for call in answer.calls], [_TOOL])
            _expect_fitting_json(check, "call", answer.calls[0].arguments)
            check.expect_word("finish_reason", answer.finish, "tool_calls")


def _bias_towards_a_call(server: Server) -> list[list[int]]:
    """A logit bias for the first token of a call, and a greater one for ending as soon as the grammar allows it."""
    prompt = server.apply_template(_ORDER, tools=TOOLS, **NO_THINKING)
    with_call = server.apply_template(_ORDER_WITH_RESULT, tools=TOOLS, **NO_THINKING)
    call_tokens = server.tokenize(with_call[shared_start(prompt, with_call) :])
    end_tokens = server.tokenize(server.call("/props").get("eos_token", ""))
    bias = []
    if call_tokens:
        bias.append([call_tokens[0], 100])
    if end_tokens:
        bias.append([end_tokens[0], 200])
    return bias
