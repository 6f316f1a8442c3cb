"""Marker recall: the proof that a long history is still in the KV cache, and still readable.

Right answers alone prove nothing: a server that lost its cache prefills the history again and answers perfectly. So a
probe counts only if the server says that the marker came from its cache.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common.conversation import CACHE_SLACK, ChatFormat, Conversation, refuse_overflow, require_slots
from pytest_rig.checks.common.prose import Casting, Marker, filler
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.server import Server

measures(recall=Measure("of 5", Cause.KV_LOST), cold_recall=Measure("of 5"))

PROBE_TOKENS = 8
_LATE = 0.8
"""How far into the history the late marker lies."""
_ROOM_TO_ASK = 256


@dataclass(frozen=True)
class Probe:
    slot: int
    marker: str
    expected: str
    answer: str
    cached: int
    cold_answer: str | None = None
    """Asked for only after a miss."""

    @property
    def hit(self) -> bool:
        return self.expected in self.answer.lower()


@dataclass
class Histories(Result):
    depth: int = 0
    chats: list[Conversation] = field(default_factory=list, repr=False)


@dataclass
class Recall(Result):
    probes: list[Probe] = field(default_factory=list, repr=False)


@scenario
def plant(server: Server, depth: int | None = None, conversations: int | None = None) -> Histories:
    """Grows a history of `depth` tokens on each slot, turn by turn, with an early word and a late number in it."""
    return _grow(server, depth, conversations)


def histories_on(server: Server, histories: Histories | None) -> Histories:
    """Those given, if they are this server's; else new ones like them."""
    if histories and histories.chats[0].server is server:
        return histories
    return _grow(server, histories.depth if histories else None, len(histories.chats) if histories else None)


