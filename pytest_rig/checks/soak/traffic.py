"""A seeded mix of what a server gets all day: conversations that start, grow and end, tools and hang-ups."""

from __future__ import annotations

import collections
import math
import random
import threading
import time
from dataclasses import dataclass, field

from pytest_rig.agent.threads import side_by_side
from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNTING_CHAT, Answer, cache_options
from pytest_rig.checks.api.expect import Broken, is_unparsable_model_output
from pytest_rig.checks.api.structure import tools_if_any
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RequestFailed
from pytest_rig.runtime import watch
from pytest_rig.runtime.server import Server

PATH = "/v1/chat/completions"
_MOST_CLIENTS = 8
_OPEN_CHATS = 2
"""For each client."""
_KEPT_REQUESTS = 300
_LONGEST_REPLY = 64
_MOST_TURNS = 6
_BRIEF_REPLY = 6
_BRIEF_PROMPT = 96
"""On a stand-in, only the code that handles a request is of interest, so requests are short and many."""

# The shares of the requests that are streamed, and at which the client hangs up.
_STREAMS = 0.7
_HANG_UPS = 0.08
# The shares of the conversations that have tools, and that open with a long prompt.
_WITH_TOOLS = 0.25
_LONG = 0.2


@dataclass
class _Chat:
    """One run through a script. Its words follow from the script's number alone, so a later run repeats it."""

    rng: random.Random
    marker: prose.Marker
    """A made-up word that only this script is told."""
    options: Json
    turns_left: int
    messages: list[Json] = field(default_factory=list)


@dataclass
class _Client:
    number: int
    rng: random.Random
    chats: list[_Chat | None]
    """Its open conversations. None is a place for a new one."""
    chats_begun: int = 0


