"""Greedy answers, and how two of them differ.

A healthy build repeats a greedy answer exactly if the request runs alone and finds the same tokens in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_rig.checks.common.conversation import CACHE_SLACK, on_slot, refuse_overflow
from pytest_rig.checks.common.prefill import reprefilled, require_cold, warm_prompt
from pytest_rig.checks.common.scenario import decode_rate, prefill_rate, scenario
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Result
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server


@dataclass(frozen=True)
class Difference:
    """The first token at which two replies differ."""

    index: int
    tokens: tuple[int | str | None, int | str | None]
    """Each reply's token there. None if that reply has already ended."""
    gap: float | None
    """By how many nats a side preferred its own token to the other side's: the larger of the two sides' figures.

    None if one side did not even list the other's token among its likeliest.
    """
    excerpts: tuple[str, str]
    """Each reply's text around the difference."""

    def shown(self, *sides: str) -> tuple[str, ...]:
        """The two excerpts as lines of evidence, labelled with the names of the two sides."""
        return tuple(f"{side}: {text!r}" for side, text in zip(sides, self.excerpts, strict=True))

    def __str__(self) -> str:
        gap = "beyond the likeliest tokens" if self.gap is None else f"{self.gap:.3f} nats"
        return f"first at token {self.index} ({self.tokens[0]!r} against {self.tokens[1]!r}), logprob gap {gap}"


class _Steps(NamedTuple):
    """A reply, token by token. Tokens are either all ids or all pieces of text."""

    tokens: Sequence[Any]
    logprobs: Sequence[Mapping[Any, float]]
    """The likeliest tokens at each step."""

    def token_at(self, index: int) -> Any:
        """The token at this step, or None past the end of the reply."""
        return self.tokens[index] if index < len(self.tokens) else None

    def gap_at(self, index: int, one: Any, other: Any) -> float | None:
        """How many nats lie between two tokens at this step. None unless both are among the likeliest."""
        likeliest = self.logprobs[index] if index < len(self.logprobs) else {}
        if one not in likeliest or other not in likeliest:
            return None
        return abs(likeliest[one] - likeliest[other])


def _comparable_steps(one: Reply, other: Reply) -> tuple[_Steps, _Steps]:
    """The steps of both replies: by token id, or by text if either build gives no ids."""
    lacks_ids = any(reply.pieces and not reply.tokens for reply in (one, other))
    if lacks_ids:
        return _Steps(one.pieces, one.piece_logprobs), _Steps(other.pieces, other.piece_logprobs)
    return _Steps(one.tokens, one.logprobs), _Steps(other.tokens, other.logprobs)


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the longest prefix that two sequences have in common."""
    for index, (left, right) in enumerate(zip(one, other, strict=False)):
        if left != right:
            return index
    return min(len(one), len(other))


def difference(one: Reply, other: Reply) -> Difference | None:
    """Where two replies first differ, or None if they have the same tokens and text."""
    left, right = _comparable_steps(one, other)
    if one.text == other.text and left.tokens == right.tokens:
        return None
    index = shared_start(left.tokens, right.tokens)
    tokens = (left.token_at(index), right.token_at(index))
    left_gap = left.gap_at(index, *tokens)
    right_gap = right.gap_at(index, *tokens)
    gap = None if left_gap is None or right_gap is None else max(left_gap, right_gap)

    character = shared_start(one.text, other.text)
    around = slice(max(0, character - 30), character + 40)
    return Difference(index, tokens, gap, (one.text[around], other.text[around]))


def logprob_drift(one: Reply, other: Reply) -> float | None:
    """The largest difference between the two replies' logprobs of a token, over the tokens that they start with.

    None if they share no first token, or give no logprobs.
    """
    left, right = _comparable_steps(one, other)
    shared = left.tokens[: shared_start(left.tokens, right.tokens)]
    drifts = []
    for token, left_logprobs, right_logprobs in zip(shared, left.logprobs, right.logprobs, strict=False):
        if token in left_logprobs and token in right_logprobs:
            drifts.append(abs(left_logprobs[token] - right_logprobs[token]))
    return max(drifts, default=None)


def lacks_logprobs(reply: Reply, index: int) -> bool:
    """Whether the reply has a token at this step, but no logprobs for it. That is so for a speculative draft."""
    return index < len(reply.piece_logprobs) and not reply.piece_logprobs[index]


def fill_in_logprobs(server: Server, prompt: Sequence[int], reply: Reply, index: int) -> None:
    """Asks the server for the logprobs of one step of a reply, and writes them into the reply.

    The step is asked for as the first token of a new answer, because a first token is never drafted.
    """
    earlier = reply.tokens[:index] if reply.tokens else server.tokenize("".join(reply.pieces[:index]))
    step = server.complete([*prompt, *earlier], 1, cache_prompt=False, ignore_eos=True, n_probs=TOP_TOKENS)
    if step.piece_logprobs:
        reply.logprobs[index] = step.logprobs[0]
        reply.piece_logprobs[index] = step.piece_logprobs[0]


def distance(server: Server, prompt: Sequence[int], one: Reply, other: Reply) -> float:
    """How far apart two replies to one prompt are, in nats: the larger of their drift and their gap.

    It is infinite if the gap cannot be measured. The server is asked only for logprobs that the replies lack.
    """
    drift = logprob_drift(one, other) or 0.0
    differs = difference(one, other)
    if differs is None:
        return drift
    for reply in (one, other):
        if lacks_logprobs(reply, differs.index):
            fill_in_logprobs(server, prompt, reply, differs.index)
    rescored = difference(one, other)
    if rescored is None or rescored.gap is None:
        return math.inf
    return max(drift, rescored.gap)


@dataclass
class Greedy(Result):
    """One server's greedy answers. A case is one prompt, cold or warm, as in "prompt 1 (512 tokens), cold"."""

    answers: dict[str, list[Reply]] = field(default_factory=dict, repr=False)
    """By case, one reply for each loop."""
    prompts: dict[str, Sequence[int]] = field(default_factory=dict, repr=False)
    """By case."""

    def add_answer(self, case: str, prompt: Sequence[int], reply: Reply) -> None:
        self.answers.setdefault(case, []).append(reply)
        self.prompts[case] = prompt

    @property
    def unrepeatable(self) -> dict[str, Difference]:
        """The cases in which a later loop got another answer than the first, each with the difference."""
        found = {}
        for case, (first, *later) in self.answers.items():
            for reply in later:
                if differs := difference(first, reply):
                    found[case] = differs
        return found


