"""Times one boot within an allowance. The first boot watches the clock, and the later ones repeat what it did.

A climb gives these ratios:

    prefill, ttft      the first half of the chunks, by the server's clock and by the client's
    prefill at depth   the second half
    decode at depth    replies behind the whole prompt
    decode             replies to a short prompt
    decode x4          replies on all the launch's slots at once, here four

The workloads are generators that pause after each timed round, so that two boots can take turns.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common.conversation import tokens_of
from pytest_rig.checks.speed.samples import SpeedCase
from pytest_rig.checks.speed.workload import LEAD_IN, SAMPLING, Prompts, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.server import Server

SHORT_REPLY = 16
"""Tokens. Many short replies tell more of the noise than a few long ones."""
_FULL_SIZE = 2000
"""A boot's requests take at most as long as the launch needs to generate so many tokens."""
_LEAST_FULL_SIZE = 1.5
"""Seconds."""
_LEAST_FOR_A_STEP = 1 / 6
"""The share of those that a step gets even after the others have overrun. Very short rounds are noisy, and cheap."""
_FOR_THE_CLIMB = 0.68
"""The share of a boot's time in which the context is filled."""
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 16
_LEAST_CHUNKS = 4
_ENOUGH_CHUNKS = 48
"""A context that is full after fewer is filled again."""
_LEAST_DEPTH = 256
"""Less is not worth ratios of its own."""
_MOST_STREAMS = 16
_USABLE_CONTEXT = 0.9
"""The other build may get a little less, where `--fit` chooses."""
_PATIENCE = 1.5
"""A later boot is cut short once it has taken this many times its allowance."""
_WARM_UP_PROMPT = 128
_DEEP_LEAD_IN = 4
"""The new tokens before a reply at depth. On a CPU, each of so few costs as much as a generated one."""

Wanted = Mapping[SpeedCase, float]
"""The cases that a boot is to time, each with the share of the first boot's rounds that it gets."""


@dataclass
class Plan:
    """What the first boot did."""

    cases: list[SpeedCase] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """How often each step was repeated."""
    chunk: int = 0
    """The tokens by which each request of the climb fills the context. 0 if there is no climb."""
    generated: int = SHORT_REPLY
    seconds: float = 0.0


class Clock:
    """Says how often to repeat each step of one boot."""

    def __init__(self, server: Server, watch: Stopwatch, start: float, first: Plan | None, boots: int = 1) -> None:
        """`start` is when the first request was sent. `first` is None on the first boot. `boots` take turns."""
        self.is_first = first is None
        self.plan = first or Plan()
        self.start = start
        allowance = server.allowance
        self.decode_rate = _best_rate(allowance.decode_rate, watch.answer.decode_rate)
        if self.is_first:
            full_size = max(_LEAST_FULL_SIZE, _FULL_SIZE / self.decode_rate)
            self.seconds = min(allowance.seconds, full_size)
        else:
            self.seconds = boots * _PATIENCE * max(allowance.seconds, self.plan.seconds)

    def moment(self, share: float) -> float:
        """When that share of the boot's time is over."""
        return self.start + share * self.seconds

    def share_of_the_rest(self, steps: int) -> float:
        """The moment until which a step may last, if so many are to share the time that is left."""
        now = time.monotonic()
        least = min(self.seconds, _LEAST_FULL_SIZE) * _LEAST_FOR_A_STEP
        return now + max(least, (self.moment(1) - now) / steps)

    def repeat(self, step: str, until: float, least: int, most: int, share: float = 1.0) -> Iterator[int]:
        """Counts from 0 while another round would end before `until`.

        A later boot counts as far as the first did, or to that share of it.
        """
        is_planned = step in self.plan.counts
        if is_planned:
            planned = self.plan.counts[step]
            most = min(planned, max(least, math.ceil(share * planned)))
            until = math.inf if self.is_first else self.moment(1)
        done = 0
        last_round = 0.0
        while done < most and (done < least or time.monotonic() + last_round < until):
            began = time.monotonic()
            yield done
            last_round = time.monotonic() - began
            done += 1
        self.plan.counts.setdefault(step, done)


def _best_rate(*rates: float | None) -> float:
    """The highest of those that are known. A first request is often slow."""
    return max((rate for rate in rates if rate and math.isfinite(rate)), default=1.0)


