"""The soak: bursts of mixed traffic, and between them a fixed probe and a reading of what each process uses.

Between bursts the server is left idle, and its slots are erased, or overwritten where it cannot do that. Each reading
goes to disk at once, so a soak that was killed still has its charts. The server's log grows by about 15 kB a request.
At `-lv 4` it lists the whole prompt cache at every request, so a thousand distinct prompts make about 100 MB.
"""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import dataclass

from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.scenario import check_in_common, logged_events
from pytest_rig.checks.soak.decay import WHOLE, Decay, describe, find_decay
from pytest_rig.checks.soak.eviction import overfill_cache
from pytest_rig.checks.soak.leaks import judge_growth, trends_of
from pytest_rig.checks.soak.passive import growth_on_shared_boots
from pytest_rig.checks.soak.probe import Probe
from pytest_rig.checks.soak.traffic import Traffic
from pytest_rig.checks.soak.usage import UsageMeter, empty_slots
from pytest_rig.config.rig import BASELINE
from pytest_rig.config.units import parse_duration
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.slots import erase_slots

measures(requests=Measure(), soaked=Measure("s"), probe_speed=Measure("ratio", Cause.SLOWER))

_LONGEST = 1800.0
"""Seconds, for a soak with no duration, and for a second soak."""
_ENOUGH = 400
"""The requests after which a soak with no duration may end."""
_ENOUGH_ON_A_STAND_IN = 1000
"""After so many, a stand-in's soak also ends if no rise is shown, though a small one is not ruled out."""
_BURST = 1 / 40
"""A burst's share of the requests so far. Bursts grow, so that a soak of any length has only hundreds of readings."""
_FILLING = 60.0
"""Seconds for filling the host cache, or a tenth of a longer soak."""
_FOR_TRAFFIC = 0.85
"""Of the time allowed. The rest is for the host cache and the fresh boots."""
_PAUSE_CHANCE = 0.2
_LONGEST_PAUSE = 120.0


def soak(rig: Rig, duration: float | str | None = None) -> Result:
    """Sends mixed traffic, and fails if memory, files or threads grow, or if a fixed probe changes or slows down.

    It runs for `duration`, by default `--rig-soak` or the rig's `soak.duration`. With none, until growth is decided.
    Where rig time is short and there is none, it only compares what the other checks' requests leave behind.
    """
    wanted = _wanted_seconds(rig, duration)
    if not wanted and rig.test.allowance.is_limited and rig.has_variant(BASELINE):
        return growth_on_shared_boots(rig)
    server = rig.serve(rig.plan())
    server.require_ownership()
    result = Result(f"Soak of {server.launch}", launch=server.launch)
    events = logged_events(server)
    traffic = Traffic(server)
    meter = UsageMeter(server)
    rig.test.add(result)

    start = time.monotonic()
    allowed = min(wanted or _LONGEST, rig.time_allowed * _FOR_TRAFFIC)
    try:
        empty_slots(server)
        probe = Probe(server)
        ended_early = _run(server, traffic, probe, meter, result, start + allowed, may_end_early=not wanted)
    except RigFault:
        _save_requests(server, traffic, result)
        raise
    finally:
        result.seconds = round(time.monotonic() - start, 3)
        result.measure("requests", traffic.requests)
        result.measure("soaked", result.seconds)

    judge_growth(result, meter.usage, advice_on_length(wanted, allowed, ended_early=ended_early))
    check_in_common(result, server, [probe.first], events)
    if trends_of(meter.usage):  # a run that is too short for a trend has not aged the server either
        _fill_cache(rig, server, result)
        _judge_speed(rig, server, probe, result, traffic.requests)
    if wanted and allowed < wanted:
        message = f"--rig-deadline left {allowed:.0f} s of the {wanted:.0f} s that were asked for"
        result.find(None, message, key="soak-cut-by-deadline")
    if result.on_miss or any(finding.cause for finding in result.findings):
        _save_requests(server, traffic, result)
    return result


def _wanted_seconds(rig: Rig, duration: float | str | None) -> float | None:
    if not isinstance(duration, str):
        return duration or rig.config.soak.duration
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise InputError(f"soak(duration=...): {error}") from None


def advice_on_length(wanted: float | None, allowed: float, *, ended_early: bool) -> str:
    """What ended the soak, and so what would make it longer. It is said when too little was seen."""
    if ended_early:
        return "the soak ended early, since something else grows"
    if allowed < (wanted or _LONGEST):
        return f"--rig-deadline left the soak only {allowed:.0f} s, so give a later deadline"
    if wanted:
        return f"give the soak more than the {wanted:g} s that were asked for (--rig-soak)"
    return f"a soak with no duration ends after {_LONGEST / 60:.0f} minutes, so give it a longer one (--rig-soak)"


