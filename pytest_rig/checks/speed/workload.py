"""The work on which one boot is timed, by the server's clock and by ours."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import CACHE_SLACK, refuse_overflow
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.scenario import check_in_common, logged_events
from pytest_rig.config.checks import SpeedMetric, Workload
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Cause, InputError
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

LEAD_IN = 32
"""The new tokens before a timed decode."""
_CHECKED = 64
"""The most tokens of the greedy warm-up reply. Made to go on for longer, even a sound model loops."""
_SAMPLING = {"temperature": 0.8, "seed": 0, "ignore_eos": True}
"""For timed requests, which may be of any length."""
_TRIES = 6
"""For requests that were to run at once, and missed each other."""
_READ = 3
"""The rounds of each request whose text is judged. Among hundreds, even a sound model would say something odd."""


@dataclass(frozen=True)
class SpeedCase:
    """One thing that gets a ratio."""

    kind: SpeedMetric
    tokens: int
    depth: int = 0
    streams: int = 1

    @property
    def size(self) -> str:
        return f"{self.tokens}{f' at {self.depth}' * bool(self.depth)}{f' x{self.streams}' * (self.streams > 1)}"

    @property
    def request(self) -> SpeedCase:
        """A TTFT comes from the requests of its prefill."""
        return dataclasses.replace(self, kind="prefill") if self.kind == "ttft" else self

    def __str__(self) -> str:
        return f"{self.kind} {self.size}"


def cases_of(work: Workload) -> list[SpeedCase]:
    """TTFT is judged on the shortest prompt only: on the others it is prefill again, and would widen every interval."""
    lengths: dict[SpeedMetric, Sequence[int]] = {
        "prefill": sorted(work.prefill),
        "decode": [work.generated],
        "ttft": [min(work.prefill)] if work.source == "server" else [],
    }
    grid = itertools.product(work.depths, work.concurrency, work.metrics)
    return list(
        dict.fromkeys(SpeedCase(kind, n, depth, streams) for depth, streams, kind in grid for n in lengths[kind])
    )


class Prompts:
    """The same for every boot. Each model's are tokenized once."""

    def __init__(self, seed: float) -> None:
        self._seed = seed
        self._made: dict[tuple[str, str, int], list[int]] = {}

    def get(self, server: Server, purpose: str, length: int) -> list[int]:
        key = (server.launch.model, purpose, length)
        if length and key not in self._made:
            self._made[key] = prose.prompt(server, random.Random(f"{self._seed}/{purpose}/{length}"), length)
        return self._made.get(key, [])


Rounds = dict[SpeedCase, list[float]]


@dataclass
class Sample:
    """What one boot gave."""

    boot: int
    by_server: Rounds = field(default_factory=lambda: collections.defaultdict(list))
    by_client: Rounds = field(default_factory=lambda: collections.defaultdict(list))
    flags: set[str] = field(default_factory=set)

    @property
    def rounds(self) -> Rounds:
        """By the server's clock, where that can tell."""
        return {**self.by_client, **self.by_server}

    def __getitem__(self, case: SpeedCase) -> float:
        return median(self.rounds[case])


