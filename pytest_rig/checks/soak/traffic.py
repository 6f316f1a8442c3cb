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
from pytest_rig.checks.api.answers import COUNT, Answer, with_cache
from pytest_rig.checks.api.expect import Broken, is_the_models_doing
from pytest_rig.checks.api.structure import tools_if_any
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RequestFailed
from pytest_rig.runtime import watch
from pytest_rig.runtime.server import Server

PATH = "/v1/chat/completions"
_MOST_CLIENTS = 8
_KEPT = 300
_HANG_UPS, _STREAMS, _WITH_TOOLS, _LONG = 0.08, 0.7, 0.25, 0.2


@dataclass
class _Chat:
    """One run through a script. Its words follow from the script's number alone, so a later run repeats it."""

    rng: random.Random
    marker: prose.Marker
    options: Json
    turns: int
    messages: list[Json] = field(default_factory=list)


class Traffic:
    """One client more than there are slots, each with two conversations open.

    Ever fewer conversations are new, and the rest repeat earlier ones. The server's cache so goes on filling and being
    reused, without its entries (each of which it logs at every request) growing as fast as the requests do.
    """

    def __init__(self, server: Server) -> None:
        server.require_text()
        self._server, self._seed = server, server.test.random("traffic").random()
        self.requests = 0
        self.last: collections.deque[Json] = collections.deque(maxlen=_KEPT)
        self._counting, self._has_failed = threading.Lock(), False
        self._markers: dict[tuple[int, int], prose.Marker] = {}
        self.clients = min(server.slots + 1, _MOST_CLIENTS)
        self._rngs = [random.Random(f"{self._seed}/client {number}") for number in range(self.clients)]
        self._open: list[list[_Chat | None]] = [[None, None] for _ in self._rngs]
        self._begun = [0] * self.clients
        self._size_up()

    def _size_up(self) -> None:
        server, self._generated = self._server, min(self._server.sizes.generated, 64)
        self._room = min(server.slot_context, server.context // server.slots)
        text = " ".join(prose.sentence(self._rngs[0]) for _ in range(20))
        self._sentence = len(server.tokenize(text)) / 20
        self._opening = len(server.tokenize(server.apply_template(COUNT)))
        self._turn = round(4 * self._sentence + 3 * self._generated + 64)
        """The most that a turn adds. A reply's text may take more tokens than it was made of."""
        refuse_overflow(server, server.slots, self._opening + self._turn)
        try:
            self._tools = tools_if_any(server)
        except Broken as broken:
            raise server.launch.fault(Finding(broken.cause, f"with tools, {broken}", SERVER)) from None
        if self._tools and len(server.tokenize(server.apply_template(COUNT, tools=self._tools))) > self._room // 2:
            self._tools = None

    def _begin(self, client: int) -> _Chat:
        self._begun[client] += 1
        scripts = math.isqrt(self._begun[client])
        number = scripts if scripts**2 == self._begun[client] else self._rngs[client].randint(1, scripts)
        rng = random.Random(f"{self._seed}/script {client} {number}")
        if (client, number) not in self._markers:
            self._markers[client, number] = self._cast(client, number)
        marker, options = self._markers[client, number], with_cache(self._server)
        options |= {"temperature": rng.choice([0, 0.8]), "seed": number}
        length = min(2 * self._server.sizes.prompt, self._room - self._opening - 2 * self._turn)
        kind = rng.random()
        options |= {"tools": self._tools} if kind < _WITH_TOOLS else {}
        sentences = int(0.7 * length / self._sentence) if kind > 1 - _LONG else 0
        text = " ".join([f"{rng.randrange(10**6)}.", marker.planting, *(prose.sentence(rng) for _ in range(sentences))])
        return _Chat(rng, marker, options, rng.randint(1, 6), [{"role": "user", "content": text}])

    def _cast(self, client: int, number: int) -> prose.Marker:
        return prose.Casting(random.Random(f"{self._seed}/marker {client} {number}"), self._server.issued).word()

    def play(self, each: int, until: float) -> None:
        """Every client sends that many requests, or fewer if the monotonic clock reaches `until`."""

        def client(number: int) -> None:
            try:
                for _ in range(each):
                    if not self._has_failed and time.monotonic() < until:
                        self._go_on(number)
            except BaseException:
                self._has_failed = True
                raise

        side_by_side(client, range(self.clients))

    def _go_on(self, client: int) -> None:
        rng, chats = self._rngs[client], self._open[client]
        place = rng.randrange(len(chats))
        chat = chats[place] = chats[place] or self._begin(client)
        body = {key: value for key, value in chat.options.items() if value is not None}
        body |= {"messages": list(chat.messages), "max_tokens": self._generated, "stream": rng.random() < _STREAMS}
        leaves = rng.random() < _HANG_UPS
        if body["stream"] or leaves:
            body |= {"stream": True, "stream_options": {"include_usage": True}, "return_progress": leaves}
        with self._counting:
            self.requests += 1
            self.last.append(body)
        if leaves:  # and asks again later
            deployment, events = self._server.deployment, rng.randint(1, 6)
            watch.supervise(deployment, lambda: deployment.client.hang_up(PATH, body, events))
            return
        answer = self._ask(body, chat.marker)
        chat.turns -= 1
        if answer is None or not chat.turns or answer.usage.get("prompt_tokens", 0) + self._turn >= self._room:
            chats[place] = None
            return
        words = chat.marker.question if chat.turns == 1 else prose.sentence(chat.rng)
        chat.messages += [
            {"role": "assistant", "content": answer.content or "Yes."},
            {"role": "user", "content": words},
        ]

    def _ask(self, body: Json, own: prose.Marker) -> Answer | None:
        server = self._server
        try:
            reply = server.call(PATH, body)
            answer = Answer.of(reply if isinstance(reply, list) else [reply])
        except RequestFailed as error:
            if is_the_models_doing(server, error):
                return None
            raise
        except (KeyError, TypeError, AttributeError):
            raise server.launch.fault(Finding(Cause.API_BROKEN, f"a chat got {reply!s:.200}", SERVER)) from None
        server.test.tokens += answer.timings.get("predicted_n", 0)
        if not answer.finish:
            raise server.launch.fault(Finding(Cause.API_BROKEN, "a reply ended without a finish_reason", SERVER))
        said = " ".join([answer.said, *(call.arguments for call in answer.calls)])
        for marker in (each for each in list(self._markers.values()) if each is not own and each.value in said):
            message = f"a reply holds {marker.value!r}, which only another conversation was told"
            raise server.launch.fault(Finding(Cause.LEAK, message, SERVER, (repr(said[:200]),)))
        return answer
