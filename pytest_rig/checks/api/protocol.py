"""The chat protocol: streams, endings, counts, logprobs, and requests that must be refused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import (
    COUNTING_CHAT,
    NO_THINKING,
    REPEATABLE,
    STREAM_MODES,
    Answer,
    ask,
    send_completion,
)
from pytest_rig.checks.api.expect import Checker, api_check, require, require_of_model
from pytest_rig.checks.api.images import picture
from pytest_rig.checks.api.sending import CHAT_PATH, expecting_an_answer, post, post_json
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.runtime.server import Server

_RARE_CHARACTERS = "\U00013000\u00e9\U0001d518\u6f22\U0001f9ab\ua66e"
"""Hardly any vocabulary has a token for each of these."""
_TOP_LOGPROBS = 5
_SHORT_CHAT: Json = {"messages": COUNTING_CHAT, "max_tokens": 1}
_BAD_REQUESTS: dict[str, Json] = {
    "no messages": {"max_tokens": 1},
    "messages that are no list": _SHORT_CHAT | {"messages": "hello"},
    "content that is a number": _SHORT_CHAT | {"messages": [{"role": "user", "content": 7}]},
    "a grammar that does not parse": _SHORT_CHAT | {"grammar": "root ::= ("},
    "an unknown response_format": _SHORT_CHAT | {"response_format": {"type": "sonnet"}},
}
_PROTECTED_ENDPOINTS: dict[str, Json] = {
    CHAT_PATH: _SHORT_CHAT,
    "/v1/completions": {"prompt": "Go", "max_tokens": 1},
    "/completion": {"prompt": "Go", "n_predict": 1},
    "/v1/messages": _SHORT_CHAT,
    "/v1/responses": {"input": "Go", "max_output_tokens": 1},
    "/v1/embeddings": {"input": "Go"},
    "/tokenize": {"content": "Go"},
}
"""Each with a valid request, which harms nothing if the server lets it through."""


def _repeatable_answer(server: Server, **options: Any) -> Answer:
    """A greedy answer that is not empty and that the server gives twice, for other answers to be compared with."""
    first = ask(server, **options)
    made_tokens = first.usage.get("completion_tokens", 0) > 1
    require(first.said or not made_tokens, "empty-reply", "the reply is empty, though tokens were made")
    require_of_model(first.said, "silent-model", "the model says nothing, so there is nothing to check")
    again = ask(server, **options)
    require(again.said == first.said, "not-repeatable", "the server does not repeat a greedy answer", None)
    return first


@api_check
def chat_streaming(server: Server, check: Checker) -> None:
    """A stream gives the unstreamed answer. Both count their tokens rightly, and end with `length` at `max_tokens`."""
    whole = _repeatable_answer(server)
    check.result.texts["answer"] = whole.said
    made = whole.timings.get("predicted_n") or whole.usage.get("completion_tokens", 0)
    require(1 < made <= REPEATABLE["max_tokens"], "tokens-made", f"the server says that {made} tokens were made")
    limit = made - 1  # so that the limit ends the reply, even if the model would have ended it by itself

    prompt_length = whole.timings.get("prompt_n", 0)  # stands in if the server cannot render the prompt for us
    with check.part("counting the prompt"):
        prompt_length = len(server.tokenize(server.apply_template(COUNTING_CHAT), first=True))

    answers = []
    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            answer = ask(server, stream=stream, max_tokens=limit)
            answers.append(answer)
            check.expect_text("text", answer.content, answers[0].content)
            check.expect_text("reasoning", answer.reasoning, answers[0].reasoning)
            check.expect_word("finish_reason at max_tokens", answer.finish, "length")
            _expect_usage(check, answer.usage, prompt_length, limit)


def _expect_usage(check: Checker, usage: Json, prompt: int, completion: int) -> None:
    check.expect_count("usage.prompt_tokens", usage.get("prompt_tokens"), prompt)
    check.expect_count("usage.completion_tokens", usage.get("completion_tokens"), completion)
    # The sum of what the server reports, so that one wrong count is one fault.
    total = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    check.expect_count("usage.total_tokens", usage.get("total_tokens"), total)


@api_check
def chat_endings(server: Server, check: Checker) -> None:
    """The model's own end, and a stop string within a token or across two, end a reply with `stop`."""
    with check.part(cuts_short=True):
        _check_stop_strings(server, check)

    end_tokens = server.tokenize(server.call("/props").get("eos_token", ""))
    if len(end_tokens) != 1:
        check.result.notes.append("the server does not say which token ends a reply, so only stop strings were tried")
        return
    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            answer = ask(server, stream=stream, logit_bias=[[end_tokens[0], 100]], ignore_eos=False, **NO_THINKING)
            check.expect_word("finish_reason at the end token", answer.finish, "stop")


