"""Agents' sessions: the cache through the chat endpoint, the cache in host memory, and clients that hang up."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from pytest_rig.agent.threads import wait_until
from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNTING_CHAT, Answer, ask, cache_options, send_completion, top_logprobs
from pytest_rig.checks.api.expect import Checker, api_check, require
from pytest_rig.checks.api.sending import expecting_an_answer
from pytest_rig.checks.api.structure import tools_if_any
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.checks.common.rounding import IN_OTHER_CELLS, rounding_behind
from pytest_rig.core.outcomes import Cause, NotApplicable, RequestFailed
from pytest_rig.runtime.server import Server

_TURNS = 3
_HOST_CACHE_IS_FULL = r"cache size limit|cache token limit"
_TIME_TO_NOTICE = 5.0
"""Seconds that a server gets to notice that a client has left. llama.cpp looks once a second."""


class _Session:
    """A chat with a long system prompt of its own, which grows by turns."""

    def __init__(self, server: Server, tools: list[Json] | None, share: float = 1.0) -> None:
        """`share` is the part of the check's allowance that this session may take."""
        self._server = server
        self._reply_length = max(2, server.allowance.generated_tokens(8, share / 8))  # it gets up to four replies
        self._rng = server.test.random("session")
        self._options: Json = {"tools": tools} if tools else {}
        # A server may hand a cache to any prompt that shares a quarter of it, as a template's own opening could.
        shortest = 4 * len(server.tokenize(server.apply_template(COUNTING_CHAT)))
        length = max(shortest, server.allowance.prompt_tokens(server.sizes.prompt, share / 2))
        text = server.detokenize(prose.filler(server, self._rng, length))
        self._messages: list[Json] = [{"role": "system", "content": f"{self._rng.randrange(10**6)}. {text}"}]
        self.add_turn()

    def tokens(self) -> list[int]:
        """The prompt that the chat makes now."""
        prompt = self._server.apply_template(self._messages, **self._options)
        return self._server.tokenize(prompt, first=True)

    def add_turn(self, answer: Answer | None = None) -> None:
        """Appends the model's answer, if there is one, and a new message of the user."""
        if answer:
            self._messages.append({"role": "assistant", "content": answer.content or "Yes."})
        self._messages.append({"role": "user", "content": prose.sentence(self._rng)})

    def ask(self, **options: Any) -> Answer:
        options = self._options | cache_options(self._server) | options
        return ask(self._server, self._messages, max_tokens=self._reply_length, **options)


def _require_rollback(server: Server) -> None:
    """Skips the test unless the cache can drop its last tokens, which every further turn of a chat needs."""
    server.require_text()
    if not server.caching.rolls_back:
        raise NotApplicable("without checkpoints, this model's cache cannot be wound back to where a template goes on")


def _has_host_cache(server: Server) -> bool:
    """Whether the server is known to keep idle prompts in host memory."""
    return not server.attached and server.abilities.knows("--cache-ram") and server.flags.number("--cache-ram") != 0


def _rolls_back_only_to_checkpoints(server: Server) -> bool:
    """Whether the model is known to be recurrent or to have a sliding window."""
    return not server.attached and bool(server.caching.window or server.log.reading.is_recurrent)


def _expect_cached(server: Server, check: Checker, answer: Answer, wanted: int) -> bool:
    """Expects about `wanted` of the prompt's tokens to have come from the cache, and returns whether they did."""
    if answer.cached >= wanted - CACHE_SLACK:
        return True
    if not server.attached and server.log.search(_HOST_CACHE_IS_FULL):
        raise NotApplicable("the cache in host memory is too small for these sessions; see --cache-ram")
    message = f"{answer.cached} of {wanted} tokens came from the cache"
    check.fail("prefilled-again", message, Cause.CACHE_NOT_REUSED, size=1 - answer.cached / wanted)
    return False


