"""Anthropic's messages and OpenAI's responses give the answer that a chat completion gives."""

from __future__ import annotations

from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNTING_CHAT, MODEL, STREAM_MODES, Answer, ask
from pytest_rig.checks.api.expect import Checker, api_check, require, require_of_model
from pytest_rig.checks.api.sending import expecting_an_answer, post
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.runtime.server import Server

_GREEDY = {"temperature": 0}


def _require_endpoint(server: Server, path: str, valid_body: Json) -> None:
    """Skips the test if the build does not have this endpoint."""
    server.require_text()
    if post(server, path, valid_body).status == 404:
        raise NotApplicable(f"the build does not serve {path}")


def _reference_chat(server: Server) -> tuple[Answer, int]:
    """A chat's answer for the other endpoints to match, and the `max_tokens` that ends it.

    It comes from a warm cache, because those endpoints cannot be asked to leave the cache out.
    """
    made = ask(server, max_tokens=9, cache_prompt=None).usage.get("completion_tokens", 0)
    limit = max(1, made - 1)
    first = ask(server, max_tokens=limit, cache_prompt=None)
    again = ask(server, max_tokens=limit, cache_prompt=None)
    require_of_model(first.said, "silent-model", "the model says nothing, so there is nothing to compare")
    require(first.said == again.said, "not-repeatable", "the server does not repeat a greedy answer", None)
    return first, limit


@api_check
def anthropic_messages(server: Server, check: Checker) -> None:
    """/v1/messages gives a chat completion's text and counts, streamed or not."""
    _require_endpoint(server, "/v1/messages", {"messages": COUNTING_CHAT, "max_tokens": 1})
    chat, limit = _reference_chat(server)
    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            with expecting_an_answer(server):
                message = _anthropic_message(server, limit, stream=stream)
                texts = [getattr(block, "thinking", None) or getattr(block, "text", "") for block in message.content]
                prompt_tokens = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
            check.expect_text("text", "".join(texts), chat.said)
            check.expect_word("stop_reason", message.stop_reason, "max_tokens")
            check.expect_count("usage.input_tokens", prompt_tokens, chat.prompt_tokens)
            check.expect_count("usage.output_tokens", message.usage.output_tokens, limit)


def _anthropic_message(server: Server, limit: int, *, stream: bool) -> Any:
    """The whole message, as Anthropic's own client puts it together."""
    from anthropic import Anthropic

    from pytest_rig.runtime.clients import client_options

    messages: Any = Anthropic(**client_options(server.deployment, server.test)).messages
    request = {"model": MODEL, "messages": COUNTING_CHAT, "max_tokens": limit, "extra_body": _GREEDY}
    if not stream:
        return messages.create(**request)
    with messages.stream(**request) as events:
        return events.get_final_message()


@api_check
def openai_responses(server: Server, check: Checker) -> None:
    """/v1/responses gives a chat completion's text and counts, streamed or not."""
    _require_endpoint(server, "/v1/responses", {"input": COUNTING_CHAT, "max_output_tokens": 1})
    chat, limit = _reference_chat(server)
    create: Any = server.openai.responses.create
    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            with expecting_an_answer(server):
                reply = create(
                    model=MODEL, input=COUNTING_CHAT, max_output_tokens=limit, stream=stream, extra_body=_GREEDY
                )
                events = list(reply) if stream else []
                response = events[-1].response if stream else reply
                text = "".join(part.text for item in response.output for part in item.content or ())
                deltas = "".join(event.delta for event in events if event.type.endswith("text.delta"))
            check.expect_text("text", text, chat.said)
            if stream:
                check.expect_text("text of the deltas", deltas, text)
            check.expect_count("usage.input_tokens", getattr(response.usage, "input_tokens", None), chat.prompt_tokens)
            check.expect_count("usage.output_tokens", getattr(response.usage, "output_tokens", None), limit)