def _check_stop_strings(server: Server, check: Checker) -> None:
    """Takes stop strings from a known answer, and expects the same answer to end just before each."""
    whole = _repeatable_answer(server, logprobs=True, top_logprobs=1, **NO_THINKING)
    require(whole.steps, "no-logprobs", "no logprobs came, so the borders between tokens are unknown", None)
    tokens = [step["token"] for step in whole.steps]
    borders = [left[-2:] + right[:2] for left, right in itertools.pairwise(tokens) if left and right]
    for where, candidates in (("within a token", tokens), ("across tokens", borders)):
        with check.part(f"a stop string {where}"):
            stop = _usable_stop_string(whole.said, candidates)
            require_of_model(stop, "none-offered", "the model's answer has none that can be used")
            for mode, stream in STREAM_MODES.items():
                with check.part(mode):
                    answer = ask(server, stream=stream, stop=["never said", stop], **NO_THINKING)
                    check.expect_text("text", answer.said.strip(), whole.said.partition(stop)[0].strip())
                    check.expect_word("finish_reason", answer.finish, "stop")


def _usable_stop_string(text: str, candidates: Sequence[str]) -> str:
    """The first candidate that is not blank and has some text before its first occurrence, or else ""."""
    for candidate in candidates:
        if candidate.strip() and candidate in text and text.partition(candidate)[0].strip():
            return candidate
    return ""


@api_check
def chat_logprobs(server: Server, check: Checker) -> None:
    """Logprobs spell the text, are sorted probabilities, and are the same in a stream."""
    options: Json = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS, "samplers": ["temperature"]}
    whole = _repeatable_answer(server, **options)
    with check.part("unstreamed"):
        require(whole.steps, "no-logprobs", "logprobs were asked for, and none came")
        check.expect(whole.steps[0]["top_logprobs"], "no-top-logprobs", "top_logprobs were asked for, and none came")
        spelt = b"".join(bytes(step.get("bytes") or b"") for step in whole.steps).decode(errors="replace")
        if whole.said.isascii():  # else the text may hold replacements for bytes that are no character
            check.expect(whole.content.strip() in spelt, "spelling", f"the logprobs spell {spelt!r}, not the text")
        _check_top_logprobs(check, whole.steps)

    with check.part("streamed"):
        streamed = ask(server, stream=True, **options).steps
        require(streamed, "no-logprobs", "logprobs were asked for, and none came")
        if whole.steps:
            others = sorted(_rounded(streamed) - _rounded(whole.steps))
            check.expect(not others, "other-logprobs", f"the stream has other logprobs: {others[:3]}")


def _rounded(steps: Sequence[Json]) -> set[tuple[str, float]]:
    """Each step's token with its logprob, to three places."""
    return {(step["token"], round(step["logprob"], 3)) for step in steps}


