"""Answers that were generated in a shared batch, or from drafts, are scored against a plain run of one request."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Sequence
from typing import Any

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.api.expect import Checker, api_check, require
from pytest_rig.checks.cache.multiturn import token_overlap
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow, require_slots
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.checks.common.rounding import own_rounding
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.llama.client import GREEDY
from pytest_rig.llama.exchange import Exchange
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

UNPENALISED = {"ignore_eos": True, "cache_prompt": False, "samplers": ["top_k", "temperature"]}
"""Options for an answer that will be scored. A penalty would treat a token differently once it is in the prompt."""
_ONE_SCORED_STEP = {"n_predict": 1, "n_probs": 40, "top_k": 40, "temperature": 1, "post_sampling_probs": True}
_MOST_STREAMS = 4
_MOST_SLOTS = 32
_SHORTEST_ANSWER = 24
"""Shorter ones would hardly overlap."""
_TRIES = 4
_ENOUGH_OVERLAP = 0.5


def widest_gap(server: Server, prompt: Sequence[int], reply: Reply, **options: Any) -> float:
    """The most nats by which this server, given one request at a time, prefers another token to one of the reply's.

    The server writes on by itself for as long as it agrees with the reply, and is asked for its odds where it does not.
    """
    tokens = reply.tokens
    if len(tokens) != reply.generated:
        raise NotApplicable("the server does not give the id of each token")
    scored = 0
    widest = 0.0
    while scored < len(tokens) and widest < math.inf:
        alone = server.complete([*prompt, *tokens[:scored]], len(tokens) - scored, **options).tokens
        scored += shared_start(alone, tokens[scored:])
        if scored < len(tokens):
            widest = max(widest, _gap(server, [*prompt, *tokens[:scored]], tokens[scored], options))
            scored += 1
    return widest


def _gap(server: Server, prompt: list[int], token: int, options: dict[str, Any]) -> float:
    """How many nats less likely than the best this token is after the prompt. Infinite if it is not in the top 40."""
    (step,) = server.call("/completion", options | _ONE_SCORED_STEP | {"prompt": prompt})["completion_probabilities"]
    probabilities = {each["id"]: each["prob"] for each in step["top_probs"]}
    if not probabilities.get(token):
        return math.inf
    return math.log(max(probabilities.values()) / probabilities[token])


def score_answer(server: Server, check: Checker, prompt: Sequence[int], reply: Reply, **options: Any) -> None:
    """Expects each of the reply's tokens to be what this server chooses for a single request, but for rounding."""
    gap = widest_gap(server, prompt, reply, **options)
    tolerance = server.launch.tolerances.logprob
    result = check.result
    if "logprob_gap" not in result.metrics or gap > result["logprob_gap"]:
        result.measure("logprob_gap", gap)
    if gap <= tolerance:
        return

    _record_exchange(server, prompt, reply, options)
    if gap == math.inf:
        message = "an answer has a token that is not among the 40 likeliest when the request runs alone"
        check.fail("token-far-off", message, Cause.PARITY_BROKEN)
        return
    message = f"an answer has a token that is {gap:.3g} nats less likely than the best when the request runs alone"
    if server.attached:
        message += "; a quantised cache could explain that, and an attached server does not show its cache's type"
        check.fail("gap-or-rounding", message, None, size=gap)
    else:
        rounding = own_rounding(server, prompt, reply.tokens)
        check.expect_only_rounding(gap, tolerance, rounding, "logprob-gap", message, Cause.PARITY_BROKEN)


def _record_exchange(server: Server, prompt: Sequence[int], reply: Reply, options: dict[str, Any]) -> None:
    """Makes the scored request the test's last exchange, so that a finding shows it."""
    body = {"prompt": list(prompt), "n_predict": reply.generated, **GREEDY, **options}
    has_key = bool(server.deployment.client.api_key)
    exchange = Exchange(server.url, "/completion", json.dumps(body).encode(), has_key, status=200)
    exchange.add(reply.text.encode(errors="replace"))
    server.test.exchanges.append(exchange)


def _complete_at_once(server: Server, prompts: Sequence[list[int]], generated: int, **options: Any) -> list[Reply]:
    """Sends all the prompts at the same moment."""
    start = threading.Barrier(len(prompts))

    def send(prompt: list[int]) -> Reply:
        start.wait()
        return server.complete(prompt, generated, **UNPENALISED, **options)

    return side_by_side(send, prompts)


@api_check
def concurrent_answers(server: Server, check: Checker) -> None:
    """Requests that share their batches get the answers that they get alone, and all slots can serve at once."""
    require_slots(server, 2)
    with check.part("in a shared batch"):
        _check_shared_batches(server, check)
    if server.slots > 2 and not server.attached:  # an attached server needs its slots for its own clients
        with check.part("all slots"):
            _check_all_slots_serve(server, check)


def _check_shared_batches(server: Server, check: Checker) -> None:
    count = min(server.slots, _MOST_STREAMS)
    # Each answer is generated twice: in the batch, and alone.
    wanted = 2 * server.sizes.generated
    generated = max(min(wanted, _SHORTEST_ANSWER), server.allowance.generated_tokens(wanted, 0.4 / count))
    refuse_overflow(server, count, 64 + 8 * count + generated)
    rng = server.test.random("concurrent")
    prompts = [prose.prompt(server, rng, 64 + 8 * number) for number in range(count)]

    for _ in range(_TRIES):
        replies = _complete_at_once(server, prompts, generated)
        overlap = token_overlap([[reply] for reply in replies])
        if overlap >= _ENOUGH_OVERLAP:
            break
    require(overlap >= _ENOUGH_OVERLAP, "no-overlap", "the requests were sent at once, but not served at once", None)
    for prompt, reply in zip(prompts, replies, strict=True):
        score_answer(server, check, prompt, reply, **UNPENALISED)


def _check_all_slots_serve(server: Server, check: Checker) -> None:
    """Asks for longer and longer replies, until there is a moment at which every slot is streaming."""
    count = min(server.slots, _MOST_SLOTS)
    room = min(server.slot_context, server.context // count) - 32
    rng = server.test.random("slots")
    prompts = [prose.prompt(server, rng, 16) for _ in range(count)]

    for length in (32, 128, 512, 2048):
        at_once = _most_at_once(_complete_at_once(server, prompts, min(length, room), temperature=0.8))
        if at_once == count:
            return
    message = f"{count} slots were asked at once, and at most {at_once} served at once"
    check.fail("idle-slots", message, Cause.NO_OVERLAP, size=count - at_once, lines=())


def _most_at_once(replies: Sequence[Reply]) -> int:
    """The most replies that were streaming at one moment."""
    spans = [(reply.arrivals[0], reply.arrivals[-1]) for reply in replies if reply.arrivals]
    most = 0
    for moment, _ in spans:
        streaming = sum(first <= moment <= last for first, last in spans)
        most = max(most, streaming)
    return most
