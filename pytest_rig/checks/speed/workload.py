"""Times one boot on a workload, by the server's clock and by ours.

A speed counts only if the boot did the work that was asked for. A prefill must be cold, or begin at its depth.
Concurrent decodes must stream at the same moment. Replies must be whole and, on a real model, not degenerate. The
warm-up is never timed.

Verdicts use the server's clock, except for TTFT and concurrent requests, which only the client sees whole. A TTFT
includes the server's saving of the last prompt to its host cache, where the launch has one. A rate from here compares
only with another from here: where the client shares its cores with the server, a bare script gets other rates.
"""

from __future__ import annotations

import collections
import dataclasses
import random
from collections.abc import Sequence

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.scenario import check_in_common, logged_events
from pytest_rig.checks.speed.samples import Sample, SpeedCase
from pytest_rig.config.checks import Workload
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Cause, Finding, InputError
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

LEAD_IN = 32
"""The new tokens before a timed decode."""
_LONGEST_GREEDY_REPLY = 64
"""For the warm-up. Made to go on for longer, even a sound model loops."""
SAMPLING = {"temperature": 0.8, "seed": 0, "ignore_eos": True}
"""For timed requests, which may be of any length."""
_TRIES_TO_OVERLAP = 6
"""For requests that were to run at once, and missed each other."""
_ROUNDS_WITH_TEXT_CHECKED = 3
"""Of each request. Among hundreds of replies, even a sound model would say something odd."""


class Prompts:
    """Seeded prompts that are the same for every boot. Each model's are tokenized once."""

    def __init__(self, seed: float) -> None:
        self._seed = seed
        self._made: dict[tuple[str, str, int], list[int]] = {}

    def get(self, server: Server, purpose: str, length: int, *, opens: bool = True) -> list[int]:
        """The prompt of this length for a purpose. Those of different purposes share no prefix.

        Without `opens` it is to go on from another, and so has no start token.
        """
        if not length:
            return []
        key = (server.launch.model, purpose, length)
        if key not in self._made:
            make = prose.prompt if opens else prose.filler
            self._made[key] = make(server, random.Random(f"{self._seed}/{purpose}/{length}"), length)
        return self._made[key]


class Stopwatch:
    """Times one boot into `sample`. It raises as soon as the output is not sound, for then speed means nothing."""

    def __init__(
        self, server: Server, work: Workload, cases: Sequence[SpeedCase], prompts: Prompts, *, is_lenient: bool = False
    ) -> None:
        """Warms the server up with one greedy reply, which is kept as `answer`, and the longest prefill.

        With `is_lenient`, odd text is a fault only if most of the boot's replies have it. That is for a comparison
        whose every pair of boots has new prompts, at some of which even a sound model says something odd.
        """
        _require_room(server, cases)
        self.server = server
        self.sample = Sample(server.deployment.number)
        self._is_lenient = is_lenient
        self._prompts = prompts
        self._result = Result(f"One boot of {server.launch}")
        self._events = logged_events(server)
        self._rounds_sent = collections.Counter[SpeedCase]()

        options = {"id_slot": 0, "ignore_eos": True, "cache_prompt": False}
        length = min(work.generated, _LONGEST_GREEDY_REPLY)
        self.answer = server.complete(prompts.get(server, "check", 2 * LEAD_IN), length, n_probs=TOP_TOKENS, **options)
        self._unchecked_replies = [self.answer]
        _require_whole(self._result, self.answer, length)
        self.check()

        longest = max((case.tokens for case in cases if case.kind != "decode"), default=0)
        if longest:
            # It begins with the deepest case's past, which that case then finds in the slot.
            past = prompts.get(server, "past 0", max(case.depth for case in cases))
            prompt = past + prompts.get(server, "warm-up", longest)
            server.complete(prompt[:longest], 1, **options)

    def time(self, request: SpeedCase) -> None:
        """Sends one round of this request, and adds its rates to the sample."""
        # A fitted reply may be too short to overlap. Its rate is lower all the same if the streams are served in turn.
        must_overlap = request.kind == "decode" and request.streams > 1 and not request.is_fitted
        for _ in range(_TRIES_TO_OVERLAP):
            replies = _send_round(self._result, self.server, request, self._prompts, self._rounds_sent[request])
            self._rounds_sent[request] += 1
            self._check_round(request, replies)
            if not must_overlap or _overlap(replies):
                break
        else:
            message = f"{request}: the requests were sent at once, but answered in turn"
            self._result.find(Cause.NO_OVERLAP, message, key=f"answered-in-turn[{request}]")
            self.check()
        _read_clocks(self.sample, request, replies)

    def record(self, request: SpeedCase, replies: Sequence[Reply]) -> None:
        """Adds the rates of a round that the caller has sent."""
        self._rounds_sent[request] += 1
        self._check_round(request, replies)
        _read_clocks(self.sample, request, replies)

    def record_chunk(self, case: SpeedCase, reply: Reply, past: int) -> None:
        """Adds a request that made a prompt of `past` tokens longer by the case's.

        Only the new tokens count, so a build that prefills the old ones again is slower.
        """
        if reply.cached > past + CACHE_SLACK:
            message = f"{case} was to start from {past} cached tokens, and found {reply.cached}"
            self._result.find(Cause.NOT_COLD, message, key=f"wrong-depth[{case}]", size=reply.cached - past)
            self.check()
        seconds = reply.ttft or 0
        if case.kind == "ttft":
            self.sample.by_client[case].append(seconds)
            return
        self.sample.by_client[case].append(case.tokens / seconds if seconds else 0)
        self.sample.by_server[case].append((reply.prefill_rate or 0) * case.tokens / max(1, reply.prefilled))

    def _check_round(self, request: SpeedCase, replies: Sequence[Reply]) -> None:
        """Raises if a reply is cut short, or was not what was asked for. Keeps the first rounds' for `check`."""
        if request.kind == "decode":
            for reply in replies:
                _require_whole(self._result, reply, request.tokens)
        if self._rounds_sent[request] <= _ROUNDS_WITH_TEXT_CHECKED:
            self._unchecked_replies += replies
        if self._result.findings:
            self.check()

    def check(self) -> None:
        """Raises if the replies so far, or the log, show a fault or miss one of the rig's bars."""
        check_in_common(self._result, self.server, self._unchecked_replies, self._events)
        if self._is_lenient:
            count = len(self._unchecked_replies)
            self._result.findings = [each for each in self._result.findings if not is_odd_by_chance(each, count)]
        self._unchecked_replies = []
        launch = self.server.launch
        bars = {} if launch.variant == BASELINE else launch.rig.bars_of(launch.cell)
        _, findings = rule(self._result, {}, bars)
        if findings:
            self._result.texts["warm-up reply"] = self.answer.text
            self.server.test.add(self._result)
            raise launch.fault(*findings)