def _check_top_logprobs(check: Checker, steps: Sequence[Json]) -> None:
    """Each step's list is complete, sorted, sums to at most 1, and has the greedy token first."""
    for step in steps:
        values = [each["logprob"] for each in step["top_logprobs"]]
        if not values:  # a token that was drafted has none
            continue
        check.expect_count("number of top_logprobs", len(values), _TOP_LOGPROBS)
        check.expect(values == sorted(values, reverse=True), "unsorted", f"top_logprobs are not sorted: {values}")
        is_probability = max(values) <= 1e-3 and sum(map(math.exp, values)) <= 1.001
        check.expect(is_probability, "no-probabilities", f"top_logprobs are no logarithms of probabilities: {values}")
        message = f"the greedy token has {step['logprob']}, and another {values[0]}"
        check.expect(step["logprob"] >= values[0] - 1e-4, "greedy-not-likeliest", message)


@api_check
def split_characters(server: Server, check: Checker) -> None:
    """A character that takes several tokens arrives whole. A grammar makes any model write such characters."""
    server.require_ownership()  # tokens that are half of a character are forced, to provoke a fault
    server.require_text()
    body = REPEATABLE | {"prompt": "Say:", "grammar": f'root ::= "{_RARE_CHARACTERS}"', "max_tokens": 64}
    for mode, stream in STREAM_MODES.items():
        with check.part(mode):
            with expecting_an_answer(server):
                reply = send_completion(server, body, stream=stream)
                answer = Answer.of(reply if stream else [reply])
            if answer.content != _RARE_CHARACTERS:
                check.expect_text("text", answer.content, _RARE_CHARACTERS)
                continue
            was_split = answer.usage.get("completion_tokens", math.inf) > len(_RARE_CHARACTERS) + 1
            require_of_model(was_split, "nothing-split", "the model has a token for each of these characters")


@api_check
def bad_requests(server: Server, check: Checker) -> None:
    """Each malformed request gets a 4xx, and the server then answers as before."""
    server.require_ownership()  # such requests have crashed builds
    before = None
    with check.part("before the bad requests", cuts_short=True):
        before = _repeatable_answer(server)

    for what, body in _BAD_REQUESTS.items():
        with check.part(what):
            status = post(server, CHAT_PATH, body).status or 0
            check.expect(400 <= status < 500, f"status={status}", f"the request got {status}, and should get a 4xx")
    with check.part("a body that is no JSON"):
        # Any error will do: llama.cpp has always answered this with 500, and no client library can send it.
        status = post(server, CHAT_PATH, b'{"messages": [').status or 0
        check.expect(status >= 400, f"status={status}", f"the request got {status}, and should get an error")
    with check.part("a picture"):
        # A server with no projector answers 500 to this. It only has to survive.
        post(server, CHAT_PATH, _SHORT_CHAT | {"messages": picture(server.test.random("bad"), "red")})

    if before:
        with check.part("after the bad requests"):
            check.expect_text("answer", ask(server).said, before.said)


@api_check
def api_key_enforced(server: Server, check: Checker) -> None:
    """Each endpoint that uses the model refuses a request whose API key is missing or wrong."""
    flags = server.launch.server.settings
    api_key = server.deployment.client.api_key
    # An attached server's flags are unknown, so the rig's `api_key` is taken to mean that it asks for one.
    asks_for_key = server.attached or "--api-key" in flags or "--api-key-file" in flags
    if not api_key or not asks_for_key:
        raise NotApplicable("the launch has no API key")

    with check.part("with the key"):
        post_json(server, "/tokenize", _PROTECTED_ENDPOINTS["/tokenize"])
    wrong_keys = {"with no key": "", "with a wrong key": "not-the-right-one", "with a part of the key": api_key[:-1]}
    for what, wrong_key in wrong_keys.items():
        for path, body in _PROTECTED_ENDPOINTS.items():
            with check.part(what):
                status = post(server, path, body, api_key=wrong_key).status
                # A 404 means that this build lacks the endpoint.
                is_refused = status in (401, 403, 404)
                cause = Cause.KEY_NOT_CHECKED if status and status < 400 else Cause.API_BROKEN
                check.expect(is_refused, f"status[{path}]={status}", f"{path} answered {status}", cause)
