"""Replies of every kind on every route: plain and awkward text, reasoning and calls, whole and cut short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.transcripts import Transcript
from pytest_rig.checks.diff.cases import Case, Request, case
from pytest_rig.checks.diff.requests import apis
from pytest_rig.checks.diff.requests.apis import CHAT, COMPLETION, MESSAGES, RESPONSES, TEXT, both_ways
from pytest_rig.checks.diff.speech import END, OTHER_END, cue

_WHOLE = 200
"""More tokens than any script has."""
_USAGE = {"stream_options": {"include_usage": True}}
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_AS_PERSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": _PERSON}}}


def _recite(
    topic: str, detail: str, route: str, script: str, limit: int | None = _WHOLE, /, **fields: Any
) -> list[Case]:
    return both_ways(topic, detail, route, apis.body_for(route, cue(script), limit) | fields)


def endings() -> Iterator[Case]:
    """A plain reply on each route, ended in each way."""
    for route in apis.GENERATING:
        stop = "stop_sequences" if route == MESSAGES else "stop"
        yield from _recite(apis.PLAIN, "", route, "story", None)
        yield from _recite("a reply at its limit", "", route, "story", 5, **_USAGE)
        yield from _recite("stop", "across tokens", route, "story", **_USAGE, **{stop: ["ld light"]})
        yield from _recite("stop", "begun when the limit comes", route, "story", 3, **{stop: ["lighthouses"]})
    endings = [[END, 900], [OTHER_END, 800]]
    for route in (COMPLETION, TEXT, CHAT):
        probabilities: Json = {"logprobs": True, "top_logprobs": 2} if route == CHAT else {"n_probs": 2}
        yield from _recite("logprobs", "at a stop string", route, "story", stop=[" Ada"], **probabilities)
        yield from _recite("logprobs", "of split characters", route, "split", **probabilities)
        yield from _recite("n", "with usage", route, "story", n=2, **_USAGE)
        yield from _recite("n", "with a stop string", route, "story", n=2, stop=["Ada"], **probabilities)
        yield from _recite("n", "with a grammar", route, "story", n=2, grammar='root ::= "The old" " mill"')
        yield from _recite("ignore_eos", "with a bias", route, "story", 24, ignore_eos=True, logit_bias=endings)
        yield from _recite("max_tokens", "beside n_predict", route, "story", None, n_predict=2, max_tokens=5)
        yield from _recite("max_tokens", "twice", route, "story", None, max_completion_tokens=2, max_tokens=5)
    for route in (COMPLETION, CHAT):
        yield from both_ways("a long reply", "", route, apis.body_for(route, apis.BABBLE, 300) | {"temperature": 0})


def texts() -> Iterator[Case]:
    """Texts that are hard to pass on unchanged."""
    for route in (COMPLETION, TEXT, *apis.CHATS):
        yield from _recite("split characters", "", route, "split")
        yield from _recite("split characters", "cut by the limit", route, "split", 7)
        yield from _recite("invalid UTF-8 from the model", "", route, "broken")
        yield from _recite("white space", "", route, "spaces")
        yield from _recite("control tokens", "", route, "control")
        yield from _recite("a thought in tags", "", route, "thought")
        yield from _recite("a thought in tags", "cut by the limit", route, "thought", 4)
        yield from both_ways("an empty reply", "", route, apis.body_for(route, " zu") | {"logit_bias": [[END, 99]]})
    for route in (COMPLETION, CHAT):
        yield from _recite("stop", "in a split character", route, "split", stop=["\u6f22"])
        yield from _recite("stop", "a control token", route, "control", stop=["<|mark|>"])
        yield from _recite("stop", "in a thought", route, "thought", stop=["two"])
    for script in ("json", "fenced", "thought"):
        yield from _recite("response_format", f"with a reply of {script}", CHAT, script, 30, **_AS_PERSON)
        yield from _recite("response_format", script, CHAT, script, 30, response_format={"type": "json_object"})


def _as(route: str, options: Json) -> Json:
    """The options of a chat completion, rewritten for a route."""
    if "tools" not in options:
        return dict(options)
    return options | {"tools": apis.tools_for(route, options["tools"])}


def _written(message: Transcript, route: str, detail: str, limit: int = _WHOLE, /, **fields: Any) -> list[Case]:
    """The cases in which the model writes a message. A field that is given is their topic."""
    body = apis.body_for(route, cue(message.name), limit) | _as(route, message.options | fields)
    kinds = []
    if message.calls:
        kinds.append("tool calls")
    if message.reasoning:
        kinds.append("reasoning")
    topic = next(iter(fields), message.name)
    return both_ways(topic, detail, route, body, (*kinds, *(f"{kind} on {route}" for kind in kinds)))


def messages(transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """Reasoning and calls in the template's own syntax, on all three chat APIs."""
    for message in transcripts:
        for route in apis.CHATS:
            yield from _written(message, route, "")


