"""The smallest request of each route that generates text, and tools in the form that each takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff.cases import Case, Request, View, case

COMPLETION = "/completion"
TEXT = "/v1/completions"
INFILL = "/infill"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
CHATS = (CHAT, RESPONSES, MESSAGES)
GENERATING = (COMPLETION, TEXT, INFILL, *CHATS)

BABBLE = " ba ki mo"
"""A prompt without a cue."""
SAMPLED = "sampled text"
"""The trait of the cases whose text comes from the random number generator."""
PLAIN = "a plain reply"
LAST_SLOT = Request("/slots", view=View.LAST_SLOT)
"""It shows the prompt and the settings that the request before it became."""

_LIMITS = {COMPLETION: "n_predict", INFILL: "n_predict", RESPONSES: "max_output_tokens"}


def user(content: object) -> Json:
    return {"role": "user", "content": content}


def assistant(content: object, **more: Any) -> Json:
    return {"role": "assistant", "content": content, **more}


def body_for(route: str, prompt: str, limit: int | None = 10) -> Json:
    """The body that asks a route for at most `limit` tokens after a prompt."""
    body: Json = {"prompt": prompt}
    if route == INFILL:
        body = {"input_prefix": prompt, "input_suffix": " zu"}
    elif route == RESPONSES:
        body = {"input": prompt}
    elif route in CHATS:
        body = {"messages": [user(prompt)]}
    if limit is not None:
        body[_LIMITS.get(route, "max_tokens")] = limit
    return body


def ask(route: str, prompt: str, limit: int | None = 10, /, **fields: Any) -> Request:
    """A request to a route that generates, with further fields."""
    return Request(route, body_for(route, prompt, limit) | fields)


def both_ways(topic: str, detail: str, route: str, body: Mapping[str, Any], traits: tuple[str, ...] = ()) -> list[Case]:
    """A case with this body, and one with the same as a stream."""
    streamed = {**body, "stream": True}
    return [case(topic, detail, Request(route, each), traits=traits) for each in (dict(body), streamed)]


def erasures(slots: int) -> list[Request]:
    """The requests that empty all slots."""
    return [Request(f"/slots/{slot}?action=erase", {}, view=View.STATUS) for slot in range(slots)]


def tool(name: str, parameters: Json | None, **more: Any) -> Json:
    """A tool in the form of chat completions."""
    function = {"name": name, **more}
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def tools_for(route: str, tools: Sequence[Json]) -> list[Json]:
    """Tools in the form of chat completions, rewritten for a route."""
    if route == RESPONSES:
        return [{"type": "function", **each["function"]} for each in tools]
    if route != MESSAGES:
        return list(tools)
    rewritten = []
    for each in tools:
        function = dict(each["function"])
        if "parameters" in function:
            function["input_schema"] = function.pop("parameters")
        rewritten.append(function)
    return rewritten


def required_choice(route: str) -> object:
    """The `tool_choice` that demands a call."""
    return {"type": "any"} if route == MESSAGES else "required"