@api_check
def agent_session(server: Server, check: Checker) -> None:
    """A long system prompt with tools, and growing turns with a side request between them. Each reuses the last."""
    _require_rollback(server)
    tools = None
    with check.part("rendering tools"):  # if that fails, the session goes on without them
        tools = tools_if_any(server)
    session = _Session(server, tools)
    refuse_overflow(server, 1, len(session.tokens()) + _TURNS * 160)

    answer = session.ask()
    reused_shares = []
    for _ in range(_TURNS - 1):
        if _has_host_cache(server):  # without one, a side request may take the session's slot for good
            ask(server, [{"role": "user", "content": "Give this chat a title."}], max_tokens=4, **cache_options(server))
        before = session.tokens()
        session.add_turn(answer)
        shared = shared_start(before, session.tokens())
        if shared < len(before) - 4 and _rolls_back_only_to_checkpoints(server):
            raise NotApplicable("the template rewrites the last turn, where this model has no checkpoint")
        answer = session.ask()
        with check.part("in a further turn"):
            _expect_cached(server, check, answer, shared)
        reused_shares.append(answer.cached / max(answer.prompt_tokens, 1))
    check.result.measure("reuse", min(reused_shares))


@api_check
def host_cache(server: Server, check: Checker) -> None:
    """With more sessions than slots, each comes back from the cache, and gives the answer that it gave before."""
    if not _has_host_cache(server):
        raise NotApplicable("the launch is not known to have a prompt cache in host memory")
    _require_rollback(server)
    sessions = [_Session(server, None, 1 / (server.slots + 1)) for _ in range(server.slots + 1)]
    length = len(sessions[0].tokens()) + 64
    refuse_overflow(server, 1, length)
    if server.flags.switch("--cache-idle-slots") is False and server.slots * length > server.context:
        raise NotApplicable("the slots share a context that is too small for a session in each")

    options = {"logprobs": True, "top_logprobs": 10}
    warm_answers = []
    for session in sessions:
        session.ask(**options)  # fills the slot, so that the next answer is from a cache too
        warm_answers.append(session.ask(**options))

    drifts = []
    with check.part("after other sessions", cuts_short=True):
        for session, before in zip(sessions, warm_answers, strict=True):
            after = session.ask(**options)
            if _expect_cached(server, check, after, before.prompt_tokens):
                require(before.steps and after.steps, "no-logprobs", "logprobs were asked for, and none came")
                drifts.append((likeliest_drift(before, after), session, server.test.exchanges[-1]))
    if not drifts:
        return

    drift, session, exchange = max(drifts, key=lambda each: each[0])
    if drift > IN_OTHER_CELLS:
        server.test.exchanges.append(exchange)  # so that the finding shows this request
        rounding = rounding_behind(server, session.tokens())
        message = f"back from the cache, a session's answer has moved by {drift:.3g} nats"
        check.expect_only_rounding(drift, IN_OTHER_CELLS, rounding, "answer-moved", message, Cause.KV_LOST)


def likeliest_drift(one: Answer, other: Answer) -> float:
    """The most nats by which the likeliest token's logprob differs, up to the first token at which the answers do."""
    drift = 0.0
    for step, other_step in zip(one.steps, other.steps, strict=False):
        logprobs = top_logprobs(step)
        other_logprobs = top_logprobs(other_step)
        if logprobs and other_logprobs:  # a drafted token has none
            best = max(logprobs, key=logprobs.__getitem__)
            # If the other answer does not list that token, it is at most as likely as the last one listed.
            in_other = other_logprobs.get(best, min(other_logprobs.values()))
            drift = max(drift, abs(logprobs[best] - in_other))
        if step["token"] != other_step["token"]:
            break
    return drift


def _busy_slots(server: Server) -> Sequence[Json]:
    """What /slots says of each slot that is at work."""
    try:
        slots = server.call("/slots")
    except RequestFailed:
        raise NotApplicable("the launch does not serve /slots") from None
    return [slot for slot in slots if slot.get("is_processing", slot.get("state"))]  # old builds have `state`


