"""Answers that were made otherwise than one token at a time and alone are scored against a run that was."""

from __future__ import annotations

import functools
import json
import math
import threading
from collections.abc import Sequence
from typing import Any

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.api.expect import Broken, api_check, expect, expect_within
from pytest_rig.checks.cache.multiturn import token_overlap
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow, require_slots
from pytest_rig.checks.common.rounding import own_rounding
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.llama.client import GREEDY
from pytest_rig.llama.exchange import Exchange
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

UNPENALISED = {"ignore_eos": True, "cache_prompt": False, "samplers": ["top_k", "temperature"]}
"""A penalty would count a token otherwise once it is part of the prompt."""
_MOST_STREAMS, _MOST_SLOTS = 4, 32
_TRIES = 4
_SCORED = {"n_predict": 1, "n_probs": 40, "top_k": 40, "temperature": 1, "post_sampling_probs": True}


def widest_gap(server: Server, prompt: Sequence[int], reply: Reply, **options: Any) -> float:
    """The most nats by which this server, alone, prefers a token of its own to the reply's. Each token is scored."""
    tokens, done, widest = reply.tokens, 0, 0.0
    if len(tokens) != reply.generated:
        raise NotApplicable("the server does not give the id of each token")
    while done < len(tokens) and widest < math.inf:
        solo = server.complete([*prompt, *tokens[:done]], len(tokens) - done, **options).tokens
        done += next((n for n, (a, b) in enumerate(zip(solo, tokens[done:], strict=False)) if a != b), len(solo))
        if done < len(tokens):
            step = options | _SCORED | {"prompt": [*prompt, *tokens[:done]]}
            (odds,) = server.call("/completion", step)["completion_probabilities"]
            chances = {each["id"]: each["prob"] for each in odds["top_probs"]}
            own = chances.get(tokens[done])
            widest, done = max(widest, math.log(max(chances.values()) / own) if own else math.inf), done + 1
    return widest


def expect_only_rounding(
    server: Server, result: Result, prompt: Sequence[int], reply: Reply, how: str, **options: Any
) -> None:
    gap, tolerance = widest_gap(server, prompt, reply, **options), server.launch.tolerances.logprob
    rounding = own_rounding(server, prompt, reply.tokens) if tolerance < gap < math.inf else 0
    result.measure("logprob_gap", max(gap, result["logprob_gap"] if "logprob_gap" in result.metrics else 0))
    body = {"prompt": list(prompt), "n_predict": reply.generated, **GREEDY, **options}
    exchange = Exchange(
        server.url, "/completion", json.dumps(body).encode(), bool(server.deployment.client.api_key), 200
    )
    exchange.add(reply.text.encode(errors="replace"))
    server.test.exchanges.append(exchange)
    message = f"{how}, an answer has a token that is {gap:.3g} nats less likely than the best when asked plainly"
    expect_within(result, gap - tolerance, rounding, message, Cause.PARITY_BROKEN)


@api_check
def concurrent_answers(server: Server, result: Result) -> None:
    """Requests that share their batches get the answers that they get alone, but for rounding."""
    require_slots(server, 2)
    count, rng, generated = (
        min(server.slots, _MOST_STREAMS),
        server.test.random("concurrent"),
        2 * server.sizes.generated,
    )
    refuse_overflow(server, count, 64 + 8 * count + generated)
    prompts, together = (
        [prose.prompt(server, rng, 64 + 8 * number) for number in range(count)],
        threading.Barrier(count),
    )

    def send(prompt: list[int]) -> Reply:
        together.wait()
        return server.complete(prompt, generated, **UNPENALISED)

    for _ in range(_TRIES):
        replies = side_by_side(send, prompts)
        if (overlap := token_overlap([[reply] for reply in replies])) >= 0.5:
            break
    expect(overlap >= 0.5, "the requests were sent at once, but not served at once", None)
    for prompt, reply in zip(prompts, replies, strict=True):
        expect_only_rounding(server, result, prompt, reply, f"among {count} at once", **UNPENALISED)
    if server.slots > 2 and not server.attached:  # another's server may be busy with its own clients
        _all_slots_serve(server)


def _all_slots_serve(server: Server) -> None:
    """Replies get longer until there is a moment at which every slot is streaming."""
    count, rng = min(server.slots, _MOST_SLOTS), server.test.random("slots")
    room = min(server.slot_context, server.context // count) - 32
    prompts, together = [prose.prompt(server, rng, 16) for _ in range(count)], threading.Barrier(count)

    def send(prompt: list[int], generated: int) -> list[float]:
        together.wait()
        return server.complete(prompt, generated, **UNPENALISED | {"temperature": 0.8}).arrivals

    for generated in (min(length, room) for length in (32, 128, 512, 2048)):
        streams = side_by_side(functools.partial(send, generated=generated), prompts)
        at_once = max(sum(each[0] <= own[0] <= each[-1] for each in streams if each) for own in streams if own)
        if at_once == count:
            return
    raise Broken(f"{count} slots were asked at once, and at most {at_once} served at once", Cause.NO_OVERLAP)
