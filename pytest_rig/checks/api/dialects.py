"""Anthropic's messages and OpenAI's responses give the answer that a chat completion gives."""

from __future__ import annotations

from typing import Any

from pytest_rig.checks.api.answers import COUNT, MODEL, Answer, ask, how
from pytest_rig.checks.api.expect import answered, api_check, expect, expect_equal, post
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Server

_GREEDY = {"temperature": 0}


def _warm_chat(server: Server, path: str) -> tuple[Answer, int]:
    """With the limit that cuts it short. Warm, since these endpoints cannot be asked for a cold one."""
    server.require_text()
    if post(server, path, {}).status == 404:
        raise NotApplicable(f"the build does not serve {path}")
    limit = max(1, ask(server, max_tokens=9, cache_prompt=None).usage["completion_tokens"] - 1)
    first, again = (ask(server, max_tokens=limit, cache_prompt=None) for _ in range(2))
    expect(first.said and first.said == again.said, "the server does not repeat a greedy answer", None)
    return first, limit


@api_check
def anthropic_messages(server: Server, result: Result) -> None:
    chat, limit = _warm_chat(server, "/v1/messages")
    from anthropic import Anthropic

    from pytest_rig.runtime.clients import client_options

    messages: Any = Anthropic(**client_options(server.deployment, server.test)).messages
    asked = {"model": MODEL, "messages": COUNT, "max_tokens": limit, "extra_body": _GREEDY}
    for stream in (False, True):
        with answered(server):
            if stream:
                with messages.stream(**asked) as events:
                    message = events.get_final_message()
            else:
                message = messages.create(**asked)
            said = "".join(getattr(block, "thinking", None) or getattr(block, "text", "") for block in message.content)
            read = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
        expect_equal(f"the {how(stream)} text", said, chat.said)
        expect_equal(f"the {how(stream)} stop_reason", message.stop_reason, "max_tokens")
        expect_equal(
            f"the {how(stream)} usage", (read, message.usage.output_tokens), (chat.usage["prompt_tokens"], limit)
        )


@api_check
def openai_responses(server: Server, result: Result) -> None:
    chat, limit = _warm_chat(server, "/v1/responses")
    create: Any = server.openai.responses.create
    for stream in (False, True):
        with answered(server):
            reply = create(model=MODEL, input=COUNT, max_output_tokens=limit, stream=stream, extra_body=_GREEDY)
            events = list(reply) if stream else []
            response = events[-1].response if stream else reply
            said = "".join(part.text for item in response.output for part in item.content or ())
            deltas = "".join(event.delta for event in events if event.type.endswith("text.delta"))
            counts = response.usage.input_tokens, response.usage.output_tokens
        expect_equal(f"the {how(stream)} text", said, chat.said)
        expect_equal("the text of the deltas", deltas if stream else said, said)
        expect_equal(f"the {how(stream)} usage", counts, (chat.usage["prompt_tokens"], limit))