def _grow(server: Server, depth: int | None, conversations: int | None) -> Histories:
    depth = depth or server.sizes.depth
    count = conversations or min(server.sizes.conversations, server.slots)
    require_slots(server, count)
    refuse_overflow(server, count, depth + _ROOM_TO_ASK * (1 if server.caching.rolls_back else 4))
    rng, format_ = server.test.random("recall"), ChatFormat.of(server)
    casting = Casting(rng, server.issued)
    casts = [(casting.word(), casting.number(), random.Random(rng.random())) for _ in range(count)]
    chats = [Conversation(server, format_, slot) for slot in range(count)]
    step = max(server.sizes.new_tokens, depth // 32)

    def grow(chat: Conversation) -> None:
        early, late, own = casts[chat.slot]
        for marker, end in ((early, int(depth * _LATE)), (late, depth)):
            chat.plant(marker)
            while True:
                length = chat.least_filler(max(8, min(step, end - len(chat.history))))
                chat.script(filler(server, own, length), "I see.")
                reply = chat.flush()
                server.test.progress("history", slot=chat.slot, depth=chat.held, prefill_rate=reply.prefill_rate)
                server.test.say(f"history at {chat.held} of {depth} tokens")
                if len(chat.history) >= end:
                    break

    side_by_side(grow, chats)
    result = Histories(f"{count} histories of {depth} tokens", depth=depth, chats=chats)
    result.bars["reprefilled"] = at_most(CACHE_SLACK)
    result.measure("depth", min(chat.held for chat in chats))
    result.measure("reprefilled", max(chat.reprefilled for chat in chats))
    return result


def probe_markers(result: Result, chat: Conversation, markers: Mapping[str, Marker]) -> list[Probe]:
    """Five probes a marker, each branching from the same history. Only the very first can show a lost cache."""
    asked = [(name, marker, stem) for name, marker in markers.items() for stem in marker.stems]
    replies = chat.ask_each([(marker.question, stem) for _, marker, stem in asked], PROBE_TOKENS)
    if (lost := chat.lost(replies[0])) > CACHE_SLACK:
        message = (
            f"slot {chat.slot} no longer held {lost} of its history's {chat.held} tokens, and prefilled them again"
        )
        result.find(Cause.CACHE_NOT_REUSED if chat.reprefilled > CACHE_SLACK else Cause.KV_LOST, message)
    elif any(reply.cached < chat.planted_until[marker] for (_, marker, _), reply in zip(asked, replies, strict=True)):
        result.find(None, f"slot {chat.slot} prefilled a marker again between probes; a greater depth avoids that")

    probes = []
    for (name, marker, stem), reply in zip(asked, replies, strict=True):
        probe = Probe(chat.slot, name, marker.value, reply.text, reply.cached)
        if not probe.hit:
            cold = chat.branch(marker.question, PROBE_TOKENS, stem, cache_prompt=False)
            probe = Probe(chat.slot, name, marker.value, reply.text, reply.cached, cold.text)
        probes.append(probe)
    for name in markers:
        _score(result, f"slot {chat.slot} {name}", [p for p in probes if p.marker == name], chat, markers[name])
    return probes


def _can_recall_at_all(chat: Conversation, marker: Marker) -> bool:
    """From a history that holds nothing but the marker."""
    short = Conversation(chat.server, chat.format, chat.slot)
    short.plant(marker)
    replies = (short.branch(marker.question, PROBE_TOKENS, stem, cache_prompt=False) for stem in marker.stems)
    return all(marker.value in reply.text.lower() for reply in replies)


def _score(result: Result, label: str, probes: Sequence[Probe], chat: Conversation, marker: Marker) -> None:
    """A corrupt cache misses warm and hits cold. A weak model misses even on a short history, which decides nothing."""
    misses = [probe for probe in probes if not probe.hit]
    hits, mended = len(probes) - len(misses), sum(p.expected in (p.cold_answer or "").lower() for p in misses)
    result.measure("recall", hits, of=label)
    result.bars["recall"] = at_least(4)
    if misses:
        result.measure("cold_recall", hits + mended, of=label)
        lines = tuple(f"expected {p.expected!r}; warm {p.answer!r}, cold {p.cold_answer!r}" for p in misses[:3])
        if mended >= min(2, len(misses)):
            meaning = Finding(
                Cause.KV_LOST, f"a cold replay scores {hits + mended}, so the cache is at fault", "server"
            )
        elif _can_recall_at_all(chat, marker):
            doubt = "the build loses old context even when cold, or the model does not reach this far"
            meaning = Finding(Cause.BAR_MISSED, f"a short history scores 5, so {doubt}", "server")
        else:
            doubt = "neither a cold replay nor a short history helps: the model is too weak to tell"
            meaning = Finding(None, doubt, suspects=Cause.KV_LOST)
        result.on_miss[f"recall[{label}]"] = dataclasses.replace(meaning, lines=lines)


def add_transcripts(result: Result, chats: Sequence[Conversation]) -> None:
    """And what leaked into them."""
    leaks = [leak for chat in chats for leak in chat.leaks()]
    result.measure("leaks", len(leaks))
    result.bars["leaks"] = at_most(0)
    result.on_miss["leaks"] = Finding(Cause.LEAK, "text crossed between conversations", "server", tuple(leaks[:3]))
    for chat in chats:
        result.texts[f"conversation on slot {chat.slot}"] = "\n".join(chat.transcript)


@scenario
def recall(server: Server, histories: Histories | None = None) -> Recall:
    """Asks each history for both of its markers. Plants the histories first, unless they are given."""
    histories = histories_on(server, histories)
    result = Recall("Marker recall")
    result.metrics = {name: histories.metrics[name] for name in ("depth", "reprefilled")}
    result.bars = {"reprefilled": histories.bars["reprefilled"]}
    server.test.say("probing the markers")
    for chat in histories.chats:
        result.probes += probe_markers(result, chat, dict(zip(("early", "late"), chat.markers, strict=True)))
    add_transcripts(result, histories.chats)
    return result
