"""One pair: a boot of each side, timed in a server or by llama-bench, with whatever may have disturbed it."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import cast

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common.tools import run_tool
from pytest_rig.checks.speed.one_core import on_one_core
from pytest_rig.checks.speed.optimisation import is_unoptimised
from pytest_rig.checks.speed.samples import DEGRADED, FOREIGN, THROTTLED, Rounds, Sample, Side, SpeedCase
from pytest_rig.checks.speed.workload import Prompts, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.judge.bars import kind_of
from pytest_rig.llama import bench
from pytest_rig.llama.reading import Reading
from pytest_rig.plan.commands import model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.threads import computes_on_many_cores, computes_on_one_thread
from pytest_rig.runtime.neighbours import Neighbours
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.stats.ratio import boot_order
from pytest_rig.stats.sequential import Race, log_ratios, typical

_FLAG_OF_METRIC = {"throttled_samples": THROTTLED, "foreign_gpu_processes": FOREIGN}


class Pairs:
    """Boots and times the sides, one pair after the other. Servers run side by side where they fit, else in turn."""

    def __init__(
        self, rig: Rig, launches: Mapping[str, Launch], work: Workload, cases: Sequence[SpeedCase], *, one_core: bool
    ) -> None:
        """`launches` are by the name of their side. `one_core` pins them to the same core while they are timed."""
        self.launches = launches
        self.neighbours: Neighbours | None = None
        """Set it to let the sides be alive at once."""
        self.taken_side_by_side = 0
        self._rig = rig
        self._work = work
        self._cases = cases
        self._one_core = one_core
        self._prompts = Prompts(rig.test.random("speed").random())
        self._inherited = rig.session.live
        """What an earlier test left running. Its boot is as good as another, so it may serve as the first."""
        self._seconds_spent: dict[Hashable, float] = {}
        """On each request's rounds, in the current pair."""

    def take(self, order: Sequence[Side], race: Race, say: Callable[[], None]) -> dict[Hashable, float]:
        """Adds a sample to each side. Returns the seconds that each request's rounds took.

        The race says which requests to send, and how often. `say` shows the progress once the booting is done.
        """
        self._seconds_spent = collections.defaultdict(float)
        start = time.monotonic()
        neighbours = self.neighbours
        if neighbours and neighbours.is_proven:
            watches = self._take_side_by_side(neighbours, order, None, race, say, start)
        else:
            # The first side boots alone, since what it takes tells whether the others fit beside it.
            first = self.boot(order[0])
            others = [self.launches[side.name] for side in order[1:]]
            if neighbours and neighbours.has_room(first.server.deployment, others):
                watches = self._take_side_by_side(neighbours, order, first, race, say, start)
            else:
                watches = self._take_in_turn(order, first, race, say, start)
        for side, watch in zip(order, watches, strict=True):
            side.samples.append(watch.sample)
        return self._seconds_spent

    def _take_side_by_side(
        self,
        neighbours: Neighbours,
        order: Sequence[Side],
        first: Stopwatch | None,
        race: Race,
        say: Callable[[], None],
        start: float,
    ) -> list[Stopwatch]:
        """Times all the sides while all are alive. `first` is the first side, if that has been booted already."""
        with neighbours.together(self._rig.test):
            if first is None:
                watches = self._boot_all(order)
            else:
                watches = [first, *(self.boot(side, beside=True) for side in order[1:])]
            say()
            self._time(watches, race, boot_seconds=time.monotonic() - start)
            # This sends a request, which would have replaced what the warm-up left in the slot.
            neighbours.require_no_interference([watch.server for watch in watches])
        self.taken_side_by_side += 1
        return watches

    def _take_in_turn(
        self, order: Sequence[Side], first: Stopwatch, race: Race, say: Callable[[], None], start: float
    ) -> list[Stopwatch]:
        """Times the first side, which is alive, and then boots and times each other one for as many rounds."""
        watches = []
        for side in order:
            is_first = side is order[0]
            watch = first if is_first else self.boot(side)
            say()
            self._time([watch], race, time.monotonic() - start, like=None if is_first else first.sample)
            if self.neighbours:
                self.neighbours.measure(watch.server.deployment)
            watches.append(watch)
        return watches

    def boot(self, side: Side, *, beside: bool = False) -> Stopwatch:
        """Boots a side and warms it up. With `beside`, the live deployment stays alive."""
        may_reuse = not beside and self._inherited is not None and self._inherited is self._rig.session.live
        self._inherited = None
        server = self._rig.serve(self.launches[side.name], fresh=not may_reuse, beside=beside)
        return self._warm_up(side, server)

    def _boot_all(self, order: Sequence[Side]) -> list[Stopwatch]:
        """Boots and warms up all the sides, at the same time as far as their threads allow."""
        launches = [self.launches[side.name] for side in order]
        if any(computes_on_many_cores(launch) for launch in launches):
            return [self.boot(side, beside=True) for side in order]
        booted = list(zip(order, self._rig.serve_together(launches), strict=True))
        if all(computes_on_one_thread(launch) for launch in launches):
            return side_by_side(lambda each: self._warm_up(*each), booted)
        # A launch with a GPU may have experts on the CPU too, whose threads would stall the other side's.
        return [self._warm_up(side, server) for side, server in booted]

    def _warm_up(self, side: Side, server: Server) -> Stopwatch:
        """Warms a server up, and notes in its side what it answers and what it is."""
        watch = Stopwatch(server, self._work, self._cases, self._prompts)
        describe(side, watch)
        return watch

    def _time(self, watches: Sequence[Stopwatch], race: Race, boot_seconds: float, like: Sample | None = None) -> None:
        """Sends each open request in as many rounds as the race wants, or as the sample `like` has."""
        # The deepest request goes first, as the warm-up has left its past in the slot.
        requests = sorted(cast(list[SpeedCase], race.requests), key=lambda case: -case.depth)
        with while_timed(watches, one_core=self._one_core):
            for request in requests:
                start = time.monotonic()
                rounds = 0
                is_done = False
                while not is_done:
                    for watch in boot_order(rounds, watches):
                        watch.time(request)
                    rounds += 1
                    seconds = time.monotonic() - start
                    if like:
                        is_done = rounds == len(like.rounds[request])
                    else:
                        is_done = race.has_enough(request, rounds, _variance(watches, request), seconds, boot_seconds)
                self._seconds_spent[request] += seconds


