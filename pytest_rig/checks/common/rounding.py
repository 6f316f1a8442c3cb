"""How far a server's rounding alone moves its logprobs, where a quantised cache makes that far.

A last bit that depends on the size of a batch can send a cached value to another of q4_0's 16 levels. On CUDA that
moves logprobs by over a nat, against a few hundredths with f16.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_rig.llama.client import TOP
from pytest_rig.runtime.server import Server

IN_OTHER_CELLS = 0.1
"""Nats. A cache that comes back into other cells is summed in another order."""
_FLOATS = {"f32", "f16", "bf16"}
_MOST_STEPS = 64
_MOST = 2.5
"""Nats. More is not put down to rounding."""


def own_rounding(server: Server, prompt: Sequence[int], answer: Sequence[int]) -> float:
    """The most nats by which the odds of two tokens differ between a prefill and single steps; 0 for a float cache.

    Each request runs alone, so what streams do to each other cannot widen it.
    """
    settings = server.log.reading.settings
    if {settings.get(key, "f16") for key in ("type_k", "type_v")} <= _FLOATS:
        return 0.0
    texts = [[*prompt, *answer[:length]] for length in range(min(len(answer), _MOST_STEPS))]

    def likeliest(text: list[int], *, cached: bool) -> Mapping[int, float]:
        steps = server.complete(text, 1, id_slot=0, cache_prompt=cached, ignore_eos=True, n_probs=TOP).logprobs
        return steps[0] if steps else {}

    stepped = [likeliest(text, cached=bool(place)) for place, text in enumerate(texts)]
    whole = [likeliest(text, cached=False) for text in texts]
    return min(_MOST, max(map(_spread, stepped, whole), default=0.0))


def rounding_behind(server: Server, prompt: Sequence[int]) -> float:
    """For an answer that is too short to tell: the prompt's last tokens stand in for it."""
    end = prompt[-96:]
    return own_rounding(server, end[: -(len(end) // 3)], end[-(len(end) // 3) :])


def _spread(one: Mapping[int, float], other: Mapping[int, float]) -> float:
    moves = [one[token] - other[token] for token in one.keys() & other.keys()]
    return max(moves, default=0.0) - min(moves, default=0.0)