def is_odd_by_chance(finding: Finding, replies: int) -> bool:
    """Whether the finding is about odd text in no more than half of so many replies, or in too few to tell."""
    is_of_text = (finding.key or "").startswith("degenerate-replies")
    return is_of_text and (replies < _ROUNDS_WITH_TEXT_CHECKED or finding.size <= 1 / 2)


def _require_room(server: Server, cases: Sequence[SpeedCase]) -> None:
    """Raises if the server has too few slots, or too little context, for one of the cases."""
    for case in cases:
        if case.streams > server.slots:
            where = server.launch.rig.where("perf.concurrency")
            problem = f"{case.streams} requests at once need as many slots, not {server.slots}"
            raise InputError(f"{where}: {problem}; see -np")
        extra = LEAD_IN if case.kind == "decode" else 1
        refuse_overflow(server, case.streams, case.depth + case.tokens + extra)


def _send_round(result: Result, server: Server, case: SpeedCase, prompts: Prompts, number: int) -> list[Reply]:
    """Sends one request on each of the case's slots at once. A reply that is not what was asked for fails `result`."""
    new_tokens = LEAD_IN if case.kind == "decode" else case.tokens
    generated = case.tokens if case.kind == "decode" else 1
    prompt_of_slot = []
    for slot in range(case.streams):
        past = prompts.get(server, f"past {slot}", case.depth)
        prompt_of_slot.append(past + prompts.get(server, f"{case.kind} {case.depth} {slot} {number}", new_tokens))
        if past:
            server.complete(past, 1, id_slot=slot, cache_prompt=True)

    def send(slot: int) -> Reply:
        # Filling one slot may have moved another's past to host memory, from where only the server can choose it.
        place = {} if case.depth and case.streams > 1 else {"id_slot": slot}
        return server.complete(prompt_of_slot[slot], generated, cache_prompt=bool(case.depth), **place, **SAMPLING)

    replies = side_by_side(send, range(case.streams))
    for reply in replies:
        if not case.depth:
            require_cold(result, reply)
        elif case.kind != "decode":
            _require_depth(result, reply, case)
    return replies


def _require_depth(result: Result, reply: Reply, case: SpeedCase) -> None:
    """A prefill at a depth must find just that many tokens in the cache, or it has timed other work."""
    off_by = abs(reply.cached - case.depth)
    if off_by > CACHE_SLACK:
        cause = Cause.CACHE_NOT_REUSED if reply.cached < case.depth else Cause.NOT_COLD
        message = f"{case} was to start from {case.depth} cached tokens, and found {reply.cached}"
        result.find(cause, message, key=f"wrong-depth[{case}]", size=off_by)


def _require_whole(result: Result, reply: Reply, wanted: int) -> None:
    """A reply must have text, and as many tokens as were asked for."""
    if reply.generated != wanted or not reply.text:
        message = f"{wanted} tokens were asked for, and {reply.generated} came: {reply.text[:80]!r}"
        key = "timed-reply-length" if reply.generated != wanted else "timed-reply-is-empty"
        result.find(Cause.DEGENERATE_OUTPUT, message, key=key, size=max(1, abs(wanted - reply.generated)))


def _overlap(replies: Sequence[Reply]) -> bool:
    """Whether there was a moment at which all the replies were streaming."""
    if not all(reply.arrivals for reply in replies):
        return False
    last_to_begin = max(reply.arrivals[0] for reply in replies)
    first_to_end = min(reply.arrivals[-1] for reply in replies)
    return last_to_begin < first_to_end


def _read_clocks(sample: Sample, case: SpeedCase, replies: Sequence[Reply]) -> None:
    """Adds one round's values to the sample. What a clock cannot tell is 0, from which no ratio is made.

    A rate is that of all the streams together. The server's clock is used only for one stream: it times each slot by
    itself, and leaves out its wait for the others, so it would reward serving them in turn.
    """
    if case.kind == "decode":
        arrivals: list[float] = []
        for reply in replies:
            arrivals += reply.arrivals
        seconds = max(arrivals, default=0) - min(arrivals, default=0)
        tokens = sum(reply.generated - 1 for reply in replies)  # each first token comes out of the prefill
        servers_rate = replies[0].decode_rate
    else:
        seconds = max(reply.ttft or 0 for reply in replies)
        tokens = sum(reply.prefilled for reply in replies)
        servers_rate = replies[0].prefill_rate
        sample.by_client[dataclasses.replace(case, kind="ttft")].append(seconds)
    sample.by_client[case].append(tokens / seconds if seconds else 0)
    if case.streams == 1:
        sample.by_server[case].append(servers_rate or 0)
