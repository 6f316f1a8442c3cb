"""A chat that is kept as token ids, and whether a workload fits the server.

Rendering a growing history anew would let the template rewrite it (reasoning models' templates drop earlier thinking),
and then a cache miss would prove nothing. So the template is asked once for what it puts between turns.

Like a real client, a conversation leaves the choice of a slot to the server, which may move an idle one to host memory
and bring it back elsewhere; a request that named its old slot would find that empty. Only the first request names a
slot, so that it cannot take the place of another conversation that starts with the same template.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.checks.common.prose import Marker
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, NotApplicable, RigFault, unfit
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

CACHE_SLACK = 8
"""How many cached tokens a server may process again. A healthy one does 1, or 4 with a recurrent model."""


@dataclass(frozen=True)
class ChatFormat:
    """The tokens that a chat template puts around the messages."""

    start: list[int]
    """Before the user's first words."""
    to_reply: list[int]
    """From a user's words to where the model speaks freely."""
    to_answer: list[int]
    """From a user's words to a finished answer, past any thinking."""
    to_user: list[int]
    """From the end of an answer to the user's next words."""

    @classmethod
    def of(cls, server: Server) -> ChatFormat:
        """Has the server render three placeholder messages, and takes what lies between them."""
        messages = [
            {"role": "user", "content": "@@first@@"},
            {"role": "assistant", "content": "@@second@@"},
            {"role": "user", "content": "@@third@@"},
        ]
        rest = server.apply_template(messages, {"enable_thinking": False})
        before_each = []
        for message in messages:
            before, found, rest = rest.partition(message["content"])
            if not found:
                raise unfit(Cause.BAD_MODEL, "the model's chat template drops turns; give one with --chat-template")
            before_each.append(before)
        start, to_answer, to_user = before_each
        return cls(
            start=server.tokenize(start, first=True),
            to_reply=server.tokenize(rest),
            to_answer=server.tokenize(to_answer),
            to_user=server.tokenize(to_user),
        )


@dataclass
class Conversation:
    """One chat with a server. A `stem` is the start of an answer, which we write and the model continues."""

    server: Server
    format: ChatFormat
    slot: int
    """Where it starts. On an attached server the choice is the server's, and this only numbers the conversation."""
    history: list[int] = field(default_factory=list)
    held: int = 0
    """How many tokens of the history the server has been sent, and should still hold."""
    markers: list[Marker] = field(default_factory=list)
    planted_until: dict[Marker, int] = field(default_factory=dict)
    """Where in the history each planted marker ends."""
    replies: list[Reply] = field(default_factory=list)
    reprefilled: int = 0
    """The most tokens that the server has processed again in any one turn."""
    transcript: list[str] = field(default_factory=list)

    def script(self, words: Sequence[int], answer: str) -> None:
        """Adds a turn whose answer we write. The server sees it with the next request."""
        self.history = self._next_prompt(words, answer)

    def plant(self, marker: Marker) -> None:
        """Adds a scripted turn in which the user tells the marker."""
        self.markers.append(marker)
        self.transcript.append(marker.planting)
        self.script(self.server.tokenize(marker.planting), "Got it, I will remember that.")
        self.planted_until[marker] = len(self.history)

    def flush(self) -> Reply:
        """Has the server process the history as it stands. The one token of the reply is not kept."""
        return self._advance(self.history, 1, "(history)")

    def say(self, words: Sequence[int], n_predict: int, label: str, stem: str | None = None, **options: Any) -> Reply:
        """Adds a turn that the model answers. `label` stands for the words in the transcript."""
        reply = self._advance(self._next_prompt(words, stem), n_predict, label, **options)
        self.history = self.history + tokens_of(self.server, reply)
        return reply

    def branch(self, question: str, n_predict: int, stem: str | None = None, **options: Any) -> Reply:
        """Asks a question without adding it or its answer to the history."""
        prompt = self._next_prompt(self.server.tokenize(question), stem)
        return self._send(prompt, n_predict, f"{question} {stem or ''}", **options)

    def prepare(self, question: str) -> None:
        """Has the server process all of the prompt of `branch(question)` but its last token."""
        prompt = self._next_prompt(self.server.tokenize(question), None)
        self._send(prompt[:-1], 1, f"(ahead of) {question}")

    def ask_each(self, questions: Sequence[tuple[str, str]], n_predict: int) -> list[Reply]:
        """Asks questions, each given with the stem of its answer, and leaves the history as it is.

        Each branches from the history. Where the server cannot wind its cache back, each goes on from the one before.
        """
        if self.server.caching.rolls_back:
            return [self.branch(question, n_predict, stem) for question, stem in questions]
        copy = dataclasses.replace(self)  # it has its own history, and shares our replies and transcript
        replies = []
        for question, stem in questions:
            replies.append(copy.say(self.server.tokenize(question), n_predict, f"{question} {stem}", stem))
        return replies

    def lost(self, reply: Reply) -> int:
        """How many of the tokens that the server should have held it processed again for this reply."""
        return self.held - reply.cached if self.server.caching.keeps(self.held) else 0

    def least_filler(self, wanted: int) -> int:
        """How many tokens of filler the next turn needs: `wanted`, and in the first at least the template's start.

        If most of a prompt is the template's start, the server takes it for the continuation of another conversation.
        """
        return wanted if self.held else max(wanted, len(self.format.start))

    def leaks(self) -> list[str]:
        """Describes each marker of another conversation, running or finished, that appears in this one's replies."""
        foreign = self.server.issued - {marker.value for marker in self.markers}
        words = sorted(value for value in foreign if not value.isdigit())  # a model can guess a number
        leaks = []
        for reply in self.replies:
            for word in words:
                if word in reply.text.lower():
                    leaks.append(f"slot {self.slot} said {word!r}, which it was never told: {reply.text[:120]!r}")
        return leaks

    def _next_prompt(self, words: Sequence[int], stem: str | None) -> list[int]:
        """The history, then a user's turn with these words, and then the start of the answer."""
        before = self.history + self.format.to_user if self.history else self._start()
        if stem is None:
            return [*before, *words, *self.format.to_reply]
        return [*before, *words, *self.format.to_answer, *self.server.tokenize(stem)]

    def _start(self) -> list[int]:
        """The tokens before the user's first words.

        No slot is named on an attached server. There the conversation's number goes first, so that the prompt resembles
        no other. The server then takes its least recently used slot, and saves what that held to its host cache.
        """
        start = self.format.start
        if not self.server.attached:
            return start
        start_token = self.server.tokenize("", first=True)
        if start[: len(start_token)] == start_token:
            start = start[len(start_token) :]
        return self.server.tokenize(f"{self.slot + 1}.\n", first=True) + start

    def _advance(self, prompt: list[int], n_predict: int, label: str, **options: Any) -> Reply:
        """Sends the prompt, and makes it the history."""
        reply = self._send(prompt, n_predict, label, **options)
        self.reprefilled = max(self.reprefilled, self.lost(reply))
        self.history = prompt
        self.held = len(prompt)
        return reply

    def _send(self, prompt: list[int], n_predict: int, label: str, **options: Any) -> Reply:
        """Sends one request, and records it in `replies` and the transcript."""
        defaults: dict[str, Any] = {"ignore_eos": True}
        if not self.held:
            defaults |= on_slot(self.server, self.slot)
        reply = self.server.complete(prompt, n_predict, **(defaults | options))
        self.replies.append(reply)
        self.transcript.append(f"[{len(prompt)} tokens, {reply.cached} cached] {label}\n  -> {reply.text}")
        return reply


