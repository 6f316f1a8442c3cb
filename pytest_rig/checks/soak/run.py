"""gate_soak: bursts of mixed traffic, and between them a fixed probe and a reading of what each process holds."""

from __future__ import annotations

import contextlib
import json
import time

from pytest_rig.checks.api.sessions import busy_slot
from pytest_rig.checks.common.scenario import check_in_common, logged_events
from pytest_rig.checks.soak.eviction import overfill_cache
from pytest_rig.checks.soak.probe import Probe
from pytest_rig.checks.soak.traffic import Traffic
from pytest_rig.checks.soak.usage import Holdings
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import parse_duration
from pytest_rig.core.outcomes import Cause, Finding, InputError, NotApplicable, RigFault
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.slots import erase_slots

measures(requests=Measure(), soaked=Measure("s"))

_LONGEST = 1800.0
"""Seconds, where no duration is given."""
_ENOUGH = 400
"""Requests, before such a soak may end."""
_BURST = 1 / 40
"""Of the requests so far, so that a soak of any length has only hundreds of readings."""
_FILLING = 60.0
"""Seconds for filling the host cache, or a tenth of a longer soak."""


def soak(rig: Rig, duration: float | str | None = None) -> Result:
    """For `duration`, by default `--rig-soak` or the rig's `soak.duration`. With none, until growth is decided."""
    try:
        wanted = parse_duration(duration) if isinstance(duration, str) else duration or rig.config.soak.duration
    except ValueError as error:
        raise InputError(f"soak(duration=...): {error}") from None
    server = rig.serve(rig.plan())
    server.require_ownership()
    result, events = Result(f"Soak of {server.launch}", launch=server.launch), logged_events(server)
    traffic, holdings, start = Traffic(server), Holdings(server), time.monotonic()
    rig.test.add(result)
    allowed = min(wanted or _LONGEST, rig.time_allowed * 0.85)
    try:
        _settle(server)
        probe = Probe(server)
        _run(server, traffic, probe, holdings, result, start + allowed, may_end_early=not wanted)
    except RigFault:
        _leave_requests(server, traffic, result)
        raise
    finally:
        result.seconds = round(time.monotonic() - start, 3)
        result.measure("requests", traffic.requests)
        result.measure("soaked", result.seconds)
    holdings.judge(result)
    check_in_common(result, server, [probe.first], events)
    if holdings.standings():  # in a shorter run, one disturbance would read as decay
        overfill_cache(server, result, min(max(_FILLING, result.seconds / 10), rig.session.time_left / 10))
        _settle(server)
        probe.judge_speed(rig, result)
    if wanted and allowed < wanted:
        result.find(None, f"--rig-deadline left {allowed:.0f} s of the {wanted:.0f} s that were asked for")
    if result.on_miss or any(finding.cause for finding in result.findings):
        _leave_requests(server, traffic, result)
    return result


def _run(
    server: Server,
    traffic: Traffic,
    probe: Probe,
    holdings: Holdings,
    result: Result,
    end: float,
    *,
    may_end_early: bool,
) -> None:
    test, start, rng = server.test, time.monotonic(), server.test.random("gaps")
    rows: list[dict[str, float]] = []
    result.tables["soak"] = rows
    growing_since = 0
    while time.monotonic() < end:
        elapsed = time.monotonic() - start
        test.say(
            f"{traffic.requests} requests, " + (f"second {elapsed:.0f} of {end - start:.0f}", "soaking")[may_end_early]
        )
        traffic.play(max(2, round(_BURST * traffic.requests / traffic.clients)), end)
        if rng.random() < 0.2:
            time.sleep(max(0.0, min(_BURST * elapsed, end - time.monotonic(), 120)))
        _settle(server)
        reply = probe.check(traffic.requests)
        erase_slots(server.deployment)
        rows.append({"requests": traffic.requests, "seconds": round(time.monotonic() - start, 2)})
        rows[-1] |= {"probe decode_rate": reply.decode_rate or 0} | holdings.read(traffic.requests)
        test.progress("soak", **rows[-1])
        if may_end_early and traffic.requests >= _ENOUGH and (standings := holdings.standings().values()):
            grows = any(each.grows for each in standings)
            growing_since = growing_since or traffic.requests * grows
            if all(each.is_flat for each in standings) or (grows and traffic.requests >= 2 * growing_since):
                return


def _settle(server: Server) -> None:
    """Waits for what clients that hung up left running, and empties the slots."""
    end = time.monotonic() + server.launch.rig.timeouts.stall
    with contextlib.suppress(NotApplicable):
        while busy_slot(server):
            if time.monotonic() > end:
                raise server.launch.fault(Finding(Cause.STALLED, "a slot stays taken, with no client left", SERVER))
            time.sleep(0.02)
    if not erase_slots(server.deployment):
        # In a unified cache, attention runs up to the last cell in use. A slot's token may first land behind the
        # others' cells, and the second round moves it to the front.
        for slot in 2 * list(range(server.slots)):
            server.complete("A", 1, id_slot=slot, cache_prompt=False)


def _leave_requests(server: Server, traffic: Traffic, result: Result) -> None:
    path = server.test.folder / "00-requests.jsonl"
    text = "".join(f"{json.dumps(body)}\n" for body in list(traffic.last))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(server.deployment.hosts.secrets.hide(text), encoding="ascii")
        result.notes.append(f"the last {len(traffic.last)} requests are in {path}, which a rig's `replay` can name")