def call_options(transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """Calls under the options that concern them, and cut short."""
    by_name = {message.name: message for message in transcripts}
    if call := by_name.get("a call"):
        yield from _choices(call)
        yield from _written(call, CHAT, "with a call", logprobs=True, top_logprobs=1)
        yield from _written(call, CHAT, "with a call", n=2)
        yield from _written(call, CHAT, "with a call", **_USAGE)
        yield from _written(call, CHAT, "with a call", 40, **_AS_PERSON)
        yield from _written(call, CHAT, "with a call", grammar='root ::= "no"')
        yield from _written(call, CHAT, "within a call", stop=["42"])
        yield from _written(call, CHAT, "without the one that is called", 40, tools=call.options["tools"][:1])
        yield from _written(call, CHAT, "none", tools=[])
    if strings := by_name.get("a call with strings"):
        for route, limit in ((CHAT, 3), (CHAT, 12), (CHAT, 20), (RESPONSES, 20), (MESSAGES, 20)):
            yield from _written(strings, route, f"cut after {limit} tokens", limit)
    if two := by_name.get("two calls"):
        for route, value in ((CHAT, False), (CHAT, None), (RESPONSES, False)):
            yield _written(two, route, f"set to {value}", parallel_tool_calls=value)[0]
        alone = {"type": "auto", "disable_parallel_tool_use": True}
        yield _written(two, MESSAGES, "without parallel calls", tool_choice=alone)[0]


def reasoning_options(transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """Reasoning under the options that concern it, and cut short."""
    for message in transcripts:
        if message.name in ("reasoning", "reasoning and a call"):
            yield from _reasoning_options(message)


def under_speculation(transcripts: Sequence[Transcript]) -> Iterator[Case]:
    """A draft may run past a stop string, a limit, the end or a grammar. A model that repeats itself gets drafts."""
    options: dict[str, Json] = {
        "the end": {},
        "max_tokens": {"max_tokens": 7},
        "stop": {"stop": ["lamp"]},
        "grammar": {"grammar": 'root ::= "The old lighthouse" " cat"'},
        "n_probs": {"n_probs": 1},
        "n": {"n": 2},
        "ignore_eos": {"ignore_eos": True, "max_tokens": 90},
    }
    for name, fields in options.items():
        yield from _recite(f"{name} under speculation", "", TEXT, "story", **fields, **_USAGE)
    penalised: Json = {"repeat_penalty": 1.1, "temperature": 0.3, "seed": 2}
    greedy: Json = {"temperature": 0}
    for name, fields in {"greedy text": greedy, "sampling": penalised}.items():
        request = apis.ask(COMPLETION, apis.BABBLE, 80, **fields)
        yield case(f"{name} under speculation", "", request, request, traits=(apis.SAMPLED,))
    yield from _recite("a chat under speculation", "", CHAT, "split")
    for message in transcripts[:2]:
        yield from _written(message, CHAT, "under speculation")


def _choices(call: Transcript) -> Iterator[Case]:
    choices: dict[str, list[object]] = {
        CHAT: ["none", "auto", "required", {"type": "function", "function": {"name": "write_file"}}, None, "other"],
        RESPONSES: ["none", "required", {"type": "function", "name": "write_file"}],
        MESSAGES: [{"type": "none"}, {"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "write_file"}],
    }
    for route, values in choices.items():
        for value in values:
            yield _written(call, route, f"set to {value}", 60, tool_choice=value)[0]
            if "none" in str(value) or value in (None, "other"):
                continue
            # A model that would rather talk shows whether a call is enforced.
            body = apis.body_for(route, cue("story"), 24) | _as(route, call.options) | {"tool_choice": value}
            yield case("tool_choice", f"set to {value}, where the model prefers text", Request(route, body))
        talk = apis.body_for(route, cue("story"), 24) | _as(route, call.options)
        yield from both_ways("tools", "that are not called", route, talk)


def _reasoning_options(message: Transcript) -> Iterator[Case]:
    for form in ("none", "deepseek", "deepseek-legacy"):
        yield from _written(message, CHAT, f"set to {form}, with {message.name}", reasoning_format=form)
    for budget in (0, 4):
        yield from _written(message, CHAT, f"set to {budget}, with {message.name}", thinking_budget_tokens=budget)
    if message.calls:
        yield from _written(message, CHAT, "required, with reasoning", tool_choice="required")
        return
    yield from _written(message, CHAT, "with reasoning", reasoning_budget_message=" Enough.", reasoning_budget_tokens=3)
    yield from _written(message, CHAT, "without thinking", chat_template_kwargs={"enable_thinking": False})
    yield from _written(message, CHAT, "with reasoning", 40, **_AS_PERSON)
    yield from _written(message, CHAT, "with reasoning", logprobs=True, top_logprobs=1)
    yield from _written(message, MESSAGES, "with reasoning", thinking={"type": "enabled", "budget_tokens": 4})
    for route in apis.CHATS:
        yield from _written(message, route, "cut within the thought", 6)
