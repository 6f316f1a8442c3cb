"""The forms of request that can be replayed: how to recognise each, and how to read its reply."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import Answer, ToolCall


@dataclass(frozen=True)
class Form:
    """One of the server's APIs for generating text."""

    path: str
    content_field: str
    """The field that every request of this form has."""
    limit_field: str
    """The field that limits the reply's length."""
    read: Callable[[Sequence[Json]], Answer]
    """Takes a stream's events, or a whole reply as a single one. The answer's usage has OpenAI's chat names."""


def _read_anthropic(events: Sequence[Json]) -> Answer:
    """Reads a reply from /v1/messages."""
    answer = Answer()
    usage: Json = {}
    calls: dict[int, ToolCall] = {}
    for event in events:
        message = event.get("message", event)  # a stream's first event holds an empty message
        usage |= message.get("usage") or {}
        delta = event.get("delta", {})
        answer.finish = message.get("stop_reason") or delta.get("stop_reason") or answer.finish

        # A whole reply has a list of blocks. An event has the start of one block, or a further piece of it.
        blocks = dict(enumerate(message.get("content") or []))
        if "index" in event:
            blocks = {event["index"]: event.get("content_block", delta)}
        for index, block in blocks.items():
            answer.content += block.get("text", "")
            answer.reasoning += block.get("thinking", "")
            if block.get("type") == "tool_use":
                arguments = json.dumps(block["input"]) if block.get("input") else ""
                calls[index] = ToolCall(block.get("id", ""), block["name"], arguments)
            elif "partial_json" in block:
                calls[index].arguments += block["partial_json"]

    for call in calls.values():
        call.arguments = call.arguments or "{}"
    answer.calls = list(calls.values())
    prompt_tokens = (usage.get("input_tokens") or 0) + (usage.get("cache_read_input_tokens") or 0)
    answer.usage = {"prompt_tokens": prompt_tokens, "completion_tokens": usage.get("output_tokens")}
    return answer


def _read_response(events: Sequence[Json]) -> Answer:
    """Reads a reply from /v1/responses. The last event of a stream holds the whole response."""
    response = events[-1].get("response", events[-1])
    usage = response.get("usage") or {}
    answer = Answer(finish=response["status"])
    answer.usage = {"prompt_tokens": usage.get("input_tokens"), "completion_tokens": usage.get("output_tokens")}
    for item in response["output"]:
        text = "".join(part.get("text", "") for part in item.get("content") or [])
        if item["type"] == "function_call":
            answer.calls.append(ToolCall(item.get("call_id", ""), item["name"], item["arguments"]))
        elif item["type"] == "reasoning":
            answer.reasoning += text
        else:
            answer.content += text
    return answer


CHAT = Form("/v1/chat/completions", "messages", "max_tokens", Answer.of)
COMPLETION = Form("/v1/completions", "prompt", "max_tokens", Answer.of)
ANTHROPIC = Form("/v1/messages", "messages", "max_tokens", _read_anthropic)
RESPONSES = Form("/v1/responses", "input", "max_output_tokens", _read_response)
_FORMS = (CHAT, COMPLETION, ANTHROPIC, RESPONSES)
_PATHS = ", ".join(form.path for form in _FORMS)

_FOREIGN_FIELDS = {
    "Ollama": ("options", "keep_alive", "format", "images", "raw", "think", "template"),
    "/infill": ("input_prefix", "input_suffix", "input_extra"),
    "Anthropic's old text completions": ("max_tokens_to_sample",),
    "Amazon Bedrock": ("inferenceConfig", "toolConfig", "max_gen_len"),
    "Gemini": ("contents", "systemInstruction", "system_instruction", "generationConfig"),
    "Cohere or reranking": ("preamble", "chat_history", "documents"),
}
"""Fields that give away another API. The server would ignore them, and so answer without testing the request."""
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "anthropic_version", "context_management", "output_config"}
_ANTHROPIC_BLOCKS = {"tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document"}
_RESPONSES_FIELDS = {"instructions", "max_output_tokens", "tools", "reasoning", "text", "store", "stream"}