class Traffic:
    """One client more than there are slots, each with two conversations open.

    Ever fewer conversations are new, and the rest repeat earlier ones. The server's cache so goes on filling and being
    reused, without its entries (each of which it logs at every request) growing as fast as the requests do.
    """

    def __init__(self, server: Server) -> None:
        server.require_text()
        self.requests = 0
        self.last: collections.deque[Json] = collections.deque(maxlen=_KEPT_REQUESTS)
        """The bodies of the latest requests."""
        self.clients = min(server.slots + 1, _MOST_CLIENTS)
        self._server = server
        self._seed = server.test.random("traffic").random()
        self._counting = threading.Lock()
        self._has_failed = False
        self._markers: dict[tuple[int, int], prose.Marker] = {}
        """By client and script."""
        self._clients = [
            _Client(number, random.Random(f"{self._seed}/client {number}"), [None] * _OPEN_CHATS)
            for number in range(self.clients)
        ]

        # Lengths in tokens, by which each conversation is kept within its slot.
        is_brief = server.launch.rig.is_stand_in
        self._reply_length = min(server.sizes.generated, _BRIEF_REPLY if is_brief else _LONGEST_REPLY)
        self._long_prompt = 2 * (_BRIEF_PROMPT if is_brief else server.sizes.prompt)
        self._slot_length = min(server.slot_context, server.context // server.slots)
        sample = " ".join(prose.sentence(self._clients[0].rng) for _ in range(20))
        self._sentence_length = len(server.tokenize(sample)) / 20
        self._template_length = len(server.tokenize(server.apply_template(COUNTING_CHAT)))
        # The most that a turn adds. A reply's text may take more tokens than it was made of.
        self._turn_length = round(4 * self._sentence_length + 3 * self._reply_length + 64)
        refuse_overflow(server, server.slots, self._template_length + self._turn_length)
        self._tools = self._tools_that_fit()

    def _tools_that_fit(self) -> list[Json] | None:
        """The tools to offer, or None if the template takes none, or they would fill half a slot."""
        server = self._server
        try:
            tools = tools_if_any(server)
        except Broken as broken:
            finding = Finding(broken.cause, f"with tools, {broken}", SERVER, key=f"tools/{broken.key}")
            raise server.launch.fault(finding) from None
        if tools and len(server.tokenize(server.apply_template(COUNTING_CHAT, tools=tools))) > self._slot_length // 2:
            return None
        return tools

    def play(self, each: int, until: float) -> None:
        """Every client sends that many requests, or fewer if the monotonic clock reaches `until`."""

        def run(client: _Client) -> None:
            try:
                for _ in range(each):
                    if not self._has_failed and time.monotonic() < until:
                        self._take_turn(client)
            except BaseException:
                self._has_failed = True  # which stops the other clients
                raise

        side_by_side(run, self._clients)

    def _begin_chat(self, client: _Client) -> _Chat:
        """Opens a conversation. The client's 1st, 4th, 9th and so on get a new script, and the others an earlier."""
        client.chats_begun += 1
        scripts = math.isqrt(client.chats_begun)
        is_new = scripts**2 == client.chats_begun
        script = scripts if is_new else client.rng.randint(1, scripts)
        rng = random.Random(f"{self._seed}/script {client.number} {script}")
        marker = self._marker_of(client, script)

        options = cache_options(self._server) | {"temperature": rng.choice([0, 0.8]), "seed": script}
        kind = rng.random()
        if kind < _WITH_TOOLS:
            options["tools"] = self._tools
        sentences = [f"{rng.randrange(10**6)}.", marker.planting]
        if kind > 1 - _LONG:
            room = self._slot_length - self._template_length - 2 * self._turn_length
            length = 0.7 * min(self._long_prompt, room)
            sentences += [prose.sentence(rng) for _ in range(int(length / self._sentence_length))]
        opening = {"role": "user", "content": " ".join(sentences)}
        return _Chat(rng, marker, options, rng.randint(1, _MOST_TURNS), [opening])

    def _marker_of(self, client: _Client, script: int) -> prose.Marker:
        key = (client.number, script)
        if key not in self._markers:
            rng = random.Random(f"{self._seed}/marker {client.number} {script}")
            self._markers[key] = prose.MarkerSource(rng, self._server.issued).word()
        return self._markers[key]

    def _take_turn(self, client: _Client) -> None:
        """Sends the next request of one of the client's conversations, and then extends or ends that conversation."""
        rng = client.rng
        place = rng.randrange(len(client.chats))
        chat = client.chats[place] or self._begin_chat(client)
        client.chats[place] = chat

        streams = rng.random() < _STREAMS
        hangs_up = rng.random() < _HANG_UPS
        body = {key: value for key, value in chat.options.items() if value is not None}
        body |= {"messages": list(chat.messages), "max_tokens": self._reply_length, "stream": streams or hangs_up}
        if body["stream"]:
            body |= {"stream_options": {"include_usage": True}, "return_progress": hangs_up}
        with self._counting:
            self.requests += 1
            self.last.append(body)

        if hangs_up:  # the conversation stays as it is, so the client asks the same again later
            deployment = self._server.deployment
            events_read = rng.randint(1, 6)
            watch.supervise(deployment, lambda: deployment.client.hang_up(PATH, body, events_read))
            return
        answer = self._ask(body, chat.marker)
        chat.turns_left -= 1
        if answer is None or not chat.turns_left or self._is_slot_full(answer):
            client.chats[place] = None
            return
        words = chat.marker.question if chat.turns_left == 1 else prose.sentence(chat.rng)
        chat.messages.append({"role": "assistant", "content": answer.content or "Yes."})
        chat.messages.append({"role": "user", "content": words})

    def _is_slot_full(self, answer: Answer) -> bool:
        """Whether another turn after this answer might not fit."""
        return bool(answer.usage.get("prompt_tokens", 0) + self._turn_length >= self._slot_length)

    def _ask(self, body: Json, own: prose.Marker) -> Answer | None:
        """Sends a request, and raises if its reply is malformed or holds a marker other than its `own`.

        Returns None if the server could not parse what the model wrote, which is no fault of the build.
        """
        server = self._server
        try:
            reply = server.call(PATH, body)
            answer = Answer.of(reply if isinstance(reply, list) else [reply])
        except RequestFailed as error:
            if is_unparsable_model_output(server, error):
                return None
            raise
        except (KeyError, TypeError, AttributeError):
            finding = Finding(Cause.API_BROKEN, f"a chat got {reply!s:.200}", SERVER, key="reply-is-malformed")
            raise server.launch.fault(finding) from None
        server.test.tokens += answer.timings.get("predicted_n", 0)
        if not answer.finish:
            message = "a reply ended without a finish_reason"
            raise server.launch.fault(Finding(Cause.API_BROKEN, message, SERVER, key="reply-has-no-finish-reason"))

        text = " ".join([answer.said, *(call.arguments for call in answer.calls)])
        for marker in list(self._markers.values()):  # a copy, since other clients add to it
            if marker is not own and marker.value in text:
                message = f"a reply holds {marker.value!r}, which only another conversation was told"
                lines = (repr(text[:200]),)
                raise server.launch.fault(Finding(Cause.LEAK, message, SERVER, lines, key="word-of-another-chat"))
        return answer