def busy_slot(server: Server) -> Json | None:
    """The progress of the first slot that is at work, which has `n_decoded`. None if all are idle."""
    busy = _busy_slots(server)
    if not busy:
        return None
    progress = busy[0].get("next_token") or {}
    if isinstance(progress, list):  # in newer builds
        progress = progress[0]
    return {"n_decoded": 0, **progress}


@api_check
def hang_ups(server: Server, check: Checker) -> None:
    """A client that leaves, during the prefill or the decode, frees its slot and disturbs no other client."""
    server.require_ownership()
    server.require_text()
    room = min(server.slot_context, 32768)
    for phase, prompt_length in (("decode", 16), ("prefill", min(room // 2, 4 * server.sizes.prompt))):
        limit = room - prompt_length - 256
        with check.part(f"a client leaves during the {phase}"):
            _hang_up(server, prompt_length, limit, in_prefill=phase == "prefill")
            _expect_slot_freed(server, check, limit)
        # A slot that is still at work would be blamed on the next client too.
        require(_wait_until_idle(server), "slot-stays-taken", "a client left, and its slot stays taken")
    if server.slots > 1:
        with check.part("a client leaves beside another"):
            _check_other_stream_survives(server, check, min(room, server.context // 2) - 256)


def _wait_until_idle(server: Server) -> bool:
    """Waits for at most timeouts.stall until no slot is at work, and returns whether none is."""
    return wait_until(lambda: not _busy_slots(server), server.launch.rig.timeouts.stall)


def _hang_up(server: Server, prompt_length: int, limit: int, *, in_prefill: bool) -> None:
    """Starts a stream of `limit` tokens, and leaves at its first event: a step of the prefill, or else a token."""
    prompt = server.detokenize(prose.filler(server, server.test.random("hang-up"), prompt_length))
    body = _endless_request(prompt, limit) | {"return_progress": in_prefill}
    with expecting_an_answer(server), send_completion(server, body, stream=True) as stream:
        next(iter(stream))


def _endless_request(prompt: str, limit: int) -> Json:
    return {"prompt": prompt, "max_tokens": limit, "ignore_eos": True, "cache_prompt": False}


def _expect_slot_freed(server: Server, check: Checker, limit: int) -> None:
    """Watches the slot that a client has just left. It must stop soon, and long before it has made `limit` tokens."""
    left_at = time.monotonic()
    progress = busy_slot(server)
    first = last = progress["n_decoded"] if progress else 0
    while progress and last < limit - 1:
        waited = time.monotonic() - left_at
        # A slow rig may need longer than _TIME_TO_NOTICE for one batch, so some tokens must have come too.
        had_its_chance = waited >= _TIME_TO_NOTICE and last >= 32
        if had_its_chance or waited >= server.launch.rig.timeouts.stall:
            break
        time.sleep(0.05)
        progress = busy_slot(server)
        if progress:
            last = progress["n_decoded"]

    is_still_taken = time.monotonic() - left_at >= _TIME_TO_NOTICE and busy_slot(server) is not None
    has_stopped = not is_still_taken and last - first < limit // 2
    check.expect(has_stopped, "slot-went-on", f"its slot went on for {last - first} tokens")


def _check_other_stream_survives(server: Server, check: Checker, limit: int) -> None:
    body = _endless_request("Once upon a time", limit)
    with expecting_an_answer(server), send_completion(server, body, stream=True) as staying:
        chunks = iter(staying)
        next(chunks)
        with send_completion(server, body, stream=True) as leaving:
            next(iter(leaving))
        wait_until(lambda: len(_busy_slots(server)) <= 1, _TIME_TO_NOTICE, step=0.01)
        check.expect(next(chunks, None), "other-stream-ended", "the stream of the client that stayed has ended")
    _wait_until_idle(server)
