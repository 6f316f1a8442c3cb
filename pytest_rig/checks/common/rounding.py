"""How far rounding alone moves the logprobs of a server with a quantised KV cache.

A last bit that depends on the size of a batch can send a cached value to another of q4_0's 16 levels. On CUDA that
moves logprobs by over a nat, against a few hundredths with f16.

So where a concurrent, drafted or restored token lies beyond its tolerance on such a cache, the server's own rounding is
added to the tolerance. A fault between streams that is as small goes unseen. Nothing is added for a variant with `exact
= false`, nor between two values in `tune`: there, raise `tolerances.logprob`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.runtime.server import Server

IN_OTHER_CELLS = 0.1
"""Nats by which an answer may move if its cache is restored into other cells, and so summed in another order."""

_FLOAT_TYPES = {"f32", "f16", "bf16"}
_MOST_STEPS = 64
_MOST_ROUNDING = 2.5
"""Nats. More than this is never blamed on rounding."""
_MOST_OF_A_RESTORE = 0.3
"""The same for a restored cache of floats. On CUDA, a trained model's answers have moved by 0.14 nats."""


def own_rounding(server: Server, prompt: Sequence[int], answer: Sequence[int]) -> float:
    """Measures the server's rounding in nats, over the tokens of `answer`. It is taken as 0 for a cache of floats.

    Each step is computed twice, token by token from the cache and in one prefill. The result is the most by which the
    odds between two tokens differ. Each request runs alone, so a fault between concurrent streams cannot widen it.
    """
    return _measure(server, prompt, answer) if _has_a_quantised_cache(server) else 0.0


def _has_a_quantised_cache(server: Server) -> bool:
    settings = server.log.reading.settings
    return not {settings.get("type_k", "f16"), settings.get("type_v", "f16")} <= _FLOAT_TYPES


def _measure(server: Server, prompt: Sequence[int], answer: Sequence[int]) -> float:
    texts = [[*prompt, *answer[:length]] for length in range(min(len(answer), _MOST_STEPS))]
    stepped = [_next_logprobs(server, text, cached=step > 0) for step, text in enumerate(texts)]
    prefilled = [_next_logprobs(server, text, cached=False) for text in texts]
    widest = max(map(_change_of_odds, stepped, prefilled), default=0.0)
    return min(widest, _MOST_ROUNDING)


def rounding_behind(server: Server, prompt: Sequence[int]) -> float:
    """The rounding to allow for after a restore, measured on up to 32 of the prompt's last tokens.

    `IN_OTHER_CELLS` is so tight that a cache of floats needs some too.
    """
    tail = prompt[-96:]
    stand_in_length = len(tail) // 3
    rounding = _measure(server, tail[:-stand_in_length], tail[-stand_in_length:])
    return rounding if _has_a_quantised_cache(server) else min(rounding, _MOST_OF_A_RESTORE)


def _next_logprobs(server: Server, text: list[int], *, cached: bool) -> Mapping[int, float]:
    """The likeliest tokens to follow the text. Empty if the server gives none."""
    reply = server.complete(text, 1, id_slot=0, cache_prompt=cached, ignore_eos=True, n_probs=TOP_TOKENS)
    return reply.logprobs[0] if reply.logprobs else {}


def _change_of_odds(one: Mapping[int, float], other: Mapping[int, float]) -> float:
    """The most nats by which the odds between any two tokens differ between two lists of logprobs."""
    moves = [one[token] - other[token] for token in one.keys() & other.keys()]
    return max(moves, default=0.0) - min(moves, default=0.0)
