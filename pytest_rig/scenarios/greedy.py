"""Greedy answers under conditions in which a healthy build repeats itself exactly: alone, and equally cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.deploy.server import Server
from pytest_rig.deploy.trial import Result
from pytest_rig.llama.reply import Reply
from pytest_rig.outcomes import Cause
from pytest_rig.scenarios.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.scenarios.prefill import require_cold
from pytest_rig.scenarios.scenario import decode_rate, prefill_rate, scenario

TOP = 10
"""How many of the likeliest tokens are kept at each step."""


@dataclass(frozen=True)
class Difference:
    index: int
    tokens: tuple[int | None, int | None]
    gap: float | None
    """Nats by which a side preferred its token to the other's; the larger. None: not even among its likeliest."""
    excerpts: tuple[str, str]

    def shown(self, *sides: str) -> tuple[str, ...]:
        return tuple(f"{side}: {text!r}" for side, text in zip(sides, self.excerpts, strict=True))

    def __str__(self) -> str:
        gap = "beyond the likeliest tokens" if self.gap is None else f"{self.gap:.3f} nats"
        return f"first at token {self.index} ({self.tokens[0]} against {self.tokens[1]}), logprob gap {gap}"


def difference(one: Reply, other: Reply) -> Difference | None:
    if one.text == other.text and one.tokens == other.tokens:
        return None
    index = _shared(one.tokens, other.tokens)
    mine, theirs = (reply.tokens[index] if index < len(reply.tokens) else None for reply in (one, other))
    gaps = [
        top[chosen] - top[rival] if chosen in top and rival in top else None
        for reply, chosen, rival in ((one, mine, theirs), (other, theirs, mine))
        for top in [reply.logprobs[index] if index < len(reply.logprobs) else {}]
        if chosen is not None and rival is not None
    ]
    gap = None if None in gaps or not gaps else max(gap for gap in gaps if gap is not None)
    at = _shared(one.text, other.text)
    return Difference(
        index, (mine, theirs), gap, (one.text[max(0, at - 30) : at + 40], other.text[max(0, at - 30) : at + 40])
    )


def logprob_drift(one: Reply, other: Reply) -> float | None:
    """The most by which the two disagree on a token that both chose, up to their first difference."""
    steps = zip(one.tokens[: _shared(one.tokens, other.tokens)], one.logprobs, other.logprobs, strict=False)
    return max((abs(a[token] - b[token]) for token, a, b in steps if token in a and token in b), default=None)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass
class Greedy(Result):
    answers: dict[str, list[Reply]] = field(default_factory=dict, repr=False)
    """By case, one for each loop."""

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
    refuse_overflow(server, 1, max(len(prompt) for prompt, _ in asked) + generated)
    result = Greedy(f"Greedy answers of {server.launch}")
    slots = range(server.slots - 1, -1, -1) if every_slot else [server.slots - 1]
    cold: list[Reply] = []
    timed: list[Reply] = []
    for loop in range(loops):
        server.trial.say(f"greedy answers of {server.launch}, loop {loop + 1} of {loops}")
        for slot in slots:
            for number, (prompt, is_main) in enumerate(asked, 1):
                case = f"prompt {number} ({len(prompt)} tokens) on slot {slot}"
                options = {"id_slot": slot, "ignore_eos": True, "n_probs": TOP}
                cold.append(server.complete(prompt, generated, cache_prompt=False, **options))
                result.answers.setdefault(f"{case}, cold", []).append(cold[-1])
                timed += cold[-1:] * is_main
                if warm and is_main:
                    again = server.complete(prompt, generated, **options)
                    result.answers.setdefault(f"{case}, warm", []).append(again)
                    result.measure("warm_ttft", again.ttft)
                    if len(prompt) - again.cached > CACHE_SLACK and not result.findings:
                        result.find(Cause.CACHE_NOT_REUSED, f"{case} was to be warm, but {again.cached} were cached")
    if all(require_cold(result, reply) for reply in cold):
        settled = timed[1:] or timed  # the first pays for a GPU's warm-up
        result.measure("prefill_rate", prefill_rate(settled))
        result.measure("ttft", max(reply.ttft or 0.0 for reply in settled))
    result.measure("decode_rate", decode_rate(timed))
    if empty := [case for case, replies in result.answers.items() if not all(reply.text for reply in replies)]:
        result.find(Cause.DEGENERATE_OUTPUT, f"{empty[0]} got an empty reply, which matches nothing")
    result.texts[f"answers of {server.launch}"] = "\n".join(f"{c}: {r[0].text}" for c, r in result.answers.items())
    return result
