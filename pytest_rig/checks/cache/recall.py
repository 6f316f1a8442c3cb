"""Marker recall: the proof that a long history is still in the KV cache, and still readable.

Right answers alone prove nothing: a server that lost its cache prefills the history again and answers perfectly. So a
probe counts only if the server says that the marker came from its cache.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common.conversation import CACHE_SLACK, ChatFormat, Conversation, refuse_overflow, require_slots
from pytest_rig.checks.common.prose import Marker, MarkerSource, filler
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(recall=Measure("of 5", Cause.KV_LOST), cold_recall=Measure("of 5"))

PROBE_TOKENS = 8
"""The length of the answer to a probe."""
_LATE = 0.8
"""How far into the history the late marker lies."""
_ROOM_TO_ASK = 256
"""Tokens, for a probe that branches from the history."""
_LEAST_DEPTH = 224
"""Tokens. That holds both markers, and a few turns between them."""
_PROBES = 10
_TOKENS_A_QUESTION = 40


@dataclass(frozen=True)
class Probe:
    """One question for a marker, and its answer."""

    slot: int
    marker: str
    """Which one: "early" or "late"."""
    expected: str
    answer: str
    cached: int
    cold_answer: str | None = None
    """The answer with the cache off. It is asked for only after a miss."""

    @property
    def hit(self) -> bool:
        return self.expected in self.answer.lower()

    @property
    def cold_hit(self) -> bool:
        return self.expected in (self.cold_answer or "").lower()


@dataclass
class Histories(Result):
    depth: int = 0
    chats: list[Conversation] = field(default_factory=list, repr=False)


@dataclass
class Recall(Result):
    probes: list[Probe] = field(default_factory=list, repr=False)


class _Question(NamedTuple):
    name: str
    marker: Marker
    stem: str


@scenario
def plant(server: Server, depth: int | None = None, conversations: int | None = None) -> Histories:
    """Grows a history of `depth` tokens on each slot, turn by turn, with an early word and a late number in it."""
    return _grow_histories(server, depth, conversations)


@scenario
def recall(server: Server, histories: Histories | None = None) -> Recall:
    """Asks each history for both of its markers. Plants the histories first, unless they are given."""
    histories = histories_on(server, histories)
    result = Recall("Marker recall")
    result.metrics = {name: histories.metrics[name] for name in ("depth", "reprefilled")}
    result.bars = {"reprefilled": histories.bars["reprefilled"]}
    server.test.say("probing the markers")
    for chat in histories.chats:
        early, late = chat.markers
        result.probes += probe_markers(result, chat, {"early": early, "late": late})
    check_leaks(result, histories.chats)
    add_transcripts(result, histories.chats)
    return result


def histories_on(server: Server, histories: Histories | None) -> Histories:
    """The given histories if they were planted on this server. Otherwise plants new ones of the same sizes."""
    if histories is None:
        return _grow_histories(server, None, None)
    if histories.chats[0].server is server:
        return histories
    return _grow_histories(server, histories.depth, len(histories.chats))


def _grow_histories(server: Server, depth: int | None, conversations: int | None) -> Histories:
    """Does the work of `plant` without recording a result, so that another scenario can use it.

    None stands for the value in the cell's `sizes`, or less where the allowance or a slot is too small for that.
    """
    # Where the cache cannot be wound back, the probes follow one another and all stay in the context.
    room_for_probes = _ROOM_TO_ASK if server.caching.rolls_back else 4 * _ROOM_TO_ASK
    count = conversations or _histories_that_fit(server, depth or server.sizes.depth, room_for_probes)
    require_slots(server, count)
    depth = depth or _depth_that_fits(server, count, room_for_probes)
    refuse_overflow(server, count, depth + room_for_probes)

    rng = server.test.random("recall")
    chat_format = ChatFormat.of(server)
    markers = MarkerSource(rng, server.issued)
    chats = [Conversation(server, chat_format, slot) for slot in range(count)]
    # These are drawn before the threads start, so that a seed always gives the same histories.
    contents = [(markers.word(), markers.number(), random.Random(rng.random())) for _ in chats]

    def grow(chat: Conversation) -> None:
        early, late, filler_rng = contents[chat.slot]
        chat.plant(early)
        _add_filler(chat, filler_rng, until=int(depth * _LATE), depth=depth)
        chat.plant(late)
        _add_filler(chat, filler_rng, until=depth, depth=depth)

    side_by_side(grow, chats)
    result = Histories(f"{count} histories of {depth} tokens", depth=depth, chats=chats)
    result.bars["reprefilled"] = at_most(CACHE_SLACK)
    result.measure("depth", min(chat.held for chat in chats))
    result.measure("reprefilled", max(chat.reprefilled for chat in chats))
    return result


def _seconds_for_a_history(server: Server, depth: int) -> float:
    turns = depth // max(server.sizes.new_tokens, depth // 32)
    return server.allowance.seconds_for(depth + _PROBES * _TOKENS_A_QUESTION, turns + _PROBES * PROBE_TOKENS)


def _histories_that_fit(server: Server, depth: int, room_for_probes: int) -> int:
    """How many histories to grow. Where time is short, one deep history shows more than two shallow ones."""
    count = min(server.sizes.conversations, server.slots)
    is_cramped = server.context // count <= _LEAST_DEPTH + room_for_probes
    if is_cramped and "conversations" not in server.sizes.model_fields_set:
        return 1
    while count > 1 and count * _seconds_for_a_history(server, depth) > server.allowance.seconds:
        count -= 1
    return count


def _depth_that_fits(server: Server, count: int, room_for_probes: int) -> int:
    """How deep `count` histories can grow. A depth that the rig has set is not cut to the slots."""
    wanted = depth = server.sizes.depth
    # A model that goes back to checkpoints needs its depth, or each probe would prefill the late marker again.
    if server.allowance.is_limited and not _goes_back_to_checkpoints(server):
        while depth > _LEAST_DEPTH and count * _seconds_for_a_history(server, depth) > server.allowance.seconds:
            depth = depth * 3 // 4
    if "depth" not in server.sizes.model_fields_set:
        room = min(server.slot_context, server.context // count) - room_for_probes - 1
        depth = min(depth, room)
    return max(depth, min(wanted, _LEAST_DEPTH))


def _goes_back_to_checkpoints(server: Server) -> bool:
    return not server.attached and bool(server.caching.window or server.log.reading.is_recurrent)


def _add_filler(chat: Conversation, rng: random.Random, until: int, depth: int) -> None:
    """Sends turns of filler, at least one, until the history has `until` tokens of its final `depth`."""
    server = chat.server
    tokens_a_turn = max(server.sizes.new_tokens, depth // 32)
    while True:
        missing = until - len(chat.history)
        length = chat.least_filler(max(8, min(tokens_a_turn, missing)))
        chat.script(filler(server, rng, length), "I see.")
        reply = chat.flush()
        server.test.progress("history", slot=chat.slot, depth=chat.held, prefill_rate=reply.prefill_rate)
        server.test.say(f"history at {chat.held} of {depth} tokens")
        if len(chat.history) >= until:
            return


def probe_markers(result: Result, chat: Conversation, markers: Mapping[str, Marker]) -> list[Probe]:
    """Asks five times for each of the markers, which are by name. Adds the scores to the result; returns the probes."""
    questions = []
    for name, marker in markers.items():
        questions += [_Question(name, marker, stem) for stem in marker.stems]
    replies = chat.ask_each([(question.marker.question, question.stem) for question in questions], PROBE_TOKENS)
    _check_answered_from_the_cache(result, chat, questions, replies)

    probes = []
    for (name, marker, stem), reply in zip(questions, replies, strict=True):
        cold_answer = None
        if marker.value not in reply.text.lower():
            cold_answer = chat.branch(marker.question, PROBE_TOKENS, stem, cache_prompt=False).text
        probes.append(Probe(chat.slot, name, marker.value, reply.text, reply.cached, cold_answer))
    for name, marker in markers.items():
        own_probes = [probe for probe in probes if probe.marker == name]
        _score(result, f"slot {chat.slot} {name}", own_probes, chat, marker)
    return probes


def _check_answered_from_the_cache(
    result: Result, chat: Conversation, questions: Sequence[_Question], replies: Sequence[Reply]
) -> None:
    """Adds a finding if the server prefilled the history, or a marker, again in order to answer the probes."""
    slot = f"slot {chat.slot}"
    lost = chat.lost(replies[0])  # only the very first probe can show it, because that fills the cache again
    if lost > CACHE_SLACK:
        was_never_kept = chat.reprefilled > CACHE_SLACK
        cause = Cause.CACHE_NOT_REUSED if was_never_kept else Cause.KV_LOST
        message = f"{slot} no longer held {lost} of its history's {chat.held} tokens, and prefilled them again"
        result.find(cause, message, key=f"history-prefilled-again[{slot}]", size=lost)
        return
    for question, reply in zip(questions, replies, strict=True):
        if reply.cached < chat.planted_until[question.marker]:
            # A recurrent or sliding-window model goes back to a checkpoint, which may lie before the marker.
            message = f"{slot} prefilled a marker again between probes; a greater depth avoids that"
            key = "marker-prefilled-between-probes"
            result.findings.append(
                Finding(None, message, key=key, suspects=Cause.CACHE_NOT_REUSED, may_be_the_model=True)
            )
            return


def _score(result: Result, label: str, probes: Sequence[Probe], chat: Conversation, marker: Marker) -> None:
    """Adds the number of hits among one marker's probes, and works out what it would mean if they are too few.

    A corrupt cache misses warm and hits cold. A weak model misses even on a short history, which decides nothing.
    """
    misses = [probe for probe in probes if not probe.hit]
    hits = len(probes) - len(misses)
    result.measure("recall", hits, of=label)
    result.bars["recall"] = at_least(4)
    if not misses:
        return

    cold_hits = sum(probe.cold_hit for probe in misses)
    result.measure("cold_recall", hits + cold_hits, of=label)
    lines = tuple(f"expected {miss.expected!r}; warm {miss.answer!r}, cold {miss.cold_answer!r}" for miss in misses[:3])
    if cold_hits >= min(2, len(misses)):
        message = f"a cold replay scores {hits + cold_hits}, so the cache is at fault"
        meaning = Finding(Cause.KV_LOST, message, SERVER, lines)
    elif _recalls_from_a_short_history(chat, marker):
        message = (
            "a short history scores 5, so the build loses old context even when cold, "
            "or the model does not reach this far"
        )
        meaning = Finding(Cause.BAR_MISSED, message, SERVER, lines)
    else:
        message = "neither a cold replay nor a short history helps: the model is too weak to tell"
        key = "model-too-weak-to-recall"
        meaning = Finding(None, message, lines=lines, key=key, suspects=Cause.KV_LOST, may_be_the_model=True)
    result.on_miss[f"recall[{label}]"] = meaning


def _recalls_from_a_short_history(chat: Conversation, marker: Marker) -> bool:
    """Whether the model answers all five probes in a new conversation that holds nothing but the marker."""
    short = Conversation(chat.server, chat.format, chat.slot)
    short.plant(marker)
    for stem in marker.stems:
        reply = short.branch(marker.question, PROBE_TOKENS, stem, cache_prompt=False)
        if marker.value not in reply.text.lower():
            return False
    return True


def check_leaks(result: Result, chats: Sequence[Conversation]) -> None:
    """Adds the number of other conversations' markers in these conversations' replies, with a bar of none."""
    leaks = [leak for chat in chats for leak in chat.leaks()]
    result.measure("leaks", len(leaks))
    result.bars["leaks"] = at_most(0)
    result.on_miss["leaks"] = Finding(Cause.LEAK, "text crossed between conversations", SERVER, tuple(leaks[:3]))


def add_transcripts(result: Result, chats: Sequence[Conversation]) -> None:
    """Attaches each conversation's transcript to the result."""
    for chat in chats:
        result.texts[f"conversation on slot {chat.slot}"] = "\n".join(chat.transcript)