def room_and_streams(server: Server, candidate: Launch) -> tuple[int, int]:
    """The tokens that one slot may hold, and the slots, as far as both this server and the candidate have them."""
    room = server.slot_context
    slots = server.slots
    own, other = server.launch.server.settings, candidate.server.settings
    if other.number("-np") != own.number("-np"):
        asked = int(other.number("-np") or 0)
        slots = min(slots, asked) if asked > 0 else 1
        room = min(room, server.context // max(1, asked))
    if other.number("-c") != own.number("-c") and other.number("-c"):
        room = min(room, int(other.number("-c") or 0) // max(1, int(other.number("-np") or 0)))
    return room, min(slots, _MOST_STREAMS)


def time_listed(watch: Stopwatch, clock: Clock, work: Workload, wanted: Wanted) -> Iterator[None]:
    """Times these cases. They share the time alike, unless the workload gives `repeats`."""
    # The deepest request goes first, as the warm-up has left its past in the slot.
    requests = sorted(dict.fromkeys(case.request for case in wanted), key=lambda case: -case.depth)
    least, most = _LEAST_ROUNDS, _MOST_ROUNDS
    if "repeats" in work.model_fields_set:
        least = most = work.repeats
    for number, request in enumerate(requests):
        until = clock.share_of_the_rest(len(requests) - number)
        share = max(wanted[case] for case in wanted if case.request == request)
        for _ in clock.repeat(str(request), until, least, most, share):
            watch.time(request)
            yield


def share_of_a_boot(wanted: Collection[SpeedCase]) -> float:
    """About how much of its first boot's time `Climb` needs to time only these cases."""
    climb = 0.0
    if any(case.depth for case in wanted):
        climb = _FOR_THE_CLIMB
    elif any(case.kind != "decode" for case in wanted):
        climb = _FOR_THE_CLIMB / 2
    decodes = sum(case.kind == "decode" for case in wanted)
    return climb + (1 - _FOR_THE_CLIMB) * decodes / 3


class Climb:
    """Times a boot on a workload that follows from the launch.

    One prompt grows chunk by chunk, and each chunk is a sample of prefill. Replies are then timed behind it, on an
    empty context, and on all slots at once. No request makes the server wind its cache back, which some models cannot.
    """

    def __init__(self, watch: Stopwatch, clock: Clock, prompts: Prompts, work: Workload, candidate: Launch) -> None:
        self._watch = watch
        self._server = watch.server
        self._clock = clock
        self._plan = clock.plan
        self._prompts = prompts
        self._work = work
        self._candidate = candidate
        room, self._streams = room_and_streams(self._server, candidate)
        self._room = int(room * _USABLE_CONTEXT) if clock.is_first else room - 1
        self._context: list[int] = []
        """What the first slot holds."""

    def run(self, wanted: Wanted | None) -> Iterator[None]:
        """Times the wanted cases. The first boot has None, and puts all its cases into the plan."""
        warm_up = self._warm_up()
        yield
        climbs: list[list[Reply]] = []
        if wanted is None:
            self._choose_sizes(warm_up)
            climbs = yield from self._fill_context(to_the_top=True, share=1)
            self._plan.cases = self._cases()
            wanted = dict.fromkeys(self._plan.cases, 1.0)
        elif any(case.kind != "decode" or case.depth for case in wanted):
            # A decode at depth needs just the one climb that is always made.
            share = max((wanted[case] for case in wanted if case.kind != "decode"), default=0)
            climbs = yield from self._fill_context(to_the_top=any(case.depth for case in wanted), share=share)
        for chunks in climbs:
            self._record_chunks(chunks, wanted)

        decodes = [case for case in wanted if case.kind == "decode"]
        decodes.sort(key=lambda case: -case.depth)
        for number, case in enumerate(decodes):
            until = self._clock.share_of_the_rest(len(decodes) - number)
            if case.depth:
                yield from self._decode_at_depth(case, until, wanted[case])
            elif case.streams <= self._server.slots:
                for _ in self._clock.repeat(str(case), until, _LEAST_ROUNDS, _MOST_ROUNDS, wanted[case]):
                    self._watch.time(case)
                    yield

    def _warm_up(self) -> Reply:
        """Replaces what earlier checks have left in the other slots, which slows a shared cache, and prefills once."""
        for slot in range(1, self._streams):
            self._server.complete(self._prompts.get(self._server, "blank", 4), 1, id_slot=slot, cache_prompt=False)
        prompt = self._prompts.get(self._server, "warm-up", min(_WARM_UP_PROMPT, self._room))
        return self._server.complete(prompt, 1, id_slot=0, cache_prompt=False)

    def _choose_sizes(self, warm_up: Reply) -> None:
        clock = self._clock
        tokens_a_case = clock.decode_rate * clock.seconds * (1 - _FOR_THE_CLIMB) / 3
        self._plan.generated = _power_of_two_below(tokens_a_case / 8, least=SHORT_REPLY // 2, most=4 * SHORT_REPLY)
        self._plan.generated = min(self._plan.generated, _power_of_two_below(self._room / 16, least=8, most=math.inf))

        rate = _best_rate(self._server.allowance.prefill_rate, warm_up.prefill_rate)
        tokens = rate * clock.seconds * _FOR_THE_CLIMB
        # Two micro-batches in a request let several cards work at once, as they do on a long prompt.
        launches = (self._server.launch, self._candidate)
        wanted = 2 * max(launch.server.settings.number("-ub") or 512 for launch in launches)
        most = max(wanted, min(tokens, self._room) / 32)
        self._plan.chunk = _power_of_two_below(min(tokens / 24, self._room / 8), least=16, most=most)

    def _fill_context(self, *, to_the_top: bool, share: float) -> Generator[None, None, list[list[Reply]]]:
        """Fills the first slot as far as time and room allow, and again if that was quick. Returns the replies."""
        chunk = self._plan.chunk
        for_replies = min(_MOST_ROUNDS * (_DEEP_LEAD_IN + self._plan.generated), self._room // 4)
        most = max(1, (self._room - for_replies) // chunk)
        until = self._clock.moment(_FOR_THE_CLIMB)
        climbs: list[list[Reply]] = []
        for number in self._clock.repeat("climbs", until, least=1, most=_ENOUGH_CHUNKS, share=share):
            replies: list[Reply] = []
            self._context = []
            for step in self._clock.repeat("chunks", until, min(_LEAST_CHUNKS, most), most):
                is_beyond_what_is_wanted = not to_the_top and step >= self._shallow_chunks
                if is_beyond_what_is_wanted or len(self._context) + chunk >= self._room:
                    break
                replies.append(self._extend(f"climb {number} {step}", chunk, 1))
                self._server.test.say(f"speed, {len(self._context)} tokens deep")
                yield
            climbs.append(replies)
            if len(climbs) * self._plan.counts.setdefault("chunks", len(replies)) >= _ENOUGH_CHUNKS:
                break
        self._plan.counts.setdefault("climbs", len(climbs))
        return climbs

    def _extend(self, purpose: str, tokens: int, generated: int) -> Reply:
        """Adds so many tokens to the first slot's prompt, and has it answered."""
        is_cached = bool(self._context)
        self._context += self._prompts.get(self._server, purpose, tokens, opens=not is_cached)
        return self._server.complete(self._context, generated, id_slot=0, cache_prompt=is_cached, **SAMPLING)

    @property
    def _depth(self) -> int:
        """Where the climb ends. 0 if that is too shallow for ratios of its own."""
        chunks = self._plan.counts["chunks"]
        depth = chunks * self._plan.chunk
        return depth if depth >= _LEAST_DEPTH and chunks >= _LEAST_CHUNKS else 0

    @property
    def _shallow_chunks(self) -> int:
        """How many of the climb's chunks count as plain prefill. The others are at depth."""
        chunks = self._plan.counts["chunks"]
        return (chunks + 1) // 2 if self._depth else chunks

    def _cases(self) -> list[SpeedCase]:
        chunk, generated = self._plan.chunk, self._plan.generated
        cases = [SpeedCase("prefill", chunk, is_fitted=True), SpeedCase("decode", generated, is_fitted=True)]
        if self._shallow_chunks > 1:
            cases.append(SpeedCase("ttft", chunk, is_fitted=True))
        if self._depth:
            cases.append(SpeedCase("prefill", chunk, self._depth, is_fitted=True))
            cases.append(SpeedCase("decode", generated, self._depth, is_fitted=True))
        streams = min(self._streams, (self._server.context - 1) // (LEAD_IN + generated))
        if streams > 1:
            cases.append(SpeedCase("decode", generated, streams=streams, is_fitted=True))
        return [case for case in cases if case.kind in self._work.metrics]

    def _record_chunks(self, replies: Sequence[Reply], wanted: Collection[SpeedCase]) -> None:
        chunk = self._plan.chunk
        for step, reply in enumerate(replies):
            depth = 0 if step < self._shallow_chunks else self._depth
            for case in wanted:
                # The first request also waits while the server saves the slot's last prompt, whatever that was.
                is_measured = case.kind == "prefill" or (case.kind == "ttft" and step > 0)
                if is_measured and case.depth == depth:
                    self._watch.record_chunk(case, reply, step * chunk)

    def _decode_at_depth(self, case: SpeedCase, until: float, share: float) -> Iterator[None]:
        """Goes on from the climb's prompt. If that was cut short, there is nothing to compare."""
        if len(self._context) < case.depth:
            return
        most = min(_MOST_ROUNDS, (self._room - case.depth) // (_DEEP_LEAD_IN + case.tokens))
        for number in self._clock.repeat(str(case), until, min(_LEAST_ROUNDS, most), most, share):
            if len(self._context) + _DEEP_LEAD_IN + case.tokens > self._room:
                break
            reply = self._extend(f"deep {number}", _DEEP_LEAD_IN, case.tokens)
            self._watch.record(case, [reply])
            self._context += tokens_of(self._server, reply)[: case.tokens]
            yield


def _power_of_two_below(value: float, least: int, most: float) -> int:
    """The largest power of two that is at most `value` and `most`; or `least`, if that is more."""
    return max(least, 1 << int(math.log2(max(1, min(value, most)))))
