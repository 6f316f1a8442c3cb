"""A slot that is saved, erased and restored goes on exactly as it would have."""

from __future__ import annotations

import math

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.greedy import difference, distance, logprob_drift
from pytest_rig.checks.common.rounding import IN_OTHER_CELLS, rounding_behind
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_most
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP
from pytest_rig.runtime.server import Server

measures(restored_tokens=Measure("tokens"), restore_drift=Measure("nats", Cause.KV_LOST))

_MORE = 8
_PREFILLS_AGAIN = (
    "without --swa-full, llama.cpp prefills a restored slot of a sliding-window model again; "
    "the restore was judged by saving the slot once more, and not by its answer"
)


def _saved_digest(server: Server) -> str:
    state = server.save_state(0)
    try:
        return state.digest()
    finally:
        state.remove()


@scenario
def state_round_trip(server: Server, tokens: int | None = None) -> Result:
    tokens, generated = tokens or server.sizes.prompt, server.sizes.generated
    refuse_overflow(server, 1, tokens + _MORE + generated)
    prompt = prose.prompt(server, server.test.random("round trip"), tokens + _MORE)
    server.complete(prompt[:tokens], 1, id_slot=0, cache_prompt=False)
    saved = server.save_state(0)
    digest = saved.digest() if int(server.log.reading.settings.get("n_swa", 0)) else None
    direct = server.complete(prompt, generated, id_slot=0, ignore_eos=True, n_probs=TOP)
    server.erase(0)
    restored = server.slot_action(0, "restore", saved.name)["n_restored"]
    is_whole = saved.holds(tokens) and restored == saved.tokens
    is_intact = digest and digest == _saved_digest(server)
    saved.remove()
    resumed = server.complete(prompt, generated, id_slot=0, ignore_eos=True, n_probs=TOP)

    result = Result("Save, erase and restore", texts={"direct": direct.text, "after the restore": resumed.text})
    result.measure("restored_tokens", restored)
    if server.caching.window and resumed.cached != tokens:
        result.notes.append(_PREFILLS_AGAIN)
        if not is_whole or not is_intact:
            problem = f"of {tokens} tokens, {restored} were restored, and the slot then saves another state"
            result.find(Cause.KV_LOST, problem)
    elif direct.cached != tokens:
        result.find(Cause.CACHE_NOT_REUSED, f"{direct.cached} of {tokens} tokens were reused even without a restore")
    elif not is_whole or resumed.cached != tokens:
        result.find(Cause.KV_LOST, f"of {tokens} tokens, {restored} were restored and {resumed.cached} then reused")
    elif not direct.text:
        result.find(Cause.DEGENERATE_OUTPUT, "the continuation is empty, which matches nothing")
    elif is_intact and 0 < (moved := distance(server, prompt, direct, resumed)) < math.inf:
        result.notes.append("a sliding window is restored into other cells, which round otherwise; its state is intact")
        result.measure("restore_drift", moved)
        result.bars["restore_drift"] = at_most(IN_OTHER_CELLS + rounding_behind(server, prompt))
    elif differs := difference(direct, resumed):
        result.find(
            Cause.KV_LOST,
            f"the restored slot goes on differently: {differs}",
            lines=differs.shown("direct", "restored"),
        )
    else:
        result.measure("restore_drift", logprob_drift(direct, resumed))
        result.bars["restore_drift"] = at_most(0.01)
        result.on_miss["restore_drift"] = Finding(Cause.KV_LOST, "the same tokens, but from another state", "server")
    return result
