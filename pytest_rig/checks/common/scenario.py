"""The `scenario` decorator, and the checks that it adds to every scenario besides its own subject."""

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

_COLLAPSE_SHARE_OF_DECODE = 1 / 20
"""Several deep streams at once can each be ten times slower than one on an empty context."""
_COLLAPSE_SHARE_OF_PREFILL = 1 / 200
"""A short reply that waits for another's prefill gets a token for every 30 or so of that prompt's."""
_FEWEST_TOKENS_FOR_A_RATE = 16
_SHORTEST_JUDGED_PROMPT = 16
"""Tokens. After a shorter prompt, any text is a fair continuation."""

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
    """The replies' generated tokens a second, taken together. None if no reply has a rate."""
    return _overall_rate([(reply.generated, reply.decode_rate) for reply in replies if reply.decode_rate])


def prefill_rate(replies: Sequence[Reply]) -> float | None:
    """The replies' prefilled tokens a second, taken together. None if no reply has a rate."""
    return _overall_rate([(reply.prefilled, reply.prefill_rate) for reply in replies if reply.prefill_rate])


def _overall_rate(tokens_and_rates: Sequence[tuple[int, float]]) -> float | None:
    """All tokens over all the time, so that a slow reply weighs as much as it lasted."""
    if not tokens_and_rates:
        return None
    total_tokens = sum(tokens for tokens, _ in tokens_and_rates)
    total_seconds = sum(tokens / rate for tokens, rate in tokens_and_rates)
    return total_tokens / total_seconds


def scenario(function: Callable[Concatenate[Server, P], R]) -> Callable[Concatenate[Server, P], R]:
    """Decorates a function that takes a server and returns a result.

    The result is then recorded whether or not the test judges it, and `check_in_common` looks at all its replies.
    """

    @functools.wraps(function)
    def run(server: Server, /, *args: P.args, **kwargs: P.kwargs) -> R:
        start = time.monotonic()
        events_before = logged_events(server)
        replies: list[Reply] = []
        server.listeners.append(replies)
        try:
            result = function(server, *args, **kwargs)
        finally:
            server.listeners.pop()
        check_in_common(result, server, replies, events_before)
        result.seconds = round(time.monotonic() - start, 3)
        server.test.add(result)
        return result

    return run


def check_in_common(result: Result, server: Server, replies: Sequence[Reply], before: collections.Counter[str]) -> None:
    """Adds to the result the log's events, faults in the replies, and workers that hold no weights.

    `before` is what `logged_events` returned before the first of the replies.
    """
    launch = server.launch
    result.launch = launch
    after = logged_events(server)
    for name in after:
        result.measure(name, after[name] - before[name])
    if "context_shifts" in after:
        result.bars.setdefault("context_shifts", at_most(0))

    check_truncation(result, replies)
    if launch.writes_language:  # the text of random weights means nothing
        check_degeneration(result, replies)
    check_collapse(result, replies, _collapse_rate(server))
    if launch.server.flags.value("-sm") != "none":
        result.findings += idle_workers(server)


def logged_events(server: Server) -> collections.Counter[str]:
    """How often each kind of event, such as a context shift, has been logged so far by all processes together."""
    watch.sync(server.deployment)
    counts: collections.Counter[str] = collections.Counter()
    for reading in server.deployment.readings.values():
        counts.update(reading.events)
    return counts


def check_truncation(result: Result, replies: Sequence[Reply]) -> None:
    """Adds a finding if the server ran out of context. Its size is the share of replies in which it did."""
    truncated = sum(reply.truncated for reply in replies)
    if truncated:
        message = f"the server ran out of context in {truncated} of {len(replies)} replies"
        result.find(Cause.KV_LOST, message, key="truncated-replies", size=truncated / len(replies))


def check_degeneration(result: Result, replies: Sequence[Reply]) -> None:
    """Adds a finding for each kind of degenerate text in the replies. Its size is the share of replies that have it."""
    descriptions: dict[str, list[str]] = collections.defaultdict(list)
    for reply in replies:
        if reply.prompt_length < _SHORTEST_JUDGED_PROMPT:
            continue
        if flaw := degeneration(reply.text, may_loop=reply.forced):
            descriptions[flaw.kind].append(flaw.description)
    for kind, found in descriptions.items():
        message = f"{len(found)} of {len(replies)} replies are degenerate"
        share = len(found) / len(replies)
        result.find(Cause.DEGENERATE_OUTPUT, message, lines=found[:3], key=f"degenerate-replies[{kind}]", size=share)


def check_collapse(result: Result, replies: Sequence[Reply], limit: float) -> None:
    """Adds a finding if a reply was decoded at `limit` tokens a second or less.

    Its size grows both with the share of such replies and with how far they fall below the limit.
    """
    long_replies = [reply for reply in replies if reply.decode_rate and reply.generated >= _FEWEST_TOKENS_FOR_A_RATE]
    collapsed = [reply.decode_rate for reply in long_replies if reply.decode_rate and reply.decode_rate <= limit]
    if collapsed:
        message = f"decode collapsed to {min(collapsed):.2f} t/s; {limit:g} or less counts as a collapse"
        size = sum(limit / rate for rate in collapsed) / len(long_replies)
        result.find(Cause.COLLAPSE, message, key="decode-collapsed", size=size)


def _collapse_rate(server: Server) -> float:
    """The decode rate that counts as a collapse: the cell's, or else the rig's.

    Where the baseline's rates are known, the default is kept well under them. On a rig that is always that slow, chance
    would otherwise decide which build collapses.
    """
    launch = server.launch
    of_the_cell = launch.rig.cells[launch.cell].collapse if launch.cell else None
    if of_the_cell is not None:
        return of_the_cell
    if "collapse" in launch.rig.model_fields_set:
        return launch.rig.collapse
    by_decode = server.allowance.decode_rate * _COLLAPSE_SHARE_OF_DECODE
    by_prefill = server.allowance.prefill_rate * _COLLAPSE_SHARE_OF_PREFILL
    return min(launch.rig.collapse, by_decode, by_prefill)