class Stopwatch:
    """Times one boot. It raises as soon as the output is not sound, for then its speed means nothing."""

    def __init__(self, server: Server, work: Workload, cases: Sequence[SpeedCase], prompts: Prompts) -> None:
        """Warms the server up."""
        for case in cases:
            if case.streams > server.slots:
                where, need = server.launch.rig.where("perf.concurrency"), f"{case.streams} requests at once"
                raise InputError(f"{where}: {need} need as many slots, not {server.slots}; see -np")
            refuse_overflow(server, case.streams, case.depth + case.tokens + (LEAD_IN if case.kind == "decode" else 1))
        self.server, self.sample, self._prompts = server, Sample(server.deployment.number), prompts
        self._result, self._events = Result(f"One boot of {server.launch}"), logged_events(server)
        self._attempts = collections.Counter[SpeedCase]()

        options = {"id_slot": 0, "ignore_eos": True, "cache_prompt": False}
        length = min(work.generated, _CHECKED)
        self.answer = server.complete(prompts.get(server, "check", 2 * LEAD_IN), length, n_probs=TOP, **options)
        self._replies = [self.answer]
        _require_whole(self._result, self.answer, length)
        self.check()
        if longest := max((case.tokens for case in cases if case.kind != "decode"), default=0):
            past = prompts.get(server, "past 0", max(case.depth for case in cases))  # which then need not be read again
            server.complete((past + prompts.get(server, "warm-up", longest))[:longest], 1, **options)

    def time(self, request: SpeedCase) -> None:
        for _ in range(_TRIES):
            replies = _round(self._result, self.server, request, self._prompts, self._attempts[request])
            self._attempts[request] += 1
            self._replies += replies if self._attempts[request] <= _READ else []
            if self._result.findings or request.kind != "decode" or request.streams == 1 or _overlap(replies):
                break
        else:
            self._result.find(Cause.NO_OVERLAP, f"{request}: the requests were sent at once, but answered in turn")
        if self._result.findings:
            self.check()
        _read_clocks(self.sample, request, replies)

    def check(self) -> None:
        check_in_common(self._result, self.server, self._replies, self._events)
        self._replies = []
        launch = self.server.launch
        if findings := rule(self._result, {}, {} if launch.variant == BASELINE else launch.rig.bars_of(launch.cell))[1]:
            self._result.texts["warm-up reply"] = self.answer.text
            self.server.test.add(self._result)
            raise launch.fault(*findings)


def _round(result: Result, server: Server, case: SpeedCase, prompts: Prompts, attempt: int) -> list[Reply]:
    """One request on each of the case's slots."""
    new, generated = (LEAD_IN, case.tokens) if case.kind == "decode" else (case.tokens, 1)
    whole = []
    for slot in range(case.streams):
        past = prompts.get(server, f"past {slot}", case.depth)
        whole.append(past + prompts.get(server, f"{case.kind} {case.depth} {slot} {attempt}", new))
        if past:
            server.complete(past, 1, id_slot=slot, cache_prompt=True)

    def send(slot: int) -> Reply:
        # Filling one slot may have moved another's past to host memory, from where only the server can choose it.
        place = {} if case.depth and case.streams > 1 else {"id_slot": slot}
        return server.complete(whole[slot], generated, cache_prompt=bool(case.depth), **place, **_SAMPLING)

    replies = side_by_side(send, range(case.streams))
    for reply in replies:
        if not case.depth:
            require_cold(result, reply)
        elif case.kind != "decode" and abs(reply.cached - case.depth) > CACHE_SLACK:
            cause = Cause.CACHE_NOT_REUSED if reply.cached < case.depth else Cause.NOT_COLD
            result.find(cause, f"{case} was to start from {case.depth} cached tokens, and found {reply.cached}")
        if case.kind == "decode":
            _require_whole(result, reply, generated)
    return replies


def _require_whole(result: Result, reply: Reply, wanted: int) -> None:
    if reply.generated != wanted or not reply.text:
        message = f"{wanted} tokens were asked for, and {reply.generated} came: {reply.text[:80]!r}"
        result.find(Cause.DEGENERATE_OUTPUT, message)


def _overlap(replies: Sequence[Reply]) -> bool:
    """Whether there was a moment at which all were streaming."""
    streams = [reply.arrivals for reply in replies]
    return all(streams) and max(times[0] for times in streams) < min(times[-1] for times in streams)


def _read_clocks(sample: Sample, case: SpeedCase, replies: Sequence[Reply]) -> None:
    """Rates are of all streams together. What a clock cannot tell is 0, from which no ratio is made."""
    if case.kind == "decode":
        arrivals = [arrival for reply in replies for arrival in reply.arrivals]
        span = max(arrivals, default=0) - min(arrivals, default=0)
        sample.by_client[case].append(span and sum(reply.generated - 1 for reply in replies) / span)
        if case.streams == 1:  # the sum of the slots' own rates would reward serving them in turn
            sample.by_server[case].append(replies[0].decode_rate or 0)
        return
    wait = max(reply.ttft or 0 for reply in replies)
    sample.by_client[dataclasses.replace(case, kind="ttft")].append(wait)
    sample.by_client[case].append(wait and sum(reply.prefilled for reply in replies) / wait)
    if case.streams == 1:  # a slot's own clock leaves out its wait for the others
        sample.by_server[case].append(replies[0].prefill_rate or 0)