def tokens_of(server: Server, reply: Reply) -> list[int]:
    """The ids of a reply's tokens. If its stream left some out, its text is tokenized instead."""
    return reply.tokens if len(reply.tokens) == reply.generated else server.tokenize(reply.text)


def on_slot(server: Server, slot: int) -> dict[str, Any]:
    """The request option that picks a slot, or no option for an attached server.

    An attached server may be production. A request that names a slot displaces whichever conversation a user has there,
    even if another slot is empty, and older builds do not save it to their host cache first.
    """
    return {} if server.attached else {"id_slot": slot}


def require_slots(server: Server, conversations: int) -> None:
    """Skips the test if the launch has too few slots. The boot has already checked that it got all it asked for."""
    if server.slots < conversations:
        raise NotApplicable(f"needs {conversations} slots at once, and the launch has {server.slots}")


def that_fit(server: Server, lengths: Sequence[int], more: int) -> list[int]:
    """The prompt lengths that a slot can hold with `more` tokens added, if `lengths` are the default ones.

    Lengths that the rig or the test chose are all returned, and so are all if none fits: see `refuse_overflow`.
    """
    are_defaults = "lengths" not in server.sizes.model_fields_set and tuple(lengths) == server.sizes.lengths
    if not are_defaults:
        return list(lengths)
    fitting = [length for length in lengths if length + more < server.slot_context]
    too_long = [str(length) for length in lengths if length not in fitting]
    if too_long:
        server.test.notes.append(f"a slot is too small for prompts of {' or '.join(too_long)} tokens")
    return fitting or list(lengths)


def refuse_overflow(server: Server, conversations: int, length: int) -> None:
    """Raises unless this many conversations of `length` tokens each fit the server.

    Call it before any request, because a server may truncate or shift its context instead of refusing.
    """
    server.require_text()  # for a model that only embeds, the workload does not apply, however long it is
    at_once = min(conversations, server.slots)
    if length >= server.slot_context or length * at_once >= server.context:
        room = min(server.slot_context, server.context // at_once)
        message = f"the workload needs {length} tokens a slot and there are {room}; raise -c, or lower the `sizes`"
        raise RigFault.of(Cause.CONTEXT_OVERFLOW, message, SERVER)
