"""The chat protocol: streams, endings, counts, logprobs, and requests that must be refused."""

from __future__ import annotations

import itertools
import math
from typing import Any

from pytest_rig.checks.api.answers import COUNT, NO_THINKING, REPEATABLE, Answer, ask, completion, how
from pytest_rig.checks.api.expect import Broken, answered, api_check, expect, expect_equal, post, reporting
from pytest_rig.checks.api.images import picture
from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Server

CHAT = "/v1/chat/completions"
_RARE = "\U00013000\u00e9\U0001d518\u6f22\U0001f9ab\ua66e"
"""Characters for which hardly a vocabulary has tokens."""


def reference(server: Server, **options: Any) -> Answer:
    """An answer that is cut short by `max_tokens`, and that the server repeats."""
    first = ask(server, **options)
    expect(first.said or first.usage.get("completion_tokens", 0) <= 1, "the reply is empty, though tokens were made")
    expect(first.said, "the model says nothing, which shows nothing", None)
    expect(ask(server, **options).said == first.said, "the server does not repeat a greedy answer", None)
    return first


@api_check
def chat_streaming(server: Server, result: Result) -> None:
    """A stream gives the unstreamed answer. Both count their tokens rightly, and end with `length` at `max_tokens`."""
    whole = reference(server)
    limit = whole.usage.get("completion_tokens", 0) - 1
    expect(0 < limit < REPEATABLE["max_tokens"], f"usage says that {limit + 1} tokens were made")
    prompt = len(server.call("/tokenize", {"content": server.apply_template(COUNT), "add_special": True})["tokens"])
    plain = ask(server, max_tokens=limit)
    for stream in (False, True):
        answer = ask(server, stream=True, max_tokens=limit) if stream else plain
        expect_equal(f"the {how(stream)} text", (answer.reasoning, answer.content), (plain.reasoning, plain.content))
        expect_equal(f"the {how(stream)} finish_reason at max_tokens", answer.finish, "length")
        counts = [answer.usage.get(f"{kind}_tokens") for kind in ("prompt", "completion", "total")]
        expect_equal(f"the {how(stream)} usage", counts, [prompt, limit, prompt + limit])
    result.texts["answer"] = whole.said


@api_check
def chat_endings(server: Server, result: Result) -> None:
    """The model's own end, and a stop string within a token or across a border, end a reply with `stop`."""
    whole = reference(server, logprobs=True, top_logprobs=1, **NO_THINKING)
    pieces, text = [step["token"] for step in whole.steps], whole.said
    across = [one[-2:] + other[:2] for one, other in itertools.pairwise(pieces) if one and other]
    for kind, stops in (("within a token", pieces), ("across tokens", across)):
        stop = next((each for each in stops if each.strip() and text[: max(0, text.find(each))].strip()), None)
        if stop is None:
            raise Broken(f"the answer offers no stop string {kind}", None)
        for stream in (False, True):
            answer = ask(server, stream=stream, stop=["never said", stop], **NO_THINKING)
            what = f"{how(stream)}, with the stop string {stop!r} {kind}, the"
            expect_equal(f"{what} text", answer.said.strip(), text.partition(stop)[0].strip())
            expect_equal(f"{what} finish_reason", answer.finish, "stop")
    end = server.tokenize(server.call("/props").get("eos_token", ""))
    if len(end) != 1:
        result.notes.append("the server does not say which token ends a reply, so only stop strings were tried")
    for stream in (False, True) if len(end) == 1 else ():
        answer = ask(server, stream=stream, logit_bias=[[end[0], 1000]], ignore_eos=False, **NO_THINKING)
        expect_equal(f"the {how(stream)} finish_reason at the model's end", answer.finish, "stop")


