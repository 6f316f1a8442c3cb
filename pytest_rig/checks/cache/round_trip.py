"""A slot that is saved, erased and restored must go on exactly as it would have."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.greedy import difference, distance, logprob_drift
from pytest_rig.checks.common.prefill import prompt_and_answer
from pytest_rig.checks.common.rounding import IN_OTHER_CELLS, rounding_behind
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(restored_tokens=Measure("tokens"), restore_drift=Measure("nats", Cause.KV_LOST))

_NEW_TOKENS = 8
"""How many tokens the prompt has beyond those that are saved."""


@dataclass(frozen=True)
class _RoundTrip:
    """What happened when one slot was saved, erased and restored."""

    tokens: int
    """How many were saved."""
    prompt: list[int]
    """The saved tokens, and a few more."""
    direct: Reply
    """The answer to the prompt before the slot was erased."""
    resumed: Reply
    """The answer to the prompt after the slot was restored."""
    restored: int
    """How many tokens the server says it restored."""
    is_complete: bool
    """The server says that it saved and restored all the tokens."""
    saves_the_same: bool
    """The restored slot saves the very same file again. This is tried only for a sliding-window model."""


@scenario
def state_round_trip(server: Server, tokens: int | None = None) -> Result:
    """Saves a slot of `tokens` tokens, and compares its answer with the answer that it gives after a restore."""
    server.require_ownership()  # slot 0 is overwritten and erased
    usual_tokens, generated = prompt_and_answer(server, prompts=1, answers=2)
    tokens = tokens or usual_tokens
    refuse_overflow(server, 1, tokens + _NEW_TOKENS + generated)
    trip = _save_and_restore(server, tokens, generated)
    result = Result("Save, erase and restore")
    result.texts = {"direct": trip.direct.text, "after the restore": trip.resumed.text}
    result.measure("restored_tokens", trip.restored)

    if server.caching.window and trip.resumed.cached != tokens:
        _judge_by_the_file(result, trip)
    elif obstacle := _why_not_comparable(trip):
        result.findings.append(obstacle)
    else:
        _judge_by_the_answers(result, server, trip)
    return result


def _save_and_restore(server: Server, tokens: int, generated: int) -> _RoundTrip:
    """Fills slot 0 and saves it, gets an answer, erases and restores the slot, and gets the answer again."""
    prompt = prose.prompt(server, server.test.random("round trip"), tokens + _NEW_TOKENS)
    server.complete(prompt[:tokens], 1, id_slot=0, cache_prompt=False)
    saved = server.save_state(0)
    has_window = int(server.log.reading.settings.get("n_swa", 0)) > 0
    # Taken at once, so that damage to the file before the restore shows too.
    digest_when_saved = saved.digest() if has_window else None
    direct = server.complete(prompt, generated, id_slot=0, ignore_eos=True, n_probs=TOP_TOKENS)

    server.erase(0)
    restored = server.slot_action(0, "restore", saved.name)["n_restored"]
    saves_the_same = has_window and digest_when_saved == _digest_of_slot(server)
    saved.remove()
    resumed = server.complete(prompt, generated, id_slot=0, ignore_eos=True, n_probs=TOP_TOKENS)
    is_complete = saved.holds(tokens) and restored == saved.tokens
    return _RoundTrip(tokens, prompt, direct, resumed, restored, is_complete, saves_the_same)


def _digest_of_slot(server: Server) -> str:
    """The digest of the file that slot 0 saves now."""
    state = server.save_state(0)
    try:
        return state.digest()
    finally:
        state.remove()


def _judge_by_the_file(result: Result, trip: _RoundTrip) -> None:
    """For a server that prefills a restored slot again, so that its answer says nothing about the restore."""
    result.notes.append(
        "without --swa-full, llama.cpp prefills a restored slot of a sliding-window model again; "
        "the restore was judged by saving the slot once more, and not by its answer"
    )
    message = f"of {trip.tokens} tokens, {trip.restored} were restored"
    if not trip.is_complete:
        result.find(Cause.KV_LOST, message, key="restore-incomplete", size=max(1, abs(trip.tokens - trip.restored)))
    elif not trip.saves_the_same:
        result.find(Cause.KV_LOST, f"{message}, and the slot then saves another state", key="restored-state-differs")


def _why_not_comparable(trip: _RoundTrip) -> Finding | None:
    """A finding if the two answers did not both come from the whole saved state, or say nothing; else None."""
    tokens = trip.tokens
    if trip.direct.cached != tokens:
        message = f"{trip.direct.cached} of {tokens} tokens were reused even without a restore"
        size = abs(tokens - trip.direct.cached)
        return Finding(Cause.CACHE_NOT_REUSED, message, SERVER, key="prompt-not-reused", size=size, cut_short=True)
    if not trip.is_complete or trip.resumed.cached != tokens:
        message = f"of {tokens} tokens, {trip.restored} were restored and {trip.resumed.cached} then reused"
        key = "restored-state-not-reused" if trip.is_complete else "restore-incomplete"
        size = max(1, abs(tokens - trip.restored), abs(tokens - trip.resumed.cached))
        return Finding(Cause.KV_LOST, message, SERVER, key=key, size=size)
    if not trip.direct.text:
        message = "the continuation is empty, so it cannot be compared"
        return Finding(Cause.DEGENERATE_OUTPUT, message, SERVER, key="empty-continuation", cut_short=True)
    return None


def _judge_by_the_answers(result: Result, server: Server, trip: _RoundTrip) -> None:
    """Requires the same answer after the restore. Only a sliding window that is provably intact may round otherwise."""
    direct, resumed = trip.direct, trip.resumed
    moved = distance(server, trip.prompt, direct, resumed)
    if trip.saves_the_same and 0 < moved < math.inf:
        result.notes.append("a sliding window is restored into other cells, which round otherwise; its state is intact")
        result.measure("restore_drift", moved)
        result.bars["restore_drift"] = at_most(IN_OTHER_CELLS + rounding_behind(server, trip.prompt))
    elif differs := difference(direct, resumed):
        message = f"the restored slot goes on differently: {differs}"
        lines = differs.shown("direct", "restored")
        # A gap beyond the likeliest tokens has no figure, and is a worse fault than any that has one.
        if math.isinf(moved):
            result.find(Cause.KV_LOST, message, lines=lines, key="restored-answer-unrelated")
        else:
            result.find(Cause.KV_LOST, message, lines=lines, key="restored-answer-differs", size=moved)
    else:
        result.measure("restore_drift", logprob_drift(direct, resumed))
        result.bars["restore_drift"] = at_most(0.01)
        result.on_miss["restore_drift"] = Finding(Cause.KV_LOST, "the same tokens, but from another state", SERVER)