def describe(side: Side, watch: Stopwatch) -> None:
    """Notes in a side what its server answers and what it is."""
    server = watch.server
    settings = server.log.reading.settings
    if side.answer is None:  # this is the side's first boot
        side.answer = watch.answer
        side.is_unoptimised = is_unoptimised(server.deployment)
    side.commit = (server.deployment.build or "").rpartition("-")[2]
    side.kv_types = "/".join(settings[key] for key in ("type_k", "type_v") if key in settings)


@contextlib.contextmanager
def while_timed(watches: Sequence[Stopwatch], *, one_core: bool) -> Iterator[None]:
    """A block in which these servers are timed. After it their replies are checked, and their samples flagged."""
    deployments = [watch.server.deployment for watch in watches]
    with on_one_core(deployments if one_core else []), _disturbances(deployments[0].hosts) as flags:
        yield
    for watch in watches:
        watch.check()
        watch.sample.flags |= flags | _flags_in_logs(watch.server.deployment.readings.values())


def _variance(watches: Sequence[Stopwatch], request: SpeedCase) -> float:
    """The variance of one round's log ratio. A side that is timed alone is taken to be as noisy as the other."""
    first = watches[0].sample.rounds[request]
    if len(watches) > 1:
        _, variance = typical(log_ratios(first, watches[-1].sample.rounds[request]))
        return variance
    _, variance = typical(log_ratios([1.0] * len(first), first))
    return 2 * variance


def bench_once(rig: Rig, side: Side, launch: Launch, work: Workload, cases: Sequence[SpeedCase]) -> Sample:
    """Runs llama-bench in the place of the launch's server, and returns its rates. The tool warms up by itself."""
    hosts = rig.session.hosts
    lengths = sorted({case.tokens for case in cases if case.kind == "prefill"})
    generated = work.generated if any(case.kind == "decode" for case in cases) else 0
    abilities = hosts.programs.abilities(launch.server, bench.PROGRAM)
    with rig.workers_only(launch) as deployment:
        words, side.left_out = bench.translate(model_flags(launch, deployment.endpoints), abilities)
        words += bench.request(lengths, generated, sorted(set(work.depths)), work.repeats)
        with _disturbances(hosts) as flags:
            log = run_tool(deployment, bench.PROGRAM, words)
        flags |= _flags_in_logs([log.reading, *deployment.readings.values()])

    timings = bench.timings_in(log.lines())
    rates: Rounds = {}
    for timing in timings:
        if timing.prompt:
            case = SpeedCase("prefill", timing.prompt, timing.depth)
        else:
            case = SpeedCase("decode", timing.generated, timing.depth)
        rates[case] = [median(timing.rates)]
    if len(timings) != len(cases) or rates.keys() != set(cases):
        message = f"llama-bench was asked for {len(cases)} results and gave {len(timings)}; see {log.path}"
        raise launch.fault(Finding(Cause.NOT_MEASURED, message, SERVER))
    return Sample(deployment.number, rates, flags=flags)


@contextlib.contextmanager
def _disturbances(hosts: Hosts) -> Iterator[set[str]]:
    """Watches the GPUs during a block. When the block ends, the set gets the flags for what was seen."""
    flags: set[str] = set()
    hosts.sample()  # what came before is not this boot's
    window = hosts.telemetry.open()
    try:
        yield flags
        hosts.sample()
    finally:
        hosts.telemetry.close(window)
    for name, metric in window.metrics().items():
        if metric.value and kind_of(name) in _FLAG_OF_METRIC:
            flags.add(_FLAG_OF_METRIC[kind_of(name)])


def _flags_in_logs(readings: Iterable[Reading]) -> set[str]:
    """A boot is degraded if it ran short of memory and gave up pipeline parallelism."""
    return {DEGRADED} if any(reading.lost_pipeline for reading in readings) else set()
