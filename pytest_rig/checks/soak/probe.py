"""The soak's fixed request: it must get the same answer throughout, and as fast."""

from __future__ import annotations

import math
import time
from statistics import median

from pytest_rig.checks.api.speculation import speculates
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.greedy import difference, distance
from pytest_rig.checks.common.rounding import own_rounding
from pytest_rig.checks.soak.decay import (
    WHOLE,
    WINDOW,
    FreshBoots,
    History,
    Times,
    needs_another_boot,
    ratios_of,
    undisturbed,
)
from pytest_rig.checks.speed.one_core import on_one_core
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.threads import computes_on_one_thread
from pytest_rig.runtime.neighbours import Crowded, Neighbours, why_apart
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.stop import stop
from pytest_rig.stats.ratio import boot_order

_PROMPT_TOKENS = 128
_REPLY_TOKENS = 24
_ROUNDING = 0.1
"""The nats by which the probe's logprobs may always move."""
_LEAST_TIMINGS = 2 * WINDOW
_MOST_TIMINGS = 100
_TIMED_FOR = 1.0
"""Seconds. A probe of milliseconds is repeated until it fills this time, so that a short disturbance is outvoted."""


class Probe:
    """One cold, greedy request to an idle server. It remembers its first answer, and how long each took."""

    def __init__(self, server: Server) -> None:
        self._server = server
        length = min(_PROMPT_TOKENS, server.slot_context // 2)
        self._prompt = prose.prompt(server, server.test.random("probe"), length)
        self.first = self.ask(server)
        if not (self.first.tokens or self.first.text):
            message = "the probe got an empty reply, so there is nothing to compare later replies with"
            raise server.launch.fault(Finding(Cause.DEGENERATE_OUTPUT, message, SERVER, key="probe-is-empty"))

        # Drafts may follow from earlier requests, and other drafts round differently. So a near tie may then flip.
        self._tie_nats = 0.0
        if speculates(server.launch.server.settings):
            self._tie_nats = server.launch.tolerances.logprob + own_rounding(server, self._prompt, self.first.tokens)

        self._at_start = undisturbed([self._time(server) for _ in range(WINDOW)])
        self._readings: list[Times] = []
        self._read_at: list[float] = []

    def ask(self, server: Server) -> Reply:
        return server.complete(
            self._prompt, _REPLY_TOKENS, id_slot=0, cache_prompt=False, ignore_eos=True, n_probs=TOP_TOKENS
        )

    def _time(self, server: Server) -> Times:
        return _seconds(self.ask(server))

    def check(self, requests: int) -> Reply:
        """Asks again after so many requests, and notes the time. Raises if the answer is no longer the first."""
        server = self._server
        reply = self.ask(server)
        self._readings.append(_seconds(reply))
        self._read_at.append(time.monotonic())

        moved = distance(server, self._prompt, self.first, reply)
        differs = difference(self.first, reply)
        if differs and not self._is_a_tie(differs.gap):
            message = f"after {requests} requests the probe gets another answer, {differs}"
            lines = differs.shown("first", "now")
            raise server.launch.fault(Finding(Cause.PARITY_BROKEN, message, SERVER, lines, key="probe-answer-changed"))
        if moved > max(self._tie_nats, _ROUNDING):
            message = f"after {requests} requests the probe's logprobs have moved by {moved:.3g} nats"
            finding = Finding(Cause.PARITY_BROKEN, message, SERVER, key="probe-logprobs-moved", size=moved)
            raise server.launch.fault(finding)
        return reply

    def _is_a_tie(self, gap: float | None) -> bool:
        """Whether two tokens that are `gap` nats apart may swap places on this server."""
        return bool(self._tie_nats) and gap is not None and gap <= self._tie_nats

    def history(self) -> History:
        """Times the aged server once more, and returns all its times. Its slots must be empty."""
        at_end = undisturbed([self._time(self._server) for _ in range(_timings_for(self._at_start))])
        return History(self._at_start, self._readings, self._read_at, at_end)

    def time_fresh_boots(self, rig: Rig, history: History) -> FreshBoots | None:
        """Compares fresh boots with the aged server, which that stops. None if there is no time for a boot."""
        if not self._has_time_for_a_boot(rig, history):
            return None
        ratios = self._time_side_by_side(rig, history)
        if ratios:
            return FreshBoots(ratios, side_by_side=True)
        fresh = rig.serve(self._server.launch, fresh=True)
        times = undisturbed([self._time(fresh) for _ in range(_timings_for(history.end))])
        return FreshBoots([ratios_of(times, history.end)], side_by_side=False)

    def _has_time_for_a_boot(self, rig: Rig, history: History) -> bool:
        timing = 2 * _timings_for(history.end) * history.end[WHOLE]
        return rig.time_allowed > 2 * self._server.deployment.seconds + timing

    def _time_side_by_side(self, rig: Rig, history: History) -> list[Times]:
        """Each fresh boot's times over the aged server's, for as many boots as it takes. Empty if two do not fit."""
        aged = self._server
        launch = aged.launch
        neighbours = Neighbours(rig.session)
        if not rig.config.perf.together or why_apart(rig.session, [launch]):
            return []
        if not neighbours.has_room(aged.deployment, [launch]):
            return []

        ratios: list[Times] = []
        try:
            with neighbours.together(rig.test):
                while needs_another_boot(ratios) and self._has_time_for_a_boot(rig, history):
                    fresh = rig.serve(launch, fresh=True, beside=True)
                    neighbours.require_no_interference([aged, fresh])
                    ratios.append(self._take_turns(aged, fresh, _timings_for(history.end)))
                    stop(fresh.deployment, politely=True)
        except Crowded:
            return []
        return ratios

    def _take_turns(self, aged: Server, fresh: Server, turns: int) -> Times:
        """Times both servers in turn, so that the machine's drift cancels. Returns the median of fresh over aged."""
        pinned = [aged.deployment, fresh.deployment] if computes_on_one_thread(aged.launch) else []
        ratios = []
        with on_one_core(pinned):
            for turn in range(turns):
                times = {server: self._time(server) for server in boot_order(turn, [aged, fresh])}
                ratios.append(ratios_of(times[fresh], times[aged]))
        return {part: median(each[part] for each in ratios) for part in ratios[0]}


def _timings_for(usual: Times) -> int:
    """How often to repeat a probe that usually takes this long."""
    return min(max(math.ceil(_TIMED_FOR / usual[WHOLE]), _LEAST_TIMINGS), _MOST_TIMINGS)


def _seconds(reply: Reply) -> Times:
    """The whole request's time by our clock, and that of its prefill and decode by the server's.

    The parts are timed apart because a decay of the shorter one would hardly show in the whole.
    """
    ended = reply.arrivals[-1] if reply.arrivals else time.monotonic()
    times = {WHOLE: ended - reply.sent_at}
    for part, timing in (("prefill", "prompt_ms"), ("decode", "predicted_ms")):
        milliseconds = reply.timings.get(timing)
        times[part] = milliseconds / 1000 if milliseconds else times[WHOLE]
    return times
