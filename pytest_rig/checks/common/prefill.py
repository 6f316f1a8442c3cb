"""Cold and warm prefill. A prompt that came from the cache is never reported as a rate."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, on_slot, refuse_overflow, tokens_of
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_most
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(warm_ttft=Measure("s"), graphs_reused=Measure(), prompt_tokens=Measure("tokens"))

_LEAST_PROMPT = 160
_LEAST_ANSWER = 16
"""Tokens. A shorter reply has no decode rate that could be judged."""


@dataclass
class Prefill(Result):
    cold: Reply = field(default_factory=Reply, repr=False)
    warm: Reply = field(default_factory=Reply, repr=False)


def require_cold(result: Result, *replies: Reply) -> bool:
    """Returns whether the server processed the whole prompt of each reply, and adds a finding if it did not.

    The finding's size is the share of the prompts' tokens that were not processed.
    """
    not_cold = [reply for reply in replies if not reply.is_cold]
    if not not_cold:
        return True
    first = not_cold[0]
    counts = f"{first.cached} of its {first.prompt_length} tokens were cached and {first.prefilled} processed"
    skipped = sum(max(reply.cached, abs(reply.prompt_length - reply.prefilled)) for reply in not_cold)
    share = skipped / max(1, sum(reply.prompt_length for reply in replies))
    result.find(Cause.NOT_COLD, f"a request that must be cold was not: {counts}", key="not-cold", size=share)
    return False


def warm_prompt(server: Server, prompt: Sequence[int], cold: Reply) -> list[int]:
    """A prompt that the server must find in its cache, right after it has answered `prompt` with `cold`.

    That is the same prompt again; or, if the server cannot wind its cache back, the prompt with its answer.
    """
    if server.caching.rolls_back:
        return list(prompt)
    return [*prompt, *tokens_of(server, cold)]


def reprefilled(server: Server, prompt: Sequence[int], warm: Reply) -> int:
    """How many tokens of the cold `prompt` the server should have had in its cache for `warm`, and did not."""
    if not server.caching.keeps(len(prompt)):
        return 0
    return max(0, len(prompt) - warm.cached)


def graphs_reused(server: Server, reports: int = 0) -> tuple[int, int]:
    """The log's count of reused graphs, and how many lines have reported it. Both are 0 for an attached server.

    A line may come a moment after its reply, so this waits up to half a second until there are `reports` of them.
    """
    if server.attached:
        return 0, 0
    reading = server.log.reading
    deadline = time.monotonic() + 0.5
    server.log.catch_up()
    while reading.graph_reports < reports and time.monotonic() < deadline:
        time.sleep(0.01)
    return reading.graphs_reused or 0, reading.graph_reports


def prompt_and_answer(server: Server, *, prompts: int, answers: int) -> tuple[int, int]:
    """The lengths of a prompt and of an answer: the cell's, or less if so many of each do not fit the allowance."""
    prompt, generated = server.sizes.prompt, server.sizes.generated
    seconds = server.allowance.seconds_for(prompts * prompt, answers * generated)
    if seconds <= server.allowance.seconds:
        return prompt, generated
    share = server.allowance.seconds / seconds
    shorter_prompt = max(_LEAST_PROMPT, int(share * prompt))
    shorter_answer = max(_LEAST_ANSWER, int(share * generated))
    return min(prompt, shorter_prompt), min(generated, shorter_answer)


@scenario
def prefill(server: Server, tokens: int | None = None, generated: int | None = None) -> Prefill:
    """Sends one prompt cold, for the speed, and then again, to see that the cache is reused."""
    usual_tokens, usual_generated = prompt_and_answer(server, prompts=2, answers=2)
    tokens = tokens or usual_tokens
    generated = generated or usual_generated
    answers_in_context = 1 if server.caching.rolls_back else 2  # see `warm_prompt`
    refuse_overflow(server, 1, tokens + generated * answers_in_context)
    rng = server.test.random("prefill")
    slot = on_slot(server, 0)
    # A GPU's first batch is far slower than the later ones, so it is not the one that is timed.
    server.complete(prose.prompt(server, rng, min(tokens, 512)), 1, cache_prompt=False, **slot)

    prompt = prose.prompt(server, rng, tokens)
    graphs_before, reports_before = graphs_reused(server)
    server.test.say(f"prefill of {tokens} tokens")
    cold = server.complete(prompt, generated, ignore_eos=True, cache_prompt=False, **slot)
    # No `cache_prompt`: the server's own setting is under test.
    warm = server.complete(warm_prompt(server, prompt, cold), generated, ignore_eos=True, **slot)

    result = Prefill(f"Prefill of {tokens} tokens", cold=cold, warm=warm, bars={"reprefilled": at_most(CACHE_SLACK)})
    result.measure("prompt_tokens", tokens)
    if require_cold(result, cold):
        result.measure("prefill_rate", cold.prefill_rate)
        result.measure("ttft", cold.ttft)
    result.measure("decode_rate", cold.decode_rate)
    result.measure("reuse", min(1, warm.cached / tokens))
    result.measure("reprefilled", reprefilled(server, prompt, warm))
    result.measure("warm_ttft", warm.ttft)
    if reports_before:
        graphs_after, _ = graphs_reused(server, reports_before + 2)
        result.measure("graphs_reused", graphs_after - graphs_before)
    result.texts |= {"cold reply": cold.text, "warm reply": warm.text}
    return result
