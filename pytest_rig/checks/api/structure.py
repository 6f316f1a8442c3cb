"""Replies that must have a form: JSON schemas, grammars and tool calls. Even random weights must keep to them."""

from __future__ import annotations

import json
import re

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import NO_THINKING, Answer, ask, how
from pytest_rig.checks.api.expect import Broken, api_check, expect, expect_equal, post_json
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Server

_ORDER: Json = {
    "type": "object",
    "properties": {
        "size": {"description": "Cup", "type": "string", "enum": ["small", "gro\u00df"]},
        "count": {"description": "Cups", "type": "integer", "minimum": 3, "maximum": 12},
        "extras": {"description": "Milk", "type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["size", "count", "extras"],
    "additionalProperties": False,
}
"""Bounded, so that it ends whatever the model likes."""
_TOOL = "order_tea"
TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "Orders tea.", "parameters": _ORDER}}]
_ASK = [{"role": "user", "content": "Order four small teas, with no extras."}]
_FUNCTION = {"name": _TOOL, "arguments": json.dumps({"size": "small", "count": 4, "extras": [False]})}
_CALL = {"content": None, "tool_calls": [{"id": "abcdefgh1", "type": "function", "function": _FUNCTION}]}
_ENOUGH: Json = {"max_tokens": 320, "temperature": 0.9, "thinking_budget_tokens": 16, **NO_THINKING}


def _with_result(turn: Json) -> list[Json]:
    result = {"role": "tool", "tool_call_id": "abcdefgh1", "name": _TOOL, "content": "The order is number 7461."}
    return [*_ASK, {"role": "assistant", **turn}, result]


def misfit(text: str, schema: Json) -> str | None:
    """Why the text is not JSON of this schema."""
    import jsonschema
    import referencing

    try:
        validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())  # which fetches nothing
        return next((error.message for error in validator.iter_errors(json.loads(text))), None)
    except ValueError as error:
        return f"it is no JSON: {error}"


def _thought_too_long(answer: Answer) -> bool:
    return answer.finish == "length" and len(answer.reasoning) > len(answer.content)


@api_check
def structured_output(server: Server, result: Result) -> None:
    formats = {
        "json_schema": {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": _ORDER}},
        "json_object": {"type": "json_object", "schema": _ORDER},
    }
    rng = server.test.random("structure")
    for name, form in formats.items():
        checked = 0
        for stream in (False, True, False):
            answer = ask(server, _ASK, stream=stream, response_format=form, seed=rng.randrange(2**31), **_ENOUGH)
            if not _thought_too_long(answer):
                problem, checked = misfit(answer.content, _ORDER), checked + 1
                expect(not problem, f"the {how(stream)} reply does not fit its {name}: {problem}")
        expect(checked, "the model never stopped thinking", None)
    grammar = 'root ::= ("yes" | "no") " " [0-9] [0-9] "!"'
    answer = ask(server, _ASK, grammar=grammar, seed=rng.randrange(2**31), **_ENOUGH)
    expect(re.fullmatch(r"(yes|no) \d\d!", answer.said.strip()), f"{answer.said[:80]!r} does not fit its grammar")


def require_jinja(server: Server) -> None:
    """Without it a server takes no tools. That is no fault if the owner runs every variant so."""
    server.require_text()
    if not server.attached:
        option = server.abilities.options.get("--jinja")
        off = [False] if option and option.default == "enabled" else [False, None]
        if server.launch.in_every_variant(lambda flags: flags.switch("--jinja") in off):
            raise NotApplicable("the launch runs without --jinja, and so without tools")


def takes_tools(server: Server) -> bool:
    """Whether they reach the prompt. A template may leave them out; a server may not refuse them."""
    require_jinja(server)
    if _TOOL in post_json(server, "/apply-template", {"messages": _ASK, "tools": TOOLS})["prompt"]:
        return True
    caps = server.call("/props").get("chat_template_caps", {})
    expect(not caps.get("supports_tools"), "the chat template takes tools, and they did not reach the prompt")
    return False


def tools_if_any(server: Server) -> list[Json] | None:
    try:
        return TOOLS if takes_tools(server) else None
    except NotApplicable:
        return None


@api_check
def tool_requests(server: Server, result: Result) -> None:
    """Tools reach the prompt, and so do a call and its result."""
    require_jinja(server)
    ask(server, _ASK, max_tokens=1, tools=TOOLS)
    if not takes_tools(server):
        raise NotApplicable("the chat template leaves tools out")
    messages = _with_result(_CALL)
    prompt = post_json(server, "/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
    expect(_TOOL in prompt and "7461" in prompt, "a tool's name or its result did not reach the prompt")
    length = len(server.tokenize(prompt, first=True))
    expect_equal(
        "with a tool's result, prompt_tokens",
        ask(server, messages, max_tokens=1, tools=TOOLS).usage["prompt_tokens"],
        length,
    )


@api_check
def required_tool_call(server: Server, result: Result) -> None:
    """`tool_choice = "required"` gives a call that fits its schema."""
    if not takes_tools(server):
        raise NotApplicable("the chat template leaves tools out")
    options: Json = _ENOUGH | {
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    # A template may let a model talk before its call. One that never stops is nudged towards the call's first token.
    if not ask(server, _ASK, stream=False, **options).calls:
        prompt, whole = (
            server.apply_template(each, tools=TOOLS, **NO_THINKING) for each in (_ASK, _with_result(_CALL))
        )
        opening = server.tokenize(whole[shared_start(prompt, whole) :])[:1]
        ending = server.tokenize(server.call("/props").get("eos_token", ""))[:1]
        options["logit_bias"] = [*([token, 100] for token in opening), *([token, 200] for token in ending)]
    for stream in (False, True):
        answer = ask(server, _ASK, stream=stream, **options)
        if answer.finish == "length" and not answer.calls:
            raise NotApplicable("the model talks before its call, and never comes to it")
        expect([call.name for call in answer.calls] == [_TOOL], f"a call was required, and {len(answer.calls)} came")
        if problem := misfit(answer.calls[0].arguments, _ORDER):
            raise Broken(f"the {how(stream)} call does not fit its schema: {problem}")
        expect_equal(f"the {how(stream)} finish_reason", answer.finish, "tool_calls")
