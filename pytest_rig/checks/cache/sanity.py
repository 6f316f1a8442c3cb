"""Three requests that show a server is fit to serve. They name no slot and erase nothing."""

from __future__ import annotations

import random

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import ChatFormat, refuse_overflow
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.server import Server

measures(probe_prefill_rate=Measure("t/s", Cause.SLOWER), probe_decode_rate=Measure("t/s", Cause.SLOWER))

_GENERATED = 32
_QUESTION = "\nWrite a short story about one of these people."


@scenario
def sanity(server: Server, tokens: int = 512) -> Result:
    """Sends a cold chat request; the same again, which must come from the cache; and a new one, for the speed."""
    chat_format = ChatFormat.of(server)

    def chat_prompt(rng: random.Random) -> list[int]:
        message = prose.filler(server, rng, tokens) + server.tokenize(_QUESTION)
        return chat_format.start + message + chat_format.to_reply

    prompt = chat_prompt(server.test.random("sanity"))
    unique = chat_prompt(random.Random())  # unseeded, so that it is new to the server even if the seed is reused
    refuse_overflow(server, 1, len(prompt) + _GENERATED)
    cold = server.complete(prompt, _GENERATED, cache_prompt=False)
    warm = server.complete(prompt, _GENERATED)
    probe = server.complete(unique, _GENERATED, cache_prompt=False, ignore_eos=True)

    result = Result("Sanity check", bars={"reuse": at_least(0.95)})
    result.texts = {"cold answer": cold.text, "warm answer": warm.text, "probe's answer": probe.text}
    empty = [reply for reply in (cold, warm, probe) if not reply.text.strip()]
    if empty:
        result.find(Cause.DEGENERATE_OUTPUT, "an answer is empty", key="empty-replies", size=len(empty))
    if require_cold(result, cold):
        result.measure("ttft", cold.ttft)
    result.measure("reuse", warm.cached / len(prompt))
    result.measure("warm_ttft", warm.ttft)
    if require_cold(result, probe):
        result.measure("probe_prefill_rate", probe.prefill_rate)
    result.measure("probe_decode_rate", probe.decode_rate)
    return result
