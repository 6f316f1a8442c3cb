"""Agents' sessions: the cache through the chat endpoint, the cache in host memory, and clients that hang up."""

from __future__ import annotations

import time
from typing import Any

from pytest_rig.agent.threads import wait_until
from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNT, Answer, ask, completion, with_cache
from pytest_rig.checks.api.expect import Broken, answered, api_check, expect, expect_within
from pytest_rig.checks.api.structure import tools_if_any
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.checks.common.rounding import IN_OTHER_CELLS, rounding_behind
from pytest_rig.core.outcomes import Cause, NotApplicable, RequestFailed
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Messages, Server

_TURNS = 3
_FULL = r"cache size limit|cache token limit"
_NOTICED = 5.0
"""Seconds. llama.cpp looks every second whether a client is still there."""


class _Session:
    def __init__(self, server: Server, tools: list[Json] | None) -> None:
        self._server, self._rng = server, server.test.random("session")
        self._options: Json = {"tools": tools} if tools else {}
        # A server may hand a cache to any prompt that shares a quarter of it, as a template's own opening could.
        length = max(server.sizes.prompt, 4 * len(server.tokenize(server.apply_template(COUNT))))
        text = server.detokenize(prose.filler(server, self._rng, length))
        self.messages: list[Json] = [{"role": "system", "content": f"{self._rng.randrange(10**6)}. {text}"}]
        self.add_turn()

    def tokens(self, messages: Messages | None = None) -> list[int]:
        return self._server.tokenize(
            self._server.apply_template(messages or self.messages, **self._options), first=True
        )

    def add_turn(self, answer: Answer | None = None) -> None:
        self.messages += [{"role": "assistant", "content": answer.content or "Yes."}] if answer else []
        self.messages.append({"role": "user", "content": prose.sentence(self._rng)})

    def ask(self, **options: Any) -> Answer:
        return ask(self._server, self.messages, max_tokens=8, **self._options, **with_cache(self._server), **options)


def _require_rollback(server: Server) -> None:
    server.require_text()
    if not server.caching.rolls_back:
        raise NotApplicable("without checkpoints, this model's cache cannot be wound back to where a template goes on")


def _has_host_cache(server: Server) -> bool:
    return not server.attached and server.abilities.knows("--cache-ram") and server.flags.number("--cache-ram") != 0


def _expect_cached(server: Server, answer: Answer, wanted: int, when: str) -> None:
    if answer.cached < wanted - CACHE_SLACK:
        if not server.attached and server.log.search(_FULL):
            raise NotApplicable("the cache in host memory is too small for these sessions; see --cache-ram")
        raise Broken(f"{when}, {answer.cached} of {wanted} tokens came from the cache", Cause.CACHE_NOT_REUSED)


@api_check
def agent_session(server: Server, result: Result) -> None:
    """A long system prompt with tools, and growing turns with a side request between them. Each reuses the last."""
    _require_rollback(server)
    session = _Session(server, tools_if_any(server))
    refuse_overflow(server, 1, len(session.tokens()) + _TURNS * 160)
    answer, shares = session.ask(), []
    for turn in range(2, _TURNS + 1):
        if _has_host_cache(server):
            ask(server, [{"role": "user", "content": "Give this chat a title."}], max_tokens=4, **with_cache(server))
        before = session.tokens()
        session.add_turn(answer)
        shared = shared_start(before, session.tokens())
        if (
            shared < len(before) - 4
            and not server.attached
            and (server.caching.window or server.log.reading.is_recurrent)
        ):
            raise NotApplicable("the template rewrites the last turn, where this model has no checkpoint")
        answer = session.ask()
        _expect_cached(server, answer, shared, f"in turn {turn}")
        shares.append(answer.cached / answer.usage["prompt_tokens"])
    result.measure("reuse", min(shares))


