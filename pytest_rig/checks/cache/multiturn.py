"""Several conversations side by side, turn after turn, with growing histories."""

from __future__ import annotations

import bisect
import math
import random
import statistics
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.cache.recall import PROBE_TOKENS, add_transcripts, check_leaks, probe_markers
from pytest_rig.checks.common.conversation import CACHE_SLACK, ChatFormat, Conversation, refuse_overflow, require_slots
from pytest_rig.checks.common.prose import Marker, MarkerSource, filler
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
_TOKENS_AROUND_A_TURN = 80
"""About as many as its markers, its questions and the template add."""
_SECONDS_BETWEEN_REQUESTS = 0.4
"""Of one turn. Where slots share a cache, the server moves the idle ones to host memory and back at each request."""

Streams = Sequence[Sequence[Reply]]
"""For each conversation, its replies in order."""


@dataclass(frozen=True)
class Turn:
    """One row of the table of turns. `sent`, `first_token` and `last_token` are seconds since the run began."""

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

    @classmethod
    def of(cls, conversation: int, turn: int, reply: Reply, origin: float) -> Turn:
        """The row for a reply. `origin` is when the run began, on the monotonic clock."""
        arrivals = reply.arrivals or [reply.sent_at]
        return cls(
            conversation=conversation,
            turn=turn,
            depth=reply.prompt_length,
            cached=reply.cached,
            prefilled=reply.prefilled,
            generated=reply.generated,
            ttft=reply.ttft,
            prefill_rate=reply.prefill_rate,
            decode_rate=reply.decode_rate,
            sent=round(reply.sent_at - origin, 4),
            first_token=round(arrivals[0] - origin, 4),
            last_token=round(arrivals[-1] - origin, 4),
        )


@dataclass
class Multiturn(Result):
    turns: list[Turn] = field(default_factory=list, repr=False)


