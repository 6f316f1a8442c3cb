"""How a server answers, and how fast, at the end of long histories."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.cache.multiturn import token_overlap
from pytest_rig.checks.cache.recall import Histories, add_transcripts, check_leaks, histories_on
from pytest_rig.checks.common.conversation import Conversation, refuse_overflow
from pytest_rig.checks.common.greedy import difference
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.runtime.server import Server

measures(unequal_repeats=Measure(cause=Cause.PARITY_BROKEN))

_QUESTION = "Write a short story about one of the people I told you about."
_ROOM_TO_ASK = 64
"""Tokens, for the question and the template around it."""


@scenario
def answers_at_depth(server: Server, histories: Histories | None = None) -> Result:
    """Asks all conversations an open question at once, for the speed; then each twice more alone, for equality.

    Only the two repeats are compared, because batched and freshly prefilled answers differ harmlessly from them.
    """
    chats = histories_on(server, histories).chats
    generated = server.sizes.generated
    refuse_overflow(server, len(chats), max(chat.held for chat in chats) + generated + _ROOM_TO_ASK)
    result = Result("Open answers at depth")
    server.test.say("open answers at depth")

    for chat in chats:
        chat.prepare(_QUESTION)  # so that no slot's prefill falls into another's decode
    together = side_by_side(lambda chat: chat.branch(_QUESTION, generated, ignore_eos=False), chats)
    result.measure("depth", min(reply.prompt_length for reply in together))
    slowest_rate = min(reply.decode_rate or 0.0 for reply in together)
    result.measure("decode_per_slot", slowest_rate or None)
    if len(chats) > 1:
        result.measure("overlap", token_overlap([[reply] for reply in together]))
        result.bars["overlap"] = at_least(0.5)

    _check_repeats(result, chats, generated)
    check_leaks(result, chats)
    add_transcripts(result, chats)
    return result


def _check_repeats(result: Result, chats: Sequence[Conversation], generated: int) -> None:
    """Asks each conversation the question twice, and adds to the result whether the two answers are equal."""
    unequal = []
    for chat in chats:
        first = chat.branch(_QUESTION, generated, n_probs=TOP_TOKENS, ignore_eos=False)
        second = chat.branch(_QUESTION, generated, n_probs=TOP_TOKENS, ignore_eos=False)
        slot = f"slot {chat.slot}"
        if not first.text.strip():
            result.find(Cause.DEGENERATE_OUTPUT, f"{slot} gave an empty answer", key=f"empty-answer[{slot}]")
        if first.cached != second.cached:
            # The checkpoints of a recurrent or sliding-window model can cause this on any build.
            message = (
                f"{slot} had {first.cached}, then {second.cached} tokens cached, so its answers cannot be compared"
            )
            doubt = Finding(
                None, message, key="repeats-cached-differently", suspects=Cause.CACHE_NOT_REUSED, may_be_the_model=True
            )
            result.findings.append(doubt)
        elif differs := difference(first, second):
            unequal.append(f"{slot}: {differs}")
    result.measure("unequal_repeats", len(unequal))
    result.bars["unequal_repeats"] = at_most(0)
    result.on_miss["unequal_repeats"] = Finding(Cause.PARITY_BROKEN, "a repeat differs", SERVER, tuple(unequal))