@api_check
def host_cache(server: Server, result: Result) -> None:
    """With more sessions than slots, each comes back from the cache, and gives the answer that it gave before."""
    if not _has_host_cache(server):
        raise NotApplicable("the launch is not known to have a prompt cache in host memory")
    _require_rollback(server)
    sessions = [_Session(server, None) for _ in range(server.slots + 1)]
    length = len(sessions[0].tokens())
    refuse_overflow(server, 1, length + 64)
    if server.flags.switch("--cache-idle-slots") is False and server.slots * (length + 64) > server.context:
        raise NotApplicable("the slots share a context that is too small for a session in each")
    options = {"logprobs": True, "top_logprobs": 10}
    warm = [[session.ask(**options) for _ in range(2)][-1] for session in sessions]
    moves = []
    for session, before in zip(sessions, warm, strict=True):
        after = session.ask(**options)
        _expect_cached(server, after, before.usage["prompt_tokens"], f"after {server.slots} other sessions")
        expect(before.steps and after.steps, "logprobs were asked for, and none came")
        moves.append((likeliest_drift(before, after), session, server.test.exchanges[-1]))
    drift, session, exchange = max(moves, key=lambda move: move[0])
    if drift > IN_OTHER_CELLS:
        message = f"back from the cache, a session's answer has moved by {drift:.3g} nats"
        server.test.exchanges.append(exchange)
        expect_within(result, drift - IN_OTHER_CELLS, rounding_behind(server, session.tokens()), message, Cause.KV_LOST)


def likeliest_drift(one: Answer, other: Answer) -> float:
    """The most that the likeliest token's logprob differs by, up to where the two part, as far as both lists show."""
    drift = 0.0
    for ours, theirs in zip(one.steps, other.steps, strict=False):
        tops = [{each["token"]: each["logprob"] for each in step["top_logprobs"][::-1]} for step in (ours, theirs)]
        if all(tops):
            best = max(tops[0], key=lambda token: tops[0][token])
            drift = max(drift, abs(tops[0][best] - tops[1].get(best, min(tops[1].values()))))
        if ours["token"] != theirs["token"]:
            break
    return drift


def busy_slot(server: Server) -> Json | None:
    """The progress of the slot that is at work."""
    try:
        slots = server.call("/slots")
    except RequestFailed:
        raise NotApplicable("the launch does not serve /slots") from None
    for slot in (slot for slot in slots if slot.get("is_processing", slot.get("state"))):
        progress: Json | list[Json] = slot.get("next_token") or {}
        return {"n_decoded": 0} | (progress[0] if isinstance(progress, list) else progress)
    return None


@api_check
def hang_ups(server: Server, result: Result) -> None:
    """A client that leaves, during the prefill or the decode, frees its slot."""
    server.require_ownership()
    server.require_text()
    room = min(server.slot_context, 32768)
    for phase, length in (("decode", 16), ("prefill", min(room // 2, 4 * server.sizes.prompt))):
        text = server.detokenize(prose.filler(server, server.test.random("hang-up"), length))
        most = room - length - 256
        body = {"max_tokens": most, "ignore_eos": True, "cache_prompt": False, "return_progress": phase == "prefill"}
        with answered(server), completion(server, {"prompt": text, **body}, stream=True) as stream:
            next(iter(stream))
        left_at, first = time.monotonic(), busy_slot(server)
        seen = first
        while (
            seen and seen["n_decoded"] < most - 1 and (time.monotonic() < left_at + _NOTICED or seen["n_decoded"] < 32)
        ):
            expect(
                time.monotonic() < left_at + server.launch.rig.timeouts.stall,
                f"a client left during the {phase}, and its slot stays taken",
            )
            time.sleep(0.05)
            if not (now := busy_slot(server)):
                break
            seen = now
        went_on = (seen or {}).get("n_decoded", 0) - (first or {}).get("n_decoded", 0)
        is_taken = time.monotonic() >= left_at + _NOTICED and busy_slot(server)
        expect(
            not is_taken and went_on < most // 2,
            f"a client left during the {phase}, and its slot went on for {went_on} tokens",
        )
    if server.slots > 1:
        _leave_beside_another(server, min(room, server.context // 2) - 256)


def _leave_beside_another(server: Server, most: int) -> None:
    """The server must go on, and so must the stream that stays."""
    body = {"prompt": "Once upon a time", "max_tokens": most, "ignore_eos": True, "cache_prompt": False}
    with answered(server), completion(server, body, stream=True) as stays:
        next(tokens := iter(stays))
        with completion(server, body, stream=True) as leaves:
            next(iter(leaves))
        end = time.monotonic() + _NOTICED
        while time.monotonic() < end and sum(slot.get("is_processing", 0) for slot in server.call("/slots")) > 1:
            time.sleep(0.01)
        expect(next(tokens, None), "one client left, and another's stream ended")
    wait_until(lambda: not busy_slot(server), server.launch.rig.timeouts.stall)
