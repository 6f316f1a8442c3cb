"""The soak's fixed request: it must get the same answer throughout, and as fast."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from statistics import median

from pytest_rig.checks.api.speculation import speculates
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.greedy import difference, distance
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.rounding import own_rounding
from pytest_rig.checks.speed.one_core import computes_on_one_thread, on_one_core
from pytest_rig.checks.speed.side_by_side import Company, Crowded, why_apart
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.stats.ratio import boot_order

measures(probe_speed=Measure("ratio", Cause.SLOWER))

_ROUNDING = 0.1
_DECAYED = 0.75
_SUSPECT = 0.9
"""Enough for a fresh boot beside it. A machine's drift blurs start against end, and cancels between those two."""
_TIMINGS = 9
_WHOLE = "whole request"

Times = dict[str, float]


class Probe:
    """One cold, greedy request to an idle server."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._prompt = prose.prompt(server, server.test.random("probe"), min(128, server.slot_context // 2))
        self.first, self._slack = self._ask(server), 0.0
        if not (self.first.tokens or self.first.text):
            message = "the probe got an empty reply, which matches nothing"
            raise server.launch.fault(Finding(Cause.DEGENERATE_OUTPUT, message, SERVER))
        if speculates(server.launch.server.settings):  # drafts may follow from earlier requests, and rounding from them
            self._slack = server.launch.tolerances.logprob + own_rounding(server, self._prompt, self.first.tokens)
        self._early = _usual([self._time(server) for _ in range(_TIMINGS)])
        self._seconds: list[Times] = []

    def _ask(self, server: Server) -> Reply:
        return server.complete(self._prompt, 24, id_slot=0, cache_prompt=False, ignore_eos=True, n_probs=TOP)

    def _time(self, server: Server) -> Times:
        return _seconds(self._ask(server))

    def check(self, requests: int) -> Reply:
        server, slack = self._server, self._slack
        reply = self._ask(server)
        self._seconds.append(_seconds(reply))
        moved = distance(server, self._prompt, self.first, reply)
        if (differs := difference(self.first, reply)) and (not slack or differs.gap is None or differs.gap > slack):
            message = f"after {requests} requests the probe gets another answer, {differs}"
            raise server.launch.fault(Finding(Cause.PARITY_BROKEN, message, SERVER, differs.shown("first", "now")))
        if moved > max(slack, _ROUNDING):
            message = f"after {requests} requests the probe's logprobs have moved by {moved:.3g} nats"
            raise server.launch.fault(Finding(Cause.PARITY_BROKEN, message, SERVER))
        return reply

    def judge_speed(self, rig: Rig, result: Result) -> None:
        """A machine may slow down too, so a decay counts only if a fresh boot does not show it. May end the launch."""
        server, seen = self._server, self._seconds
        # Readings thin out as a soak goes on: these few span its last fifth, and a quarter of all may span most of it.
        aged = _usual([*seen[-_TIMINGS:], *(self._time(server) for _ in range(_TIMINGS))])
        if not require_cold(result, self._ask(server)):  # straight after itself, where the cache could answer
            return
        before = [self._early, *(_usual(seen[end - _TIMINGS : end]) for end in range(_TIMINGS, len(seen)))]
        best = {part: min(each[part] for each in before) for part in aged}
        result.measure("probe_speed", self._early[_WHOLE] / aged[_WHOLE])
        if not (slowed := [part for part in aged if best[part] < _SUSPECT * aged[part]]):
            return
        fresh, where = self._beside_a_fresh_boot(rig), "beside"
        if fresh is None:
            if not (slowed := [part for part in slowed if best[part] < _DECAYED * aged[part]]):
                return
            young = rig.serve(server.launch, fresh=True)
            fresh, where = _ratios(_usual([self._time(young) for _ in range(2 * _TIMINGS)]), aged), "after"
        part = min(slowed, key=fresh.__getitem__)
        said = f"the probe's {part} took {best[part]:.3g} s at its best and {aged[part]:.3g} s at the end"
        said += f"; a fresh boot {where} it took {fresh[part]:.2f} times as long"
        if fresh[part] < _DECAYED:
            result.find(Cause.SLOWER, f"the server slows down as it ages: {said}")
        else:
            result.notes.append(f"no decay of a quarter is shown against a fresh boot: {said}")

    def _beside_a_fresh_boot(self, rig: Rig) -> Times | None:
        """That one's times over the aged one's. They take turns, so that drift cancels. None if both do not fit."""
        aged, launch, company = self._server, self._server.launch, Company(rig)
        if not rig.config.perf.together or why_apart(rig, [launch]) or not company.has_room(aged.deployment, [launch]):
            return None
        with contextlib.suppress(Crowded), company.together():
            young = rig.serve(launch, fresh=True, beside=True)
            both = [aged.deployment, young.deployment]
            company.require_peace(both)
            with on_one_core(both if computes_on_one_thread(launch) else []):
                turns = (boot_order(turn, [aged, young]) for turn in range(2 * _TIMINGS))
                rounds = [{each is young: self._time(each) for each in order} for order in turns]
            ratios = [_ratios(took[True], took[False]) for took in rounds]
            return {part: median(each[part] for each in ratios) for part in ratios[0]}
        return None


def _seconds(reply: Reply) -> Times:
    """The whole by our clock, and its parts by the server's, since the shorter one hardly shows in the whole."""
    whole = (reply.arrivals[-1] if reply.arrivals else time.monotonic()) - reply.sent_at
    parts = {"prefill": reply.timings.get("prompt_ms"), "decode": reply.timings.get("predicted_ms")}
    return {_WHOLE: whole} | {part: ms / 1000 if ms else whole for part, ms in parts.items()}


def _usual(times: Sequence[Times]) -> Times:
    """A disturbance only adds."""
    return {part: median(sorted(each[part] for each in times)[: len(times) // 2 + 1]) for part in times[0]}


def _ratios(one: Times, other: Times) -> Times:
    return {part: one[part] / other[part] for part in one}
