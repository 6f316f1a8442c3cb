"""What every scenario checks and records, besides its own subject."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from pytest_rig.checks.common.composition import idle_workers
from pytest_rig.checks.common.degenerate import degeneration
from pytest_rig.config.bars import at_most
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime import watch
from pytest_rig.runtime.server import Server

P = ParamSpec("P")
R = TypeVar("R", bound=Result)

_ENOUGH_FOR_A_RATE = 16
_ENOUGH_TO_GO_ON = 16
"""After a shorter prompt, any text is a fair continuation."""

measures(
    context_shifts=Measure(cause=Cause.KV_LOST),
    evictions=Measure(cause=Cause.KV_LOST),
    prefill_rate=Measure("t/s"),
    decode_rate=Measure("t/s"),
    ttft=Measure("s"),
    depth=Measure("tokens"),
    reprefilled=Measure("tokens", Cause.CACHE_NOT_REUSED),
    reuse=Measure("share", Cause.CACHE_NOT_REUSED),
    leaks=Measure(cause=Cause.LEAK),
)


def decode_rate(replies: Sequence[Reply]) -> float | None:
    """Tokens over time, so that a slow reply weighs as long as it lasted."""
    timed = [(reply.generated, reply.decode_rate) for reply in replies if reply.decode_rate]
    return sum(n for n, _ in timed) / sum(n / rate for n, rate in timed) if timed else None


def prefill_rate(replies: Sequence[Reply]) -> float | None:
    timed = [(reply.prefilled, reply.prefill_rate) for reply in replies if reply.prefill_rate]
    return sum(n for n, _ in timed) / sum(n / rate for n, rate in timed) if timed else None


def scenario(function: Callable[Concatenate[Server, P], R]) -> Callable[Concatenate[Server, P], R]:
    """Makes a function a scenario: its result is recorded, judged or not, and gets the checks that all share."""

    def observe(server: Server, /, *args: P.args, **kwargs: P.kwargs) -> R:
        replies: list[Reply] = []
        before = logged_events(server)
        server.listeners.append(replies)
        try:
            result = function(server, *args, **kwargs)
        finally:
            server.listeners.pop()
        check_in_common(result, server, replies, before)
        return result

    @functools.wraps(function)
    def run(server: Server, /, *args: P.args, **kwargs: P.kwargs) -> R:
        draws = server.test.draws.copy()

        def replay(other: Server) -> R:
            other.test.draws = draws.copy()
            return observe(other, *args, **kwargs)

        start = time.monotonic()
        result = observe(server, *args, **kwargs)
        result.replay, result.seconds = replay, round(time.monotonic() - start, 3)
        server.test.add(result)
        return result

    return run


def check_in_common(result: Result, server: Server, replies: Sequence[Reply], before: collections.Counter[str]) -> None:
    """`before` are the `logged_events` of before the replies."""
    result.launch = server.launch
    _count_events(result, before, logged_events(server))
    _check_replies(result, server, replies)
    if server.launch.server.flags.value("-sm") != "none":
        result.findings += idle_workers(server)


def logged_events(server: Server) -> collections.Counter[str]:
    watch.sync(server.deployment)
    counts: collections.Counter[str] = collections.Counter()
    for reading in server.deployment.readings.values():
        counts.update(reading.events)
    return counts


def _count_events(result: Result, before: collections.Counter[str], after: collections.Counter[str]) -> None:
    for name in after:
        result.measure(name, after[name] - before[name])
    if "context_shifts" in after:
        result.bars.setdefault("context_shifts", at_most(0))


def _check_replies(result: Result, server: Server, replies: Sequence[Reply]) -> None:
    launch = server.launch
    if cut := sum(reply.truncated for reply in replies):
        result.find(Cause.KV_LOST, f"the server ran out of context in {cut} of {len(replies)} replies")
    judged = [reply for reply in replies if launch.speaks and reply.prompt_length >= _ENOUGH_TO_GO_ON]
    if flaws := [flaw for reply in judged if (flaw := degeneration(reply.text, may_loop=reply.forced))]:
        result.find(Cause.DEGENERATE_OUTPUT, f"{len(flaws)} of {len(replies)} replies are degenerate", lines=flaws[:3])
    own = launch.rig.cells[launch.cell].collapse if launch.cell else None
    limit = launch.rig.collapse if own is None else own
    rates = [reply.decode_rate for reply in replies if reply.decode_rate and reply.generated >= _ENOUGH_FOR_A_RATE]
    if rates and min(rates) <= limit:
        result.find(Cause.COLLAPSE, f"decode collapsed to {min(rates):.2f} t/s; {limit:g} or less counts as one")