@api_check
def chat_logprobs(server: Server, result: Result) -> None:
    """They spell the text, are sorted probabilities, and are the same in a stream."""
    options: dict[str, Any] = {"logprobs": True, "top_logprobs": 5, "samplers": ["temperature"]}
    whole = reference(server, **options)
    expect(whole.steps and whole.steps[0]["top_logprobs"], "logprobs were asked for, and none came")
    spelt = b"".join(bytes(step.get("bytes") or b"") for step in whole.steps).decode(errors="replace")
    expect(whole.content.strip() in spelt or not whole.said.isascii(), f"the logprobs spell {spelt!r}, not the text")
    for step in (step for step in whole.steps if step["top_logprobs"]):  # a token that was drafted has none
        values = [each["logprob"] for each in step["top_logprobs"]]
        expect_equal("the number of top_logprobs", len(values), 5)
        expect(values == sorted(values, reverse=True), f"top_logprobs are not sorted: {values}")
        expect(sum(map(math.exp, values)) <= 1.001, f"top_logprobs are no logarithms of probabilities: {values}")
        expect(step["logprob"] >= values[0] - 1e-4, f"the greedy token has {step['logprob']}, and another {values[0]}")
    streamed = {(step["token"], round(step["logprob"], 3)) for step in ask(server, stream=True, **options).steps}
    expect(streamed, "logprobs were asked for in a stream, and none came")
    others = streamed - {(step["token"], round(step["logprob"], 3)) for step in whole.steps}
    expect(not others, f"the stream has other logprobs: {sorted(others)[:3]}")


@api_check
def split_characters(server: Server, result: Result) -> None:
    """A character that takes several tokens arrives whole. A grammar makes any model say such ones."""
    server.require_text()
    body = REPEATABLE | {"prompt": "Say:", "grammar": f'root ::= "{_RARE}"', "max_tokens": 64}
    for stream in (False, True):
        with answered(server):
            reply = completion(server, body, stream=stream)
            answer = Answer.of(reply if stream else [reply])
        expect_equal(f"the {how(stream)} text", answer.content, _RARE)
        made = answer.usage.get("completion_tokens", math.inf)
        expect(made > len(_RARE) + 1, "the model has a token for each of these characters", None)


@api_check
def bad_requests(server: Server, result: Result) -> None:
    """Each gets a 4xx, and the server then answers as before."""
    before, good = reference(server), {"messages": COUNT, "max_tokens": 1}
    bad = {
        "no messages": {"max_tokens": 1},
        "messages that are no list": good | {"messages": "hello"},
        "content that is a number": good | {"messages": [{"role": "user", "content": 7}]},
        "a grammar that does not parse": good | {"grammar": "root ::= ("},
        "an unknown response_format": good | {"response_format": {"type": "sonnet"}},
    }
    for what, body in bad.items():
        with reporting(server, result):
            status = post(server, CHAT, body).status or 0
            expect(400 <= status < 500, f"a request with {what} got {status}, and should get a 4xx")
    # llama.cpp has always answered this one with 500, and no client library can send it.
    expect((post(server, CHAT, b'{"messages": [').status or 0) >= 400, "a request that is no JSON got no error")
    # A server with no projector answers 500 to this, and must live on.
    post(server, CHAT, good | {"messages": picture(server.test.random("bad"), "red")})
    expect_equal("after the bad requests, the answer", ask(server).said, before.said)


@api_check
def api_key_enforced(server: Server, result: Result) -> None:
    """No endpoint that computes answers without the launch's key."""
    flags = server.launch.server.settings
    if not (key := server.deployment.client.api_key) or not (
        server.attached or "--api-key" in flags or "--api-key-file" in flags
    ):
        raise NotApplicable("the launch has no API key")
    body = {"messages": COUNT, "prompt": "Go", "input": "Go", "content": "Go", "max_tokens": 1}
    expect_equal("with the key, the status", post(server, "/tokenize", body).status, 200)
    for path in (
        CHAT,
        "/v1/completions",
        "/completion",
        "/v1/messages",
        "/v1/responses",
        "/v1/embeddings",
        "/tokenize",
    ):
        for what, wrong in (("no key", ""), ("a wrong key", "not-the-right-one"), ("a part of the key", key[:-1])):
            status = post(server, path, body, key=wrong).status
            expect(status in (401, 403, 404), f"with {what}, {path} answered {status}")
