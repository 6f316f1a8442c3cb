"""N conversations of M turns, side by side, with growing histories."""

from __future__ import annotations

import bisect
import random
import statistics
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.cache.recall import PROBE_TOKENS, add_transcripts, probe_markers
from pytest_rig.checks.common.conversation import CACHE_SLACK, ChatFormat, Conversation, refuse_overflow, require_slots
from pytest_rig.checks.common.prose import Casting, Marker, filler
from pytest_rig.checks.common.scenario import decode_rate, prefill_rate, scenario
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(
    overlap=Measure("share", Cause.NO_OVERLAP),
    busy_slots=Measure("slots", Cause.NO_OVERLAP),
    decode_per_slot=Measure("t/s"),
    slot_spread=Measure("share"),
    probes=Measure(),
)

_REQUEST = "\nWrite a long story about these people."


@dataclass(frozen=True)
class Turn:
    conversation: int
    turn: int
    depth: int
    cached: int
    prefilled: int
    generated: int
    ttft: float | None
    prefill_rate: float | None
    decode_rate: float | None
    sent: float
    first_token: float
    last_token: float
    """The three times are seconds on the run's axis."""


@dataclass
class Multiturn(Result):
    turns: list[Turn] = field(default_factory=list, repr=False)


def token_overlap(streams: Sequence[Sequence[Reply]]) -> float:
    """The share of tokens that came while another conversation was between its first token and its last.

    Wall-clock overlap says nothing: a request that waits in the queue overlaps the one that is served.
    """
    spans = [[(r.arrivals[0], r.arrivals[-1]) for r in replies if r.arrivals] for replies in streams]

    def is_streaming(index: int, when: float) -> bool:
        at = bisect.bisect_right(spans[index], (when, float("inf"))) - 1
        return at >= 0 and when <= spans[index][at][1]

    shared = [
        any(is_streaming(other, when) for other in range(len(streams)) if other != index)
        for index, replies in enumerate(streams)
        for reply in replies
        for when in reply.arrivals
    ]
    return statistics.fmean(shared) if shared else 0.0


def rates_while_shared(streams: Sequence[Sequence[Reply]]) -> list[float] | None:
    """Each conversation's tokens a second over the spans in which all were decoding; None if there were none.

    The server's own rate for the slot that starts first includes the time that it waits on the others' prefill.
    """
    seconds, tokens = 0.0, [0] * len(streams)
    for turn in (turn for turn in zip(*streams, strict=True) if all(reply.arrivals for reply in turn)):
        start, end = max(reply.arrivals[0] for reply in turn), min(reply.arrivals[-1] for reply in turn)
        seconds += max(0.0, end - start)
        for index, reply in enumerate(turn):
            tokens[index] += sum(start < when <= end for when in reply.arrivals)
    return [count / seconds for count in tokens] if seconds else None


def busy_slots(before: Mapping[str, float], after: Mapping[str, float]) -> float | None:
    """The server's figure is a mean over its lifetime; this is the mean between two readings."""
    steps, mean = "n_decode_total", "n_busy_slots_per_decode"
    if not all(key in counters for key in (steps, mean) for counters in (before, after)):
        return None
    count = after[steps] - before[steps]
    return (after[mean] * after[steps] - before[mean] * before[steps]) / count if count > 0 else None


def _counters(server: Server) -> dict[str, float]:
    try:
        return server.counters()
    except RigFault as fault:
        if fault.finding.cause is not Cause.REQUEST_FAILED:
            raise
        return {}  # no --metrics


