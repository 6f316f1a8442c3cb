"""Cold and warm prefill. A prompt that came from the cache is never reported as a rate."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_most
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(warm_ttft=Measure("s"), graphs_reused=Measure(), prompt_tokens=Measure("tokens"))


@dataclass
class Prefill(Result):
    cold: Reply = field(default_factory=Reply, repr=False)
    warm: Reply = field(default_factory=Reply, repr=False)


def require_cold(result: Result, reply: Reply) -> bool:
    if not reply.is_cold:
        counts = f"{reply.cached} of its {reply.prompt_length} tokens were cached and {reply.prefilled} processed"
        result.find(Cause.NOT_COLD, f"a request that must be cold was not: {counts}")
    return reply.is_cold


def warm_prompt(server: Server, prompt: Sequence[int], cold: Reply) -> list[int]:
    """The same again; or, where the server cannot wind its cache back, the prompt with its answer."""
    if server.caching.rolls_back:
        return list(prompt)
    return [*prompt, *(cold.tokens if len(cold.tokens) == cold.generated else server.tokenize(cold.text))]


def reprefilled(server: Server, prompt: Sequence[int], warm: Reply) -> int:
    """Of the cold prompt's tokens, those that the server should have kept and did not."""
    return max(0, len(prompt) - warm.cached) if server.caching.keeps(len(prompt)) else 0


def graphs_reused(server: Server, reports: int = 0) -> tuple[int, int]:
    """The count, and how often it was logged. The line may come a moment after the reply."""
    if server.attached:
        return 0, 0
    reading, end = server.log.reading, time.monotonic() + 0.5
    server.log.catch_up()
    while reading.graph_reports < reports and time.monotonic() < end:
        time.sleep(0.01)
    return reading.graphs_reused or 0, reading.graph_reports


@scenario
def prefill(server: Server, tokens: int | None = None, generated: int | None = None) -> Prefill:
    """One prompt, cold and then again. A request before it takes the cost of a GPU's first batch."""
    tokens, generated = tokens or server.sizes.prompt, generated or server.sizes.generated
    refuse_overflow(server, 1, tokens + generated * (1 if server.caching.rolls_back else 2))
    rng = server.test.random("prefill")
    slot = {} if server.attached else {"id_slot": 0}
    server.complete(prose.prompt(server, rng, min(tokens, 512)), 1, cache_prompt=False, **slot)
    prompt = prose.prompt(server, rng, tokens)
    graphs_before, reports = graphs_reused(server)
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
    if reports:
        result.measure("graphs_reused", graphs_reused(server, reports + 2)[0] - graphs_before)
    result.texts |= {"cold reply": cold.text, "warm reply": warm.text}
    return result
