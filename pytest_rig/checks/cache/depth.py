"""How a server answers, and how fast, at the end of long histories."""

from __future__ import annotations

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.cache.multiturn import token_overlap
from pytest_rig.checks.cache.recall import Histories, add_transcripts, histories_on
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.greedy import difference
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP
from pytest_rig.runtime.server import Server

measures(unequal_repeats=Measure(cause=Cause.PARITY_BROKEN))

_QUESTION = "Write a short story about one of the people I told you about."
_ROOM_TO_ASK = 64


@scenario
def answers_at_depth(server: Server, histories: Histories | None = None) -> Result:
    """An open question to all conversations at once, for the speed; then twice more to each alone, for equality.

    Only the repeats are compared, because batched and freshly prefilled answers differ harmlessly from them.
    """
    chats, generated = histories_on(server, histories).chats, server.sizes.generated
    refuse_overflow(server, len(chats), max(chat.held for chat in chats) + generated + _ROOM_TO_ASK)
    result = Result("Open answers at depth", bars={"unequal_repeats": at_most(0)})
    server.test.say("open answers at depth")
    for chat in chats:
        chat.prepare(_QUESTION)  # so that no slot's prefill falls into another's decode
    together = side_by_side(lambda chat: chat.branch(_QUESTION, generated, ignore_eos=False), chats)
    result.measure("depth", min(reply.prompt_length for reply in together))
    result.measure("decode_per_slot", min(reply.decode_rate or 0.0 for reply in together) or None)
    if len(chats) > 1:
        result.measure("overlap", token_overlap([[reply] for reply in together]))
        result.bars["overlap"] = at_least(0.5)
    unequal = []
    for chat in chats:
        first, second = (chat.branch(_QUESTION, generated, n_probs=TOP, ignore_eos=False) for _ in range(2))
        if not first.text.strip():
            result.find(Cause.DEGENERATE_OUTPUT, f"slot {chat.slot} gave an empty answer")
        if first.cached != second.cached:
            result.find(
                None, f"slot {chat.slot} had {first.cached}, then {second.cached} tokens cached: no like repeats"
            )
        elif differs := difference(first, second):
            unequal.append(f"slot {chat.slot}: {differs}")
    result.measure("unequal_repeats", len(unequal))
    result.on_miss["unequal_repeats"] = Finding(Cause.PARITY_BROKEN, "a repeat differs", "server", tuple(unequal))
    add_transcripts(result, chats)
    return result