def _run(
    server: Server,
    traffic: Traffic,
    probe: Probe,
    meter: UsageMeter,
    result: Result,
    end: float,
    *,
    may_end_early: bool,
) -> bool:
    """Sends bursts until the monotonic clock reaches `end`. Returns whether it ended early, with growth decided."""
    test = server.test
    start = time.monotonic()
    rng = test.random("gaps")
    rows: list[dict[str, float]] = []
    result.tables["soak"] = rows
    first_grew_at: int | None = None
    while time.monotonic() < end:
        elapsed = time.monotonic() - start
        progress = "soaking" if may_end_early else f"second {elapsed:.0f} of {end - start:.0f}"
        test.say(f"{traffic.requests} requests, {progress}")
        _send_burst(traffic, end)
        if rng.random() < _PAUSE_CHANCE:
            time.sleep(max(0.0, min(_BURST * elapsed, end - time.monotonic(), _LONGEST_PAUSE)))

        empty_slots(server)
        reply = probe.check(traffic.requests)
        erase_slots(server.deployment)
        row = {
            "requests": traffic.requests,
            "seconds": round(time.monotonic() - start, 2),
            "probe decode_rate": reply.decode_rate or 0,
            **meter.read(traffic.requests),
        }
        rows.append(row)
        test.progress("soak", **row)

        if not may_end_early or traffic.requests < _ENOUGH:
            continue
        trends = trends_of(meter.usage).values()
        if trends and all(trend.is_flat for trend in trends):
            return True
        is_overdue = server.launch.rig.is_stand_in and traffic.requests >= _ENOUGH_ON_A_STAND_IN
        if is_overdue and all(trend.is_harmless for trend in trends):
            return True
        if any(trend.grows for trend in trends):
            # A pool that fills looks like a leak at first, so growth must still show after twice as many requests.
            first_grew_at = first_grew_at or traffic.requests
            if traffic.requests >= 2 * first_grew_at:
                return True
    return False


def _send_burst(traffic: Traffic, end: float) -> None:
    traffic.play(max(2, round(_BURST * traffic.requests / traffic.clients)), end)


def _fill_cache(rig: Rig, server: Server, result: Result) -> None:
    """Checks that the host cache keeps to its limit, and leaves the slots empty."""
    seconds = max(_FILLING, result.seconds / 10)
    overfill_cache(server, result, min(seconds, rig.time_allowed / 10))
    empty_slots(server)


def _judge_speed(rig: Rig, server: Server, probe: Probe, result: Result, requests: int) -> None:
    """Fails the result if the server has slowed down with age. It stops that server."""
    history = probe.history()
    if not require_cold(result, probe.ask(server)):  # straight after itself, where the cache could answer
        return
    result.measure("probe_speed", history.start[WHOLE] / history.end[WHOLE])
    slowed = [part for part in history.end if history.has_slowed(part)]

    fresh = probe.time_fresh_boots(rig, history)
    if fresh is None:
        no_time = "--rig-deadline left no time to compare the probe with a fresh boot"
        if slowed:
            result.find(None, f"the probe's {slowed[0]} has slowed, and {no_time}", key="decay-unconfirmed")
        else:
            result.notes.append(f"{no_time}; by its own times it has not slowed")
        return

    decay = find_decay(history, fresh)
    if decay is None:
        if slowed:
            figures = describe(history, fresh, min(slowed, key=fresh.ratio))
            result.notes.append(f"no decay of a quarter is shown against a fresh boot: {figures}")
        return

    figures = describe(history, fresh, decay.part)
    if not decay.is_certain:
        second = _soak_again(rig, server, requests)
        if second.decay is None and second.is_complete:
            result.notes.append(f"{figures}; a second soak did not repeat that, so it was taken for a disturbance")
            return
        if second.decay is None:
            message = f"the server may slow down as it ages, but there was no time to repeat the soak: {figures}"
            result.find(None, message, key="decay-unconfirmed")
            return
        figures += "; a second soak showed a decay too"
    message = f"the server slows down as it ages: {figures}"
    result.find(Cause.SLOWER, message, key="slows-with-age", size=decay.loss)


@dataclass(frozen=True)
class _SecondSoak:
    decay: Decay | None
    is_complete: bool
    """It got as many requests as the first, and was compared with a fresh boot."""


def _soak_again(rig: Rig, first: Server, requests: int) -> _SecondSoak:
    """Ages another boot by as many requests, where time allows. A real decay comes again; a disturbance does not."""
    if rig.time_allowed < 4 * first.deployment.seconds:
        return _SecondSoak(None, is_complete=False)
    server = rig.serve(first.launch)  # the fresh boot that was just timed, if it is still alive
    end = time.monotonic() + min(_LONGEST, rig.time_allowed * _FOR_TRAFFIC)
    traffic = Traffic(server)
    empty_slots(server)
    probe = Probe(server)
    start = time.monotonic()
    while traffic.requests < requests and time.monotonic() < end:
        rig.test.say(f"soaking again to confirm a decay: {traffic.requests} of {requests} requests")
        _send_burst(traffic, end)
        empty_slots(server)
        probe.check(traffic.requests)
    _fill_cache(rig, server, Result("Second soak", seconds=time.monotonic() - start))

    history = probe.history()
    fresh = probe.time_fresh_boots(rig, history)
    if fresh is None:
        return _SecondSoak(None, is_complete=False)
    return _SecondSoak(find_decay(history, fresh), is_complete=traffic.requests >= requests)


def _save_requests(server: Server, traffic: Traffic, result: Result) -> None:
    """Writes the last requests to the test's folder, so that a failure can be replayed."""
    path = server.test.folder / "00-requests.jsonl"
    text = "".join(f"{json.dumps(body)}\n" for body in list(traffic.last))
    with contextlib.suppress(OSError):  # a full disk must not hide the failure
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(server.deployment.hosts.secrets.hide(text), encoding="ascii")
        result.notes.append(f"the last {len(traffic.last)} requests are in {path}, which a rig's `replay` can name")
