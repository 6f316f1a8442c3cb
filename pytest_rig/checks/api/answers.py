"""One chat completion through OpenAI's client, read into the same form whether it was streamed or not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.expect import answered
from pytest_rig.runtime.server import Messages, Server

MODEL = "default"
COUNT = [{"role": "user", "content": "Count from one to two hundred, in words."}]
REPEATABLE: Json = {"temperature": 0, "seed": 0, "cache_prompt": False, "max_tokens": 24}
NO_THINKING: Json = {"chat_template_kwargs": {"enable_thinking": False}}


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    usage: Json = field(default_factory=dict)
    timings: Json = field(default_factory=dict)
    steps: list[Json] = field(default_factory=list)
    """The logprobs, if they were asked for."""

    @property
    def said(self) -> str:
        return self.reasoning + self.content

    @property
    def cached(self) -> int:
        return int(self.timings.get("cache_n", self.usage["prompt_tokens"] - self.timings["prompt_n"]))

    @classmethod
    def of(cls, chunks: Iterable[Json]) -> Answer:
        """Of a stream's chunks, or of one whole reply."""
        answer, calls = cls(), dict[int, Call]()
        for chunk in chunks:
            answer.usage, answer.timings = chunk.get("usage") or answer.usage, chunk.get("timings") or answer.timings
            for choice in chunk["choices"]:
                part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                answer.content += part.get("content") or ""
                answer.reasoning += part.get("reasoning_content") or ""
                answer.finish = choice.get("finish_reason") or answer.finish
                answer.steps += (choice.get("logprobs") or {}).get("content") or []
                for place, piece in enumerate(part.get("tool_calls") or []):
                    call = calls.setdefault(piece["index"] if "delta" in choice else place, Call())
                    call.id += piece.get("id") or ""
                    call.name += piece["function"].get("name") or ""
                    call.arguments += piece["function"].get("arguments") or ""
        answer.calls = list(calls.values())
        return answer


def ask(server: Server, messages: Messages = COUNT, *, stream: bool = False, **options: Any) -> Answer:
    """Greedy and cold, unless `options` say otherwise. One that is None is left out."""
    server.require_text()
    body = {key: value for key, value in (REPEATABLE | options).items() if value is not None}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    create: Any = server.openai.chat.completions.create
    with answered(server):
        reply = create(model=MODEL, messages=messages, stream=stream, extra_body=body)
        return Answer.of(chunk.to_dict(warnings=False) for chunk in (reply if stream else [reply]))


def completion(server: Server, body: Json, *, stream: bool) -> Any:
    """Of /v1/completions, whose own method in the client warns that it is deprecated."""
    from openai import Stream

    body = {"model": MODEL, "stream": stream, **body}
    return server.openai.post("/completions", body=body, cast_to=object, stream=stream, stream_cls=Stream[object])


def with_cache(server: Server) -> Json:
    """Options for a request that leaves caching to the server, as clients do."""
    return {"cache_prompt": True if server.launch.is_uncached_by_design else None}


def how(stream: bool) -> str:
    return "streamed" if stream else "unstreamed"
