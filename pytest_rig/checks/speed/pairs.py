"""One pair: a boot of each side, timed in a server or by llama-bench, with whatever may have disturbed it."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import cast

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common.tools import run_tool
from pytest_rig.checks.speed.one_core import computes_on_many_cores, computes_on_one_thread, on_one_core
from pytest_rig.checks.speed.side_by_side import Company
from pytest_rig.checks.speed.workload import Prompts, Sample, SpeedCase, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.judge.bars import kind_of
from pytest_rig.llama import bench
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.commands import model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.stats.ratio import boot_order
from pytest_rig.stats.sequential import Race, log_ratios, typical

THROTTLED, FOREIGN, DEGRADED = "throttled", "foreign GPU process", "degraded boot"
_FLAGGED_BY = {"throttled_samples": THROTTLED, "foreign_gpu_processes": FOREIGN}


@dataclass
class Side:
    """A launch in the comparison, and what its boots gave."""

    name: str
    launch: Launch
    samples: list[Sample] = field(default_factory=list)
    answer: Reply | None = None
    commit: str = ""
    kv: str = ""
    left_out: Flags = field(default_factory=Flags)
    """What llama-bench was not given."""


class Pairs:
    """Takes pairs from servers: side by side where `company` has room for that, and else one after the other."""

    def __init__(
        self, rig: Rig, work: Workload, cases: Sequence[SpeedCase], company: Company | None, *, one_core: bool
    ) -> None:
        self._rig, self._work, self._cases, self.company = rig, work, cases, company
        self._prompts = Prompts(rig.test.random("speed").random())
        self.side_by_side = 0
        """How many were taken so."""
        self._first, self._one_core = rig.session.live, one_core

    def boot(self, side: Side, *, beside: bool = False) -> Stopwatch:
        """The deployment that an earlier test left running serves once, as its boot is as good as another."""
        paid, self._first = self._first, None
        fresh = beside or paid is None or paid is not self._rig.session.live
        return self._warm_up(side, self._rig.serve(side.launch, fresh=fresh, beside=beside))

    def _boot_all(self, order: Sequence[Side]) -> list[Stopwatch]:
        """At the same time, as far as their threads allow. A launch with a GPU may have experts on the CPU too."""
        launches = [side.launch for side in order]
        if any(map(computes_on_many_cores, launches)):
            return [self.boot(side, beside=True) for side in order]
        booted = list(zip(order, self._rig.serve_together(launches), strict=True))
        if all(map(computes_on_one_thread, launches)):
            return side_by_side(lambda each: self._warm_up(*each), booted)
        return [self._warm_up(*each) for each in booted]

    def _warm_up(self, side: Side, server: Server) -> Stopwatch:
        watch = Stopwatch(server, self._work, self._cases, self._prompts)
        settings = watch.server.log.reading.settings
        side.answer = side.answer or watch.answer
        side.commit = (watch.server.deployment.build or "").rpartition("-")[2]
        side.kv = "/".join(settings[key] for key in ("type_k", "type_v") if key in settings)
        return watch

    def take(self, order: Sequence[Side], race: Race, say: Callable[[], None]) -> dict[Hashable, float]:
        """Adds a sample to each side. Returns the seconds that each request's rounds took."""
        start, company = time.monotonic(), self.company
        watches = [] if company and company.is_proven else [self.boot(order[0])]
        launches, spent = [side.launch for side in order], collections.defaultdict[Hashable, float](float)
        if company and (company.is_proven or company.has_room(watches[0].server.deployment, launches[1:])):
            with company.together():
                if company.is_proven:
                    watches = self._boot_all(order)
                else:
                    watches += [self.boot(side, beside=True) for side in order[1:]]
                company.require_peace([watch.server.deployment for watch in watches])
                say()
                self._time(watches, race, spent, time.monotonic() - start)
            self.side_by_side += 1
        else:
            for place, side in enumerate(order):
                watches += [self.boot(side)] if place else []
                say()
                self._time(watches[-1:], race, spent, time.monotonic() - start, watches[0].sample if place else None)
                if company:
                    company.weigh(watches[-1].server.deployment)
        for side, watch in zip(order, watches, strict=True):
            side.samples.append(watch.sample)
        return spent

    def _time(
        self,
        watches: Sequence[Stopwatch],
        race: Race,
        spent: dict[Hashable, float],
        boots: float,
        like: Sample | None = None,
    ) -> None:
        """As many rounds as the race wants, or as the sample `like` has. `boots` is what these boots cost.

        The deepest request goes first, as the warm-up has left its past in the slot.
        """
        held = [watch.server.deployment for watch in watches if self._one_core]
        with on_one_core(held), _disturbances(self._rig.session.hosts) as flags:
            for request in sorted(cast(list[SpeedCase], race.requests), key=lambda case: -case.depth):
                start, rounds, is_done = time.monotonic(), 0, False
                while not is_done:
                    for watch in boot_order(rounds, watches):
                        watch.time(request)
                    rounds, seconds = rounds + 1, time.monotonic() - start
                    if like:
                        is_done = rounds == len(like.rounds[request])
                    else:
                        is_done = race.has_enough(request, rounds, _variance(watches, request), seconds, boots)
                spent[request] += seconds
        for watch in watches:
            watch.check()
            watch.sample.flags |= flags | _degradation(watch.server.deployment.readings.values())


