"""One chat completion through OpenAI's client, read into the same form whether it was streamed or not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.sending import expecting_an_answer
from pytest_rig.runtime.server import Messages, Server

MODEL = "default"
COUNTING_CHAT = [{"role": "user", "content": "Count from one to two hundred, in words."}]
"""A chat whose answer is longer than any limit that the checks set."""
REPEATABLE: Json = {"temperature": 0, "seed": 0, "cache_prompt": False, "max_tokens": 24}
NO_THINKING: Json = {"chat_template_kwargs": {"enable_thinking": False}}
STREAM_MODES = {"unstreamed": False, "streamed": True}
"""The value of `stream`, by the name of the part of a check that uses it."""


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Answer:
    """What a client makes of a reply."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish: str | None = None
    usage: Json = field(default_factory=dict)
    timings: Json = field(default_factory=dict)
    steps: list[Json] = field(default_factory=list)
    """The logprobs of each token, if they were asked for."""

    @property
    def said(self) -> str:
        """All the text, reasoning included."""
        return self.reasoning + self.content

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length by the reply's usage, or 0 if that does not say."""
        return int(self.usage.get("prompt_tokens") or 0)

    @property
    def cached(self) -> int:
        """How many of the prompt's tokens came from the cache. For old builds, which do not say, it is derived."""
        if "cache_n" in self.timings:
            return int(self.timings["cache_n"])
        return self.prompt_tokens - int(self.timings["prompt_n"])

    @classmethod
    def of(cls, chunks: Iterable[Json]) -> Answer:
        """Joins the chunks of a streamed chat or completion. An unstreamed reply is a single chunk."""
        answer = cls()
        calls: dict[int, ToolCall] = {}
        for chunk in chunks:
            answer.usage = chunk.get("usage") or answer.usage
            answer.timings = chunk.get("timings") or answer.timings
            for choice in chunk["choices"]:
                part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                answer.content += part.get("content") or ""
                answer.reasoning += part.get("reasoning_content") or ""
                answer.finish = choice.get("finish_reason") or answer.finish
                answer.steps += (choice.get("logprobs") or {}).get("content") or []
                for position, piece in enumerate(part.get("tool_calls") or []):
                    # A stream sends a call in pieces, each with the index of the call that it belongs to.
                    index = piece["index"] if "delta" in choice else position
                    call = calls.setdefault(index, ToolCall())
                    call.id += piece.get("id") or ""
                    call.name += piece["function"].get("name") or ""
                    call.arguments += piece["function"].get("arguments") or ""
        answer.calls = list(calls.values())
        return answer


def ask(server: Server, messages: Messages = COUNTING_CHAT, *, stream: bool = False, **options: Any) -> Answer:
    """Sends a chat that is greedy and uncached, unless `options` say otherwise. An option that is None is left out."""
    server.require_text()
    body = {name: value for name, value in (REPEATABLE | options).items() if value is not None}
    if stream:
        body["stream_options"] = {"include_usage": True}
    create: Any = server.openai.chat.completions.create
    with expecting_an_answer(server):
        reply = create(model=MODEL, messages=messages, stream=stream, extra_body=body)
        chunks = reply if stream else [reply]
        return Answer.of(chunk.to_dict(warnings=False) for chunk in chunks)


def send_completion(server: Server, body: Json, *, stream: bool) -> Any:
    """Posts to /v1/completions, and returns the parsed reply or an open stream of its chunks."""
    from openai import Stream

    # The client's own method for this endpoint warns that it is deprecated.
    body = {"model": MODEL, "stream": stream, **body}
    return server.openai.post("/completions", body=body, cast_to=object, stream=stream, stream_cls=Stream[object])


def cache_options(server: Server) -> Json:
    """Options for a request that uses the cache: by the server's default, as clients do, unless that is off."""
    return {"cache_prompt": True if server.launch.is_uncached_by_design else None}


def top_logprobs(step: Json) -> dict[str, float]:
    """The logprobs of a step's likeliest tokens, by their text. Of two with the same text, the likelier is kept."""
    return {each["token"]: each["logprob"] for each in reversed(step["top_logprobs"])}