def form_of(body: Json, url: object = None) -> Form:
    """The form of a request, by its `url` if the recording has one, or else by its fields.

    Raises ValueError if it is none that can be replayed. The message quotes nothing of the request.
    """
    if url is None:
        return _form_by_fields(body)
    without_host = re.sub(r"^https?://[^/]*", "", str(url))  # `urlsplit` would quote a bad URL in its error
    path = without_host.partition("?")[0].rstrip("/")
    for form in _FORMS:
        if path in (form.path, form.path.removeprefix("/v1")):
            if form.content_field not in body:
                raise ValueError(f"is no request for {form.path}: it has no `{form.content_field}`")
            if form is CHAT and _is_anthropic(body) and not _is_openai_chat(body):
                raise ValueError(f"has Anthropic's form, but its `url` is {form.path}; correct the `url`")
            return form
    raise ValueError(f"has another `url` than those that can be replayed: {_PATHS}")


def _form_by_fields(body: Json) -> Form:
    for api, fields in _FOREIGN_FIELDS.items():
        for name in fields:
            if name in body:
                raise ValueError(_unclear(f"has `{name}`, as a request for {api} does"))

    present = [name for name in ("messages", "prompt", "input") if name in body]
    if not present:
        raise ValueError("is no request: it must have `messages`, `prompt` or `input`, or a `body` that does")
    if len(present) > 1:
        raise ValueError(_unclear(f"has both `{present[0]}` and `{present[1]}`"))

    if "prompt" in body:
        if "system" in body:
            raise ValueError(_unclear("has `prompt` and `system`, as a request for Ollama does"))
        return COMPLETION
    if "input" in body:
        has_messages = bool(_objects_in(body["input"]))
        if has_messages or _RESPONSES_FIELDS & body.keys():
            return RESPONSES
        raise ValueError(_unclear("has only `input`, as a request for embeddings does"))
    if not _is_anthropic(body):
        return CHAT
    if _is_openai_chat(body):
        raise ValueError(_unclear("mixes the forms of Anthropic and OpenAI"))
    return ANTHROPIC


def _unclear(problem: str) -> str:
    return f'{problem}; remove the line, or write it as {{"url": ..., "body": ...}} with one of {_PATHS}'


def _objects_in(value: Any) -> list[Json]:
    """The JSON objects in a list. A value of any other shape has none."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _block_types(body: Json) -> set[str]:
    """The types of all content blocks in a chat's messages."""
    types = set()
    for message in _objects_in(body["messages"]):
        for block in _objects_in(message.get("content")):
            types.add(str(block.get("type")))
    return types


def _is_anthropic(body: Json) -> bool:
    """Whether a chat has something that only /v1/messages reads. One with nothing of the kind is valid for both."""
    thinking = body.get("thinking")
    return bool(
        _ANTHROPIC_FIELDS & body.keys()
        or _ANTHROPIC_BLOCKS & _block_types(body)
        or any("input_schema" in tool for tool in _objects_in(body.get("tools")))
        or (isinstance(thinking, dict) and "budget_tokens" in thinking)
    )


def _is_openai_chat(body: Json) -> bool:
    """Whether a chat has something that only /v1/chat/completions reads."""
    return (
        "response_format" in body
        or "image_url" in _block_types(body)
        or any("function" in tool for tool in _objects_in(body.get("tools")))
        or any("tool_calls" in message for message in _objects_in(body["messages"]))
    )


def tool_schemas(body: Json) -> dict[str, Any]:
    """The schema of each tool's arguments, by the tool's name, for a request of any form."""
    schemas = {}
    for tool in _objects_in(body.get("tools")):
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        schemas[str(function.get("name"))] = function.get("parameters") or function.get("input_schema") or {}
    return schemas