def _variance(watches: Sequence[Stopwatch], request: SpeedCase) -> float:
    """Of a round's log ratio. A side that is alone stands for both."""
    first, last = (watch.sample.rounds[request] for watch in (watches[0], watches[-1]))
    if len(watches) > 1:
        return typical(log_ratios(first, last))[1]
    return 2 * typical(log_ratios([1.0] * len(first), first))[1]


def bench_once(rig: Rig, side: Side, work: Workload, cases: Sequence[SpeedCase]) -> Sample:
    """llama-bench warms up by itself."""
    launch, hosts = side.launch, rig.session.hosts
    lengths = sorted({case.tokens for case in cases if case.kind == "prefill"})
    generated = work.generated if any(case.kind == "decode" for case in cases) else 0
    abilities = hosts.programs.abilities(launch.server, bench.PROGRAM)
    with rig.workers_only(launch) as deployment:
        words, side.left_out = bench.translate(model_flags(launch, deployment.endpoints), abilities)
        words += bench.request(lengths, generated, sorted(set(work.depths)), work.repeats)
        with _disturbances(hosts) as flags:
            log = run_tool(deployment, bench.PROGRAM, words)
        flags |= _degradation([log.reading, *deployment.readings.values()])
    timings = bench.timings_in(log.lines())
    rates = {
        SpeedCase("prefill" if t.prompt else "decode", t.prompt or t.generated, t.depth): [median(t.rates)]
        for t in timings
    }
    if len(timings) != len(cases) or rates.keys() != set(cases):
        message = f"llama-bench was asked for {len(cases)} results and gave {len(timings)}; see {log.path}"
        raise launch.fault(Finding(Cause.NOT_MEASURED, message, SERVER))
    return Sample(deployment.number, rates, flags=flags)


@contextlib.contextmanager
def _disturbances(hosts: Hosts) -> Iterator[set[str]]:
    """The set is filled when the block ends."""
    flags: set[str] = set()
    hosts.sample()  # what came before is not this boot's
    window = hosts.telemetry.open()
    try:
        yield flags
        hosts.sample()
    finally:
        hosts.telemetry.close(window)
    seen = {kind_of(name) for name, metric in window.metrics().items() if metric.value}
    flags.update(flag for kind, flag in _FLAGGED_BY.items() if kind in seen)


def _degradation(readings: Iterable[Reading]) -> set[str]:
    return {DEGRADED for reading in readings if reading.lost_pipeline}