@dataclass
class _Asker:
    """Sends the requests of `greedy`, and keeps the replies from which its metrics and findings are made."""

    server: Server
    result: Greedy
    generated: int
    cold: list[Reply] = field(default_factory=list)
    """The replies to all requests that had to be cold."""
    timed: list[Reply] = field(default_factory=list)
    """Those cold replies whose speed is recorded."""
    cache_misses: list[tuple[int, str]] = field(default_factory=list)
    """For each warm request that was prefilled again: how many tokens were lost, and a description."""

    def _complete(self, prompt: Sequence[int], n_predict: int, slot: int, **options: Any) -> Reply:
        options |= on_slot(self.server, slot)
        return self.server.complete(prompt, n_predict, ignore_eos=True, n_probs=TOP_TOKENS, **options)

    def ask_cold(self, case: str, prompt: Sequence[int], slot: int) -> Reply:
        """Asks with the cache off, and records the answer."""
        reply = self._complete(prompt, self.generated, slot, cache_prompt=False)
        self.cold.append(reply)
        self.result.add_answer(f"{case}, cold", prompt, reply)
        return reply

    def ask_warm(self, case: str, prompt: Sequence[int], slot: int, cold: Reply) -> None:
        """Asks again right after the `cold` reply, so that the cache must be used, and records the answer."""
        kind = "warm" if self.server.caching.rolls_back else "continued"
        again = warm_prompt(self.server, prompt, cold)
        reply = self._complete(again, self.generated, slot)
        self.result.add_answer(f"{case}, {kind}", again, reply)
        self.result.measure("warm_ttft", reply.ttft)
        lost = reprefilled(self.server, prompt, reply)
        if lost > CACHE_SLACK:
            self.cache_misses.append((lost, f"{case} should have been warm, but {reply.cached} tokens were cached"))
        if len(self.timed) == 1:
            # Does the server ignore `cache_prompt: false`? That shows only while the prompt is in the slot, and a
            # server that clears idle slots has dropped it by the next loop.
            self.cold.append(self._complete(prompt, 1, slot, cache_prompt=False))

    def finish(self) -> None:
        """Adds the rates, and the findings on the cache and on empty replies, to the result."""
        result = self.result
        if self.cache_misses:
            lost_tokens = sum(lost for lost, _ in self.cache_misses)
            first_miss = self.cache_misses[0][1]
            result.find(Cause.CACHE_NOT_REUSED, first_miss, key="warm-prompt-prefilled-again", size=lost_tokens)
        if require_cold(result, *self.cold):
            settled = self.timed[1:] or self.timed  # the first request pays for a GPU's warm-up
            result.measure("prefill_rate", prefill_rate(settled))
            result.measure("ttft", max(reply.ttft or 0.0 for reply in settled))
        result.measure("decode_rate", decode_rate(self.timed))

        empty_cases = []
        for case, replies in result.answers.items():
            empty_cases += [case for reply in replies if not reply.text]
        if empty_cases:
            message = f"{empty_cases[0]} got an empty reply, which cannot be compared with anything"
            result.find(Cause.DEGENERATE_OUTPUT, message, key="empty-replies", size=len(empty_cases))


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
    """Asks each prompt `loops` times with the cache off, and returns the answers of `generated` tokens each.

    With `warm`, each of `prompts` is also asked from the cache. The `cold_only` prompts never are, and are not timed.
    The last slot is used, as by the request that proved the server ready; `every_slot` goes on to the others.
    """
    # Where the cache cannot be wound back, the warm prompt holds the cold answer too.
    answers_in_context = 2 if warm and not server.caching.rolls_back else 1
    longest = max(len(prompt) for prompt in (*prompts, *cold_only))
    refuse_overflow(server, 1, longest + generated * answers_in_context)

    result = Greedy(f"Greedy answers of {server.launch}")
    asker = _Asker(server, result, generated)
    slots = list(reversed(range(server.slots))) if every_slot else [server.slots - 1]
    for loop in range(1, loops + 1):
        server.test.say(f"greedy answers of {server.launch}, loop {loop} of {loops}")
        for slot in slots:
            for number, prompt in enumerate((*prompts, *cold_only), 1):
                case = f"prompt {number} ({len(prompt)} tokens)"
                if every_slot:
                    case += f" on slot {slot}"
                cold = asker.ask_cold(case, prompt, slot)
                is_cold_only = number > len(prompts)
                if is_cold_only:
                    continue
                asker.timed.append(cold)
                if warm:
                    asker.ask_warm(case, prompt, slot, cold)
    asker.finish()
    result.texts[f"answers of {server.launch}"] = "\n".join(answer_lines(result))
    return result


def answer_lines(result: Greedy) -> list[str]:
    """One line for each case, with its first answer."""
    return [f"{case}: {replies[0].text}" for case, replies in result.answers.items()]