@scenario
def multiturn(
    server: Server,
    conversations: int | None = None,
    turns: int | None = None,
    *,
    new_tokens: int | None = None,
    generated: int | None = None,
    late_recall: bool = False,
) -> Multiturn:
    """Each turn plants a marker, gets a long answer, and is then asked for the marker of the conversation next door.

    With `late_recall`, each conversation is at last asked for a number that it was told before its first turn.
    """
    sizes = server.sizes
    is_given = turns or new_tokens or {"turns", "new_tokens"} & sizes.model_fields_set
    count, turns = conversations or sizes.conversations, turns or sizes.turns
    require_slots(server, count)
    new_tokens, generated = new_tokens or sizes.new_tokens, generated or sizes.generated
    rng, format_ = server.test.random("multiturn"), ChatFormat.of(server)
    casting = Casting(rng, server.issued)
    numbers = [casting.number() for _ in range(count)]
    words = [[casting.word() for _ in range(turns)] for _ in range(count)]
    chats = [Conversation(server, format_, slot) for slot in range(count)]
    overhead = _overhead(server, format_, words[-1][-1])
    start = len(format_.start) + chats[0].least_filler(new_tokens) - new_tokens
    start, each = start + (1 + late_recall) * overhead, new_tokens + generated + overhead
    if not is_given:
        turns = min(turns, max(2, (min(server.slot_context, server.context // count) - 1 - start) // each))
    refuse_overflow(server, count, start + turns * each)

    result = Multiturn(f"{count} conversations of {turns} turns")
    answers: list[list[Reply]] = [[] for _ in chats]
    seeds, together = [rng.random() for _ in chats], threading.Barrier(count)

    def talk(index: int) -> None:
        chat, own = chats[index], random.Random(seeds[index])
        if late_recall:
            chat.plant(numbers[index])
        for turn in range(turns):
            marker, foreign = words[index][turn], words[(index + 1) % count][turn]
            chat.markers.append(marker)
            opening, closing = server.tokenize(f"{marker.planting} "), server.tokenize(_REQUEST)
            message = opening + filler(server, own, chat.least_filler(new_tokens)) + closing
            question = server.tokenize(foreign.question)
            together.wait()
            # Sampled, because greedy text that may not end runs into loops even on a healthy build.
            reply = chat.say(message, generated, marker.planting, temperature=0.7, seed=own.randrange(2**31))
            answers[index].append(reply)
            result.turns.append(_turn(server, index, turn, reply))
            server.test.progress("turn", **asdict(result.turns[-1]))
            server.test.say(f"turn {turn + 1} of {turns}")
            together.wait()
            chat.say(question, PROBE_TOKENS, foreign.question, stem=foreign.stems[0])

    def talk_or_release_the_others(index: int) -> None:
        try:
            talk(index)
        except threading.BrokenBarrierError:
            pass  # the one that broke it says why
        except BaseException:
            together.abort()
            raise

    before = _counters(server)
    side_by_side(talk_or_release_the_others, range(count))
    _measure(result, chats, answers, busy_slots(before, _counters(server)))
    if late_recall:
        for chat, number in zip(chats, numbers, strict=True):
            probe_markers(result, chat, {"late": number})
    add_transcripts(result, chats)
    result.turns.sort(key=lambda turn: (turn.turn, turn.conversation))
    result.tables["turns"] = [asdict(turn) for turn in result.turns]
    if short := [turn for turn in result.turns if turn.generated < generated]:
        result.find(Cause.REQUEST_FAILED, f"{len(short)} turns got fewer than the {generated} tokens asked for")
    return result


def _overhead(server: Server, format_: ChatFormat, marker: Marker) -> int:
    """What a turn takes besides its filler and its answer, with a little to spare."""
    texts = f"{marker.planting} {_REQUEST}{marker.question}{marker.stems[0]}"
    glue = len(format_.to_reply) + len(format_.to_answer) + 2 * len(format_.to_user)
    return len(server.tokenize(texts)) + glue + PROBE_TOKENS + 8


def _turn(server: Server, index: int, turn: int, reply: Reply) -> Turn:
    arrivals = reply.arrivals or [reply.sent_at]
    sent, first, last = (round(when - server.test.origin, 4) for when in (reply.sent_at, arrivals[0], arrivals[-1]))
    counts = reply.prompt_length, reply.cached, reply.prefilled, reply.generated
    return Turn(index, turn + 1, *counts, reply.ttft, reply.prefill_rate, reply.decode_rate, sent, first, last)


def _measure(result: Multiturn, chats: list[Conversation], answers: list[list[Reply]], busy: float | None) -> None:
    everything = [reply for replies in answers for reply in replies]
    shared = rates_while_shared(answers) if len(chats) > 1 else None
    rates = shared or [decode_rate(replies) or 0.0 for replies in answers]
    if len(chats) > 1:
        result.measure("overlap", token_overlap(answers))
        result.measure("busy_slots", busy)
        result.measure("slot_spread", 1 - min(rates) / max(rates) if max(rates) else None)
        result.bars["overlap"] = at_least(0.5)
        if busy is None:
            result.notes.append("busy slots are unknown: the server's /metrics does not count them")
        else:
            result.bars["busy_slots"] = at_least(1.1)
    result.measure("decode_per_slot", min(rates) or None)
    result.measure("prefill_rate", prefill_rate(everything))
    result.measure("ttft", statistics.median(reply.ttft or 0.0 for reply in everything))
    result.measure("depth", min(len(chat.history) for chat in chats))
    result.measure("probes", len(everything))
    if later := [reply for replies in answers for reply in replies[1:]]:
        result.measure("reuse", sum(r.cached for r in later) / sum(r.prompt_length for r in later))
    result.measure("reprefilled", max(chat.reprefilled for chat in chats))
    result.bars["reprefilled"] = at_most(CACHE_SLACK)
