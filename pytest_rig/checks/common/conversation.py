"""A chat that is kept as token ids.

Rendering a growing history anew would let the template rewrite it (reasoning models' templates drop earlier thinking),
and then a cache miss would prove nothing. So the template is asked once for what it puts between turns.

Like a real client, it leaves the choice of a slot to the server, which may move an idle conversation to host memory
and bring it back elsewhere; a request that named its old slot would find that empty. Only the opening names one, so
that it cannot take the place of another conversation whose template it shares.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.checks.common.prose import Marker
from pytest_rig.core.outcomes import Cause, NotApplicable, RigFault, unfit
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

CACHE_SLACK = 8
"""Tokens that a healthy server processes again: 1, or 4 with a recurrent model."""


@dataclass(frozen=True)
class ChatFormat:
    start: list[int]
    to_reply: list[int]
    """From a user's words to where the model speaks freely."""
    to_answer: list[int]
    """From a user's words to a finished answer, past any thinking."""
    to_user: list[int]

    @classmethod
    def of(cls, server: Server) -> ChatFormat:
        words = ["@@first@@", "@@second@@", "@@third@@"]
        messages = [{"role": r, "content": w} for r, w in zip(("user", "assistant", "user"), words, strict=True)]
        rest, parts = server.apply_template(messages, {"enable_thinking": False}), []
        for word in words:
            part, found, rest = rest.partition(word)
            if not found:
                raise unfit(Cause.BAD_MODEL, "the model's chat template drops turns; give one with --chat-template")
            parts.append(part)
        start, to_answer, to_user = parts
        return cls(server.tokenize(start, first=True), *map(server.tokenize, (rest, to_answer, to_user)))


@dataclass
class Conversation:
    server: Server
    format: ChatFormat
    slot: int
    """Where it opens."""
    history: list[int] = field(default_factory=list)
    held: int = 0
    """How much of the history the server has been sent, and should still hold."""
    markers: list[Marker] = field(default_factory=list)
    planted_until: dict[Marker, int] = field(default_factory=dict)
    """Where in the history each planted marker ends."""
    replies: list[Reply] = field(default_factory=list)
    reprefilled: int = 0
    """The most tokens that one turn had processed again."""
    transcript: list[str] = field(default_factory=list)

    def _with(self, words: Sequence[int], stem: str | None) -> list[int]:
        opening = self.format.to_reply if stem is None else self.format.to_answer + self.server.tokenize(stem)
        return [*self.history, *(self.format.to_user if self.history else self.format.start), *words, *opening]

    def _send(self, prompt: list[int], n_predict: int, label: str, **options: Any) -> Reply:
        place = {} if self.held else {"id_slot": self.slot}
        reply = self.server.complete(prompt, n_predict, **{"ignore_eos": True} | place | options)
        self.replies.append(reply)
        self.transcript.append(f"[{len(prompt)} tokens, {reply.cached} cached] {label}\n  -> {reply.text}")
        return reply

    def lost(self, reply: Reply) -> int:
        """How much of what it should have held the server processed again."""
        return self.held - reply.cached if self.server.caching.keeps(self.held) else 0

    def least_filler(self, wanted: int) -> int:
        """A server takes a conversation for another's sequel if most of it is the template's opening."""
        return wanted if self.held else max(wanted, len(self.format.start))

    def script(self, words: Sequence[int], answer: str) -> None:
        """Adds a turn whose answer we write. The server sees it with the next request."""
        self.history = self._with(words, answer)

    def plant(self, marker: Marker) -> None:
        self.markers.append(marker)
        self.transcript.append(marker.planting)
        self.script(self.server.tokenize(marker.planting), "Got it, I will remember that.")
        self.planted_until[marker] = len(self.history)

    def flush(self) -> Reply:
        """Has the server process the history as it stands."""
        return self._advance(self.history, 1, "(history)", keep_reply=False)

    def say(self, words: Sequence[int], n_predict: int, label: str, stem: str | None = None, **options: Any) -> Reply:
        """Adds a turn that the model answers."""
        return self._advance(self._with(words, stem), n_predict, label, **options)

    def _advance(self, prompt: list[int], n_predict: int, label: str, keep_reply: bool = True, **options: Any) -> Reply:
        reply = self._send(prompt, n_predict, label, **options)
        self.reprefilled = max(self.reprefilled, self.lost(reply))
        self.history, self.held = prompt, len(prompt)
        if keep_reply:
            whole = len(reply.tokens) == reply.generated
            self.history = prompt + (reply.tokens if whole else self.server.tokenize(reply.text))
        return reply

    def branch(self, question: str, n_predict: int, stem: str | None = None, **options: Any) -> Reply:
        """Asks without adding to the history."""
        prompt = self._with(self.server.tokenize(question), stem)
        return self._send(prompt, n_predict, f"{question} {stem or ''}", **options)

    def prepare(self, question: str) -> None:
        """Has the server process all of `branch(question)` but its last token."""
        self._send(self._with(self.server.tokenize(question), None)[:-1], 1, f"(ahead of) {question}")

    def ask_each(self, questions: Sequence[tuple[str, str]], n_predict: int) -> list[Reply]:
        """Questions with the stems of their answers. The history stays as it is.

        Each branches from it. Where the server cannot wind its cache back, each goes on from the one before.
        """
        if self.server.caching.rolls_back:
            return [self.branch(question, n_predict, stem) for question, stem in questions]
        onward = dataclasses.replace(self)
        return [onward.say(self.server.tokenize(q), n_predict, f"{q} {stem}", stem) for q, stem in questions]

    def leaks(self) -> list[str]:
        """Markers of other conversations, running or finished, in this one's replies. A model can guess a number."""
        foreign = [value for value in self.server.issued - {m.value for m in self.markers} if not value.isdigit()]
        return [
            f"slot {self.slot} said {value!r}, which it was never told: {reply.text[:120]!r}"
            for reply in self.replies
            for value in sorted(value for value in foreign if value in reply.text.lower())
        ]


def on_slot(server: Server, slot: int) -> dict[str, Any]:
    """The request option that picks a slot, or no option for an attached server.

    An attached server may be production. A request that names a slot overwrites the conversation that a user has there.
    """
    return {} if server.attached else {"id_slot": slot}


def require_slots(server: Server, conversations: int) -> None:
    """The boot has shown that the server has the slots that its launch asks for."""
    if server.slots < conversations:
        raise NotApplicable(f"needs {conversations} slots at once, and the launch has {server.slots}")


def that_fit(server: Server, lengths: Sequence[int], more: int) -> list[int]:
    """Leaves out the default `lengths` that a slot cannot hold with `more` tokens. The rig's own all stay."""
    if "lengths" in server.sizes.model_fields_set or tuple(lengths) != server.sizes.lengths:
        return list(lengths)
    if too_long := [str(length) for length in lengths if length + more >= server.slot_context]:
        server.test.notes.append(f"a slot is too small for prompts of {' or '.join(too_long)} tokens")
    return [length for length in lengths if length + more < server.slot_context] or list(lengths)


def refuse_overflow(server: Server, conversations: int, length: int) -> None:
    """Before any traffic: a server may truncate or shift instead of saying no."""
    at_once = min(conversations, server.slots)
    if length >= server.slot_context or length * at_once >= server.context:
        room = min(server.slot_context, server.context // at_once)
        message = f"the workload needs {length} tokens a slot and there are {room}; raise -c, or lower the `sizes`"
        raise RigFault.of(Cause.CONTEXT_OVERFLOW, message, "server")