@dataclass
class _Talker:
    """Leads one conversation, on a thread of its own."""

    chat: Conversation
    rng: random.Random
    new_tokens: int
    generated: int
    answers: list[Reply] = field(default_factory=list)
    """The long answer of each turn."""
    rows: list[Turn] = field(default_factory=list)

    def talk(self, own_words: Sequence[Marker], foreign_words: Sequence[Marker], in_step: threading.Barrier) -> None:
        """Takes one turn for each of its own words. `in_step` makes all conversations send at the same moment."""
        try:
            for own, foreign in zip(own_words, foreign_words, strict=True):
                self._take_turn(own, foreign, in_step, turns=len(own_words))
        except threading.BrokenBarrierError:
            pass  # another conversation has failed, and raises the reason
        except BaseException:
            in_step.abort()  # or the others would wait for this one forever
            raise

    def _take_turn(self, own: Marker, foreign: Marker, in_step: threading.Barrier, turns: int) -> None:
        """Tells its own marker and gets a long answer; then asks for another conversation's marker."""
        chat = self.chat
        server = chat.server
        chat.markers.append(own)
        padding = filler(server, self.rng, chat.least_filler(self.new_tokens))
        message = server.tokenize(f"{own.planting} ") + padding + server.tokenize(_REQUEST)
        question = server.tokenize(foreign.question)

        in_step.wait()
        # Sampled, because greedy text that may not end runs into loops even on a healthy build.
        reply = chat.say(message, self.generated, own.planting, temperature=0.7, seed=self.rng.randrange(2**31))
        self.answers.append(reply)
        row = Turn.of(chat.slot, len(self.answers), reply, server.test.origin)
        self.rows.append(row)
        server.test.progress("turn", **asdict(row))
        server.test.say(f"turn {row.turn} of {turns}")

        in_step.wait()
        chat.say(question, PROBE_TOKENS, foreign.question, stem=foreign.stems[0])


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
    """Runs conversations side by side, and measures their overlap, their speed, the cache's reuse and any leaks.

    Each turn tells a marker, gets a long answer, and then asks for the marker of the next conversation. With
    `late_recall`, each conversation is finally asked for a number that it was told before its first turn.
    """
    sizes = server.sizes
    is_length_chosen = bool(turns or new_tokens or {"turns", "new_tokens"} & sizes.model_fields_set)
    count = conversations or sizes.conversations
    new_tokens = new_tokens or sizes.new_tokens
    generated = generated or sizes.generated
    turns = turns or _turns_in_time(server, count, new_tokens, generated)
    require_slots(server, count)

    rng = server.test.random("multiturn")
    chat_format = ChatFormat.of(server)
    chats = [Conversation(server, chat_format, slot) for slot in range(count)]
    markers = MarkerSource(rng, server.issued)
    numbers = [markers.number() for _ in chats]
    words = []
    for _ in chats:
        words.append([markers.word() for _ in range(turns)])

    overhead = _turn_overhead(server, chat_format, words[-1][-1])
    tokens_a_turn = new_tokens + generated + overhead
    extra_first_filler = chats[0].least_filler(new_tokens) - new_tokens
    tokens_once = len(chat_format.start) + extra_first_filler + overhead * (2 if late_recall else 1)
    if not is_length_chosen:
        room = min(server.slot_context, server.context // count) - 1
        turns_that_fit = (room - tokens_once) // tokens_a_turn
        turns = min(turns, max(2, turns_that_fit))
    refuse_overflow(server, count, tokens_once + turns * tokens_a_turn)

    if late_recall:
        for chat, number in zip(chats, numbers, strict=True):
            chat.plant(number)
    talkers = [_Talker(chat, random.Random(rng.random()), new_tokens, generated) for chat in chats]
    in_step = threading.Barrier(count)

    def talk(index: int) -> None:
        neighbour = (index + 1) % count
        talkers[index].talk(words[index][:turns], words[neighbour][:turns], in_step)

    counters_before = _counters(server)
    side_by_side(talk, range(count))
    busy = busy_slots(counters_before, _counters(server))

    result = Multiturn(f"{count} conversations of {turns} turns")
    answers = [talker.answers for talker in talkers]
    _measure_speed(result, answers, busy)
    _measure_cache(result, chats, answers)
    if late_recall:
        for chat, number in zip(chats, numbers, strict=True):
            probe_markers(result, chat, {"late": number})
    check_leaks(result, chats)
    add_transcripts(result, chats)
    _add_turns(result, talkers, generated)
    return result


def _turns_in_time(server: Server, conversations: int, new_tokens: int, generated: int) -> int:
    """The cell's turns, or as many as fit the allowance. It takes two to show that the cache is reused."""
    # The conversations decode together, though each a little more slowly than it would alone.
    steps = (generated + PROBE_TOKENS) * (3 + conversations) / 4
    a_turn = server.allowance.seconds_for(conversations * (new_tokens + _TOKENS_AROUND_A_TURN), steps)
    a_turn += _SECONDS_BETWEEN_REQUESTS
    turns = server.sizes.turns
    while turns > 2 and turns * a_turn > server.allowance.seconds:
        turns -= 1
    return turns


def _turn_overhead(server: Server, chat_format: ChatFormat, marker: Marker) -> int:
    """How many tokens a turn takes besides its filler and its long answer, with a few to spare."""
    texts = f"{marker.planting} {_REQUEST}{marker.question}{marker.stems[0]}"
    template = len(chat_format.to_reply) + len(chat_format.to_answer) + 2 * len(chat_format.to_user)
    return len(server.tokenize(texts)) + template + PROBE_TOKENS + 8


def _counters(server: Server) -> dict[str, float]:
    """The counters of the server's /metrics. Empty if it was started without `--metrics`."""
    try:
        return server.counters()
    except RigFault as fault:
        if fault.finding.cause is not Cause.REQUEST_FAILED:
            raise
        return {}


def _add_turns(result: Multiturn, talkers: Sequence[_Talker], generated: int) -> None:
    """Adds the table of turns, and a finding if some answers had fewer than `generated` tokens."""
    for talker in talkers:
        result.turns += talker.rows
    result.turns.sort(key=lambda turn: (turn.turn, turn.conversation))
    result.tables["turns"] = [asdict(turn) for turn in result.turns]
    short = [turn for turn in result.turns if turn.generated < generated]
    if short:
        message = f"{len(short)} turns got fewer than the {generated} tokens asked for"
        missing_tokens = sum(generated - turn.generated for turn in short)
        result.find(Cause.REQUEST_FAILED, message, key="short-answers", size=missing_tokens)


def _measure_speed(result: Multiturn, answers: Streams, busy: float | None) -> None:
    """Adds the rates; and for several conversations, how much they overlapped and how evenly they were served."""
    rates = [decode_rate(replies) or 0.0 for replies in answers]
    if len(answers) > 1:
        rates = rates_while_shared(answers) or rates
        result.measure("overlap", token_overlap(answers))
        result.bars["overlap"] = at_least(0.5)
        if busy is None:
            result.notes.append("busy slots are unknown: the server's /metrics does not count them")
        else:
            result.measure("busy_slots", busy)
            result.bars["busy_slots"] = at_least(1.1)
        if max(rates):
            result.measure("slot_spread", 1 - min(rates) / max(rates))
    result.measure("decode_per_slot", min(rates) or None)
    all_answers = [reply for replies in answers for reply in replies]
    result.measure("prefill_rate", prefill_rate(all_answers))
    result.measure("ttft", statistics.median(reply.ttft or 0.0 for reply in all_answers))


def _measure_cache(result: Multiturn, chats: Sequence[Conversation], answers: Streams) -> None:
    """Adds how deep the conversations got, and how much of their histories came from the cache."""
    result.measure("depth", min(len(chat.history) for chat in chats))
    result.measure("probes", sum(map(len, answers)))
    later_answers = [reply for replies in answers for reply in replies[1:]]
    if later_answers:
        cached = sum(reply.cached for reply in later_answers)
        sent = sum(reply.prompt_length for reply in later_answers)
        result.measure("reuse", cached / sent)
    result.measure("reprefilled", max(chat.reprefilled for chat in chats))
    result.bars["reprefilled"] = at_most(CACHE_SLACK)


def token_overlap(streams: Streams) -> float:
    """The share of tokens that came while another conversation was between a reply's first token and its last.

    Overlap by the wall clock would say nothing, since a request that waits in the queue overlaps the one being served.
    """
    spans = [_streaming_spans(replies) for replies in streams]
    overlapping = 0
    total = 0
    for index, replies in enumerate(streams):
        spans_of_others = spans[:index] + spans[index + 1 :]
        for reply in replies:
            for arrival in reply.arrivals:
                total += 1
                if any(_is_within(other, arrival) for other in spans_of_others):
                    overlapping += 1
    return overlapping / total if total else 0.0


def _streaming_spans(replies: Sequence[Reply]) -> list[tuple[float, float]]:
    """When each reply's first and last token came."""
    return [(reply.arrivals[0], reply.arrivals[-1]) for reply in replies if reply.arrivals]


def _is_within(spans: list[tuple[float, float]], moment: float) -> bool:
    """Whether the moment lies in one of the spans, which must be in order and apart."""
    started = bisect.bisect_right(spans, (moment, math.inf))
    if not started:
        return False
    _, end = spans[started - 1]
    return moment <= end


def rates_while_shared(streams: Streams) -> list[float] | None:
    """Each conversation's tokens a second over the spans in which all were decoding; None if there were none.

    The server's own rate would not do: for the slot that starts first, it includes the wait for the others' prefill.
    """
    seconds = 0.0
    tokens = [0] * len(streams)
    for replies_of_turn in zip(*streams, strict=True):
        if not all(reply.arrivals for reply in replies_of_turn):
            continue
        start = max(reply.arrivals[0] for reply in replies_of_turn)
        end = min(reply.arrivals[-1] for reply in replies_of_turn)
        seconds += max(0.0, end - start)
        for index, reply in enumerate(replies_of_turn):
            tokens[index] += sum(start < arrival <= end for arrival in reply.arrivals)
    return [count / seconds for count in tokens] if seconds else None


def busy_slots(before: Mapping[str, float], after: Mapping[str, float]) -> float | None:
    """The mean number of busy slots in a decode step, between two readings of the server's counters.

    None if the server lacks the counters, or took no step. Its own figure is a mean over its whole lifetime.
    """
    steps = "n_decode_total"
    mean = "n_busy_slots_per_decode"
    for counters in (before, after):
        if steps not in counters or mean not in counters:
            return None
    new_steps = after[steps] - before[steps]
    if new_steps <= 0:
        return None
    return (after[mean] * after[steps] - before[mean] * before[steps]) / new_steps
