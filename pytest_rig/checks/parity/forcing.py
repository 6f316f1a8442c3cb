"""Makes a server write tokens of our choice, and reads how likely it found each.

Two builds that round differently soon choose different words, and then cannot be compared. Forced to write the same
tokens, they can be compared at every step.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_rig.checks.common.conversation import on_slot
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.llama.client import GREEDY, TOP_TOKENS
from pytest_rig.runtime import watch
from pytest_rig.runtime.server import Server

LEAST_LOGPROB = -40.0
"""Anything less likely counts as this. The server reports a probability that has underflowed as the lowest float."""
_CERTAIN = 1000
"""A logit bias that no other token can outweigh."""
_PIECE = 32
_SINGLE_TOKENS = 16
_SURELY_CACHED = 256


@dataclass(frozen=True)
class Step:
    """One forced token."""

    logprob: float
    """What the model gave it before any sampler or grammar. NaN if the server sent no number."""
    likeliest: Mapping[int, float]
    """The logprobs of the tokens that the model would have preferred, by id."""
    took_a_request: bool = field(default=False, compare=False)
    """The server could not report it together with the others."""


class CannotForce(Exception):
    """The build does not report the probability of a token that it was made to write."""


def force(server: Server, prompt: Sequence[int], tokens: Sequence[int], **options: Any) -> list[Step]:
    """Has the server write `tokens` after `prompt`, and returns a step for each. `options` go into the request.

    One request with a grammar does it, except on builds from before December 2025, and under speculation, whose
    accepted drafts come with no probabilities. There it takes a request for each token.
    """
    try:
        steps = _request(server, prompt, tokens, grammar=_grammar(tokens), **options)
    except RequestFailed as error:
        if error.status is None:
            raise
        steps = None
    return steps or _one_at_a_time(server, prompt, tokens, options)


def force_in_pieces(
    server: Server,
    prompt: Sequence[int],
    tokens: Sequence[int],
    *,
    spare_seconds: float = math.inf,
    usual_rate: float = math.inf,
    **options: Any,
) -> list[Step]:
    """Forces the tokens after the prompt has gone into the cache in small pieces, and its end token by token.

    That is the same sum in another order, and through other kernels. How far it moves a logprob is rounding.
    While the pieces are `spare_seconds` behind a prefill at `usual_rate`, they are made larger.
    """
    options = on_slot(server, 0) | options
    client = server.deployment.client
    start = time.monotonic()
    single_from = max(1, len(prompt) - _SINGLE_TOKENS)
    sent = 0
    for end in [*range(_PIECE, single_from, _PIECE), *range(single_from, len(prompt))]:
        is_late = time.monotonic() - start > end / usual_rate + spare_seconds
        if is_late and sent and end < single_from:
            continue
        body = {"prompt": list(prompt[:end]), "n_predict": 1, "cache_prompt": sent > 0} | GREEDY | options
        reply = watch.supervise(server.deployment, functools.partial(client.stream, body))
        if sent > _SURELY_CACHED and reply.cached < sent // 2:
            break  # the cache is not at work, so each further piece would cost a whole prefill
        sent = end
    return force(server, prompt, tokens, cache_prompt=True, **options)


def repeat_token(server: Server, prompt: Sequence[int], token: int, times: int) -> None:
    """Keeps a slot at work on a cold prompt. Forcing a text would take milliseconds more a token, for its grammar."""
    body = {"prompt": list(prompt), "n_predict": times, "logit_bias": [[token, _CERTAIN]], "cache_prompt": False}
    server.call("/completion", body | GREEDY, stream=True)


def forcing_request(prompt: Sequence[int], tokens: Sequence[int]) -> dict[str, Any]:
    """The body of one cold request to /completion that forces the tokens, for a script to send."""
    body = {"prompt": list(prompt), "n_predict": len(tokens), "n_probs": 1, "grammar": _grammar(tokens)}
    return body | GREEDY | {"cache_prompt": False}


def _grammar(tokens: Sequence[int]) -> str:
    return "root ::= " + " ".join(f"<[{token}]>" for token in tokens)


def _one_at_a_time(server: Server, prompt: Sequence[int], tokens: Sequence[int], options: dict[str, Any]) -> list[Step]:
    steps = []
    for place, token in enumerate(tokens):
        step = _request(server, [*prompt, *tokens[:place]], [token], logit_bias=[[token, _CERTAIN]], **options)
        if step is None:
            raise CannotForce
        steps.append(replace(step[0], took_a_request=True))
        options = options | {"cache_prompt": True}  # only the first request may be cold
    return steps


def _request(server: Server, prompt: Sequence[int], tokens: Sequence[int], **options: Any) -> list[Step] | None:
    """The steps of one request, or None unless the server wrote exactly `tokens`, each with its probabilities."""
    body = {"prompt": list(prompt), "n_predict": len(tokens), "n_probs": TOP_TOKENS, "return_progress": True}
    events = server.call("/completion", body | GREEDY | options, stream=True)
    written = []
    for event in events:
        if not event.get("stop") and "prompt_progress" not in event:
            written += event.get("completion_probabilities", ())
    server.test.tokens += len(written)
    if [step.get("id") for step in written] != list(tokens) or not all(step.get("top_logprobs") for step in written):
        return None
    return [_step(step) for step in written]


def _step(written: Mapping[str, Any]) -> Step:
    likeliest = {token["id"]: _logprob(token) for token in written["top_logprobs"]}
    return Step(_logprob(written), likeliest)


def _logprob(token: Mapping[str, Any]) -> float:
    """JSON has no NaN, so the server sends null for one."""
    value = token.get("logprob")
    return math.nan if value is None else max(float(value), LEAST_LOGPROB)
