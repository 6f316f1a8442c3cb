"""Greedy answers under conditions in which a healthy build repeats itself exactly: alone, and equally cached."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.prefill import reprefilled, require_cold, warm_prompt
from pytest_rig.checks.common.scenario import decode_rate, prefill_rate, scenario
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Result
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

Steps = tuple[Sequence[Any], Sequence[Mapping[Any, float]]]
"""A reply's tokens, and the likeliest at each step."""


@dataclass(frozen=True)
class Difference:
    index: int
    tokens: tuple[int | str | None, int | str | None]
    gap: float | None
    """Nats by which a side preferred its token to the other's; the larger. None: not even among its likeliest."""
    excerpts: tuple[str, str]

    def shown(self, *sides: str) -> tuple[str, ...]:
        return tuple(f"{side}: {text!r}" for side, text in zip(sides, self.excerpts, strict=True))

    def __str__(self) -> str:
        gap = "beyond the likeliest tokens" if self.gap is None else f"{self.gap:.3f} nats"
        return f"first at token {self.index} ({self.tokens[0]!r} against {self.tokens[1]!r}), logprob gap {gap}"


def _steps(one: Reply, other: Reply) -> tuple[Steps, Steps]:
    """By id where both builds give ids, and else by text."""
    if all(reply.tokens or not reply.pieces for reply in (one, other)):
        return (one.tokens, one.logprobs), (other.tokens, other.logprobs)
    return (one.pieces, one.piece_logprobs), (other.pieces, other.piece_logprobs)


def difference(one: Reply, other: Reply) -> Difference | None:
    (ours, our_tops), (others, other_tops) = _steps(one, other)
    if one.text == other.text and ours == others:
        return None
    index = shared_start(ours, others)
    mine, theirs = (tokens[index] if index < len(tokens) else None for tokens in (ours, others))
    gaps = [
        abs(top[mine] - top[theirs]) if mine in top and theirs in top else None
        for tops in (our_tops, other_tops)
        for top in [tops[index] if index < len(tops) else {}]
    ]
    gap = None if None in gaps else max(gap for gap in gaps if gap is not None)
    at = shared_start(one.text, other.text)
    return Difference(
        index, (mine, theirs), gap, (one.text[max(0, at - 30) : at + 40], other.text[max(0, at - 30) : at + 40])
    )


def logprob_drift(one: Reply, other: Reply) -> float | None:
    """The most by which the two disagree on a token that both chose, up to their first difference."""
    (ours, our_tops), (others, other_tops) = _steps(one, other)
    steps = zip(ours[: shared_start(ours, others)], our_tops, other_tops, strict=False)
    return max((abs(a[token] - b[token]) for token, a, b in steps if token in a and token in b), default=None)


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass
class Greedy(Result):
    answers: dict[str, list[Reply]] = field(default_factory=dict, repr=False)
    """By case, one for each loop."""
    prompts: dict[str, Sequence[int]] = field(default_factory=dict, repr=False)

    @property
    def unrepeatable(self) -> dict[str, Difference]:
        found = ((case, difference(first, again)) for case, (first, *rest) in self.answers.items() for again in rest)
        return {case: differs for case, differs in found if differs}


@scenario
def greedy(
    server: Server,
    prompts: Sequence[Sequence[int]],
    generated: int,
    *,
    loops: int = 2,
    warm: bool = False,
    cold_only: Sequence[Sequence[int]] = (),
    every_slot: bool = False,
) -> Greedy:
    """The last slot goes first, as in the request that proved the server ready. `cold_only` prompts are not timed."""
    asked = [*((prompt, True) for prompt in prompts), *((prompt, False) for prompt in cold_only)]
    goes_on = not server.caching.rolls_back
    refuse_overflow(server, 1, max(len(prompt) for prompt, _ in asked) + generated * (1 + (warm and goes_on)))
    result = Greedy(f"Greedy answers of {server.launch}")
    slots = range(server.slots - 1, -1, -1) if every_slot else [server.slots - 1]
    cold: list[Reply] = []
    timed: list[Reply] = []
    for loop in range(loops):
        server.test.say(f"greedy answers of {server.launch}, loop {loop + 1} of {loops}")
        for slot in slots:
            for number, (prompt, is_main) in enumerate(asked, 1):
                case = f"prompt {number} ({len(prompt)} tokens)" + f" on slot {slot}" * every_slot
                options = {"id_slot": slot, "ignore_eos": True, "n_probs": TOP}
                cold.append(server.complete(prompt, generated, cache_prompt=False, **options))
                result.answers.setdefault(f"{case}, cold", []).append(cold[-1])
                result.prompts[f"{case}, cold"] = prompt
                timed += cold[-1:] * is_main
                if warm and is_main:
                    kind = f"{case}, {'continued' if goes_on else 'warm'}"
                    result.prompts[kind] = warm_prompt(server, prompt, cold[-1])
                    again = server.complete(result.prompts[kind], generated, **options)
                    result.answers.setdefault(kind, []).append(again)
                    result.measure("warm_ttft", again.ttft)
                    if reprefilled(server, prompt, again) > CACHE_SLACK and not result.findings:
                        result.find(Cause.CACHE_NOT_REUSED, f"{case} was to be warm, but {again.cached} were cached")
                    if len(timed) == 1:  # where idle slots are cleared, only now could the cache pass for a prefill
                        cold.append(server.complete(prompt, 1, cache_prompt=False, **options))
    if all(require_cold(result, reply) for reply in cold):
        settled = timed[1:] or timed  # the first pays for a GPU's warm-up
        result.measure("prefill_rate", prefill_rate(settled))
        result.measure("ttft", max(reply.ttft or 0.0 for reply in settled))
    result.measure("decode_rate", decode_rate(timed))
    if empty := [case for case, replies in result.answers.items() if not all(reply.text for reply in replies)]:
        result.find(Cause.DEGENERATE_OUTPUT, f"{empty[0]} got an empty reply, which matches nothing")
    result.texts[f"answers of {server.launch}"] = "\n".join(f"{c}: {r[0].text}" for c, r in result.answers.items())
    return result


def lacks_logprobs(reply: Reply, index: int) -> bool:
    """As a token does that speculation drafted."""
    return index < len(reply.piece_logprobs) and not reply.piece_logprobs[index]


def fill_in_logprobs(server: Server, prompt: Sequence[int], reply: Reply, index: int) -> None:
    """Asks for that step alone: the first token of an answer is never drafted."""
    before = reply.tokens[:index] if reply.tokens else server.tokenize("".join(reply.pieces[:index]))
    step = server.complete([*prompt, *before], 1, cache_prompt=False, ignore_eos=True, n_probs=TOP)
    if step.piece_logprobs:
        reply.logprobs[index], reply.piece_logprobs[index] = step.logprobs[0], step.piece_logprobs[0]


def distance(server: Server, prompt: Sequence[int], one: Reply, other: Reply) -> float:
    """In nats: the drift, or the gap where they part. A gap that cannot be measured is infinite."""
    drift, differs = logprob_drift(one, other) or 0.0, difference(one, other)
    if differs is None:
        return drift
    for reply in (reply for reply in (one, other) if lacks_logprobs(reply, differs.index)):
        fill_in_logprobs(server, prompt, reply, differs.index)
    gap = (difference(one, other) or differs).gap
    return math.inf if gap is None else max(drift, gap)
